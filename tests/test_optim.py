import importlib

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.execution.queue import Queue
from shadegrad.testing.compare import nmse

SHAPES = [(33, 100), (8,), (4, 16)]


def arrays(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(scale * rng.normal(size=shape)).astype(np.float32) for shape in SHAPES]


def parameters(device=None):
    return [sg.tensor(array, device=device, requires_grad=True) for array in arrays(0)]


def step(opt, grads):
    for param, grad in zip(opt.params, grads, strict=True):
        param.grad = grad
    opt.step()


def snapshot(opt):
    values = [*opt.state_dict().values(), *[param.numpy() for param in opt.params]]
    return [value.tobytes() for value in values]


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.9999999)])
def test_a_steady_gradient_moves_each_weight_by_the_learning_rate(device, betas):
    param = sg.tensor(np.zeros(8), device=device, requires_grad=True)
    opt = sg.optim.AdamW([param], 0.25, betas, eps=0, weight_decay=0)
    grad, travelled = np.array([3, -3, 1e-9, -1e9] * 2), 0
    for lr in (0.25, 0.5, 0.125):
        opt.lr = lr
        step(opt, [grad])
        travelled += opt.lr
        np.testing.assert_allclose(param.numpy(), -travelled * np.sign(grad), rtol=6e-7)


def test_a_parameter_without_a_gradient_keeps_its_own_count():
    opt, grads = sg.optim.AdamW(parameters(), lr=0.5, weight_decay=0), arrays(1)
    step(opt, [grads[0], None, grads[2]])
    assert opt.params[1].numpy().tolist() == arrays(0)[1].tolist()
    step(opt, grads)
    assert opt.state_dict()["steps"].tolist() == [2, 1, 2]
    np.testing.assert_allclose(opt.params[1].numpy(), arrays(0)[1] - 0.5 * np.sign(grads[1]), atol=1e-6)
    assert opt.grad_norm is None


@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_clipping(device, scale):
    opt, grads = sg.optim.AdamW(parameters(device), max_grad_norm=2), arrays(1, scale)
    reported = opt.grad_norm
    step(opt, grads)
    norm = np.linalg.norm(np.concatenate(grads, None, dtype=float))
    assert reported.item() == pytest.approx(norm, rel=1e-6)
    assert nmse(opt.state_dict()["exp_avg.0"], 0.1 * min(1, 2 / norm) * grads[0]) <= 1e-12
    assert opt.params[0].grad.numpy().tolist() == grads[0].tolist()
    step(opt, [None] * 3)
    assert reported.item() == 0


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e30])
def test_a_norm_that_is_not_finite_changes_nothing(device, bad):
    opt, grads = sg.optim.AdamW(parameters(device), max_grad_norm=np.inf), arrays(1)
    step(opt, grads)
    before = snapshot(opt)
    grads[1][3] = bad
    step(opt, grads)
    assert not np.isfinite(opt.grad_norm.item())
    assert snapshot(opt) == before


def test_a_step_stays_on_the_device_and_takes_one_dispatch_a_parameter(monkeypatch):
    plain, clipping = sg.optim.AdamW(parameters()), sg.optim.AdamW(parameters(), max_grad_norm=1)
    for opt in (plain, clipping):
        step(opt, arrays(1))
    dispatches, record = [], Queue.record
    monkeypatch.setattr(
        Queue, "record", lambda q, steps, *rest: (dispatches.extend(steps), record(q, steps, *rest))
    )
    for transfer in ("start_read", "write", "finish"):
        monkeypatch.setattr(Queue, transfer, lambda *_, name=transfer: pytest.fail(f"step called {name}"))
    plain.step()
    assert len(dispatches) == len(SHAPES) + 1
    clipping.step()


def test_a_transposed_bf16_parameter_changes_where_it_lies():
    whole = sg.tensor(np.ones((67, 11)), "bf16")
    param = whole[:, 1:10].mT.requires_grad_()
    step(sg.optim.AdamW([param], lr=0.25, weight_decay=1), [np.ones((9, 67))])
    assert whole.numpy().tolist() == [[1] + [0.5] * 9 + [1]] * 67


def test_a_step_between_forward_and_backward_is_noticed():
    opt = sg.optim.AdamW(parameters())
    result = sg.swiglu(opt.params[1], opt.params[1])
    step(opt, arrays(1))
    with pytest.raises(sg.Error, match="overwritten"):
        result.backward(np.ones(8))


def test_zero_grad():
    opt = sg.optim.AdamW(parameters())
    opt.params[1].grad = np.ones(8)
    grad = opt.params[1].grad
    opt.zero_grad(set_to_none=False)
    assert opt.params[0].grad is None
    assert opt.params[1].grad is grad
    assert not grad.numpy().any()
    opt.zero_grad()
    assert opt.params[1].grad is None


@pytest.mark.parametrize("max_grad_norm", [None, 3.0])
def test_a_saved_state_resumes_bit_for_bit(tmp_path, max_grad_norm):
    first = sg.optim.AdamW(parameters(), 0.02, (0.8, 0.9), 1e-3, 0.3, max_grad_norm=max_grad_norm)
    step(first, arrays(1))
    step(first, [None, *arrays(2)[1:]])
    np.savez(tmp_path / "state.npz", **first.state_dict())
    second = sg.optim.AdamW([sg.tensor(x.numpy(), requires_grad=True) for x in first.params], max_grad_norm=9)
    with np.load(tmp_path / "state.npz") as state:
        second.load_state_dict(state)
    for opt in (first, second):
        step(opt, arrays(3))
    assert snapshot(first) == snapshot(second)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"exp_avg.3": np.ones(1)}, "'exp_avg.3' is unknown"),
        ({"exp_avg_sq.2": np.ones(16)}, r"of shape \(4, 16\)"),
        ({"steps": np.array([1, -1, 1])}, "a count in 'steps' is -1"),
        ({"steps": np.ones(3)}, "give integers"),
        ({"betas": np.ones(2)}, "each must be below 1"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    opt = sg.optim.AdamW(parameters())
    before = snapshot(opt)
    with pytest.raises(sg.ArgumentError, match=message):
        opt.load_state_dict(opt.state_dict() | {"lr": 0.5, "exp_avg.1": np.ones(8)} | change)
    assert snapshot(opt) == before


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (lambda x: [], {}, "params is empty"),
        (lambda x: x, {}, "params is a Tensor; give a list"),
        (lambda x: [x.numpy()], {}, r"params\[0\] is a ndarray"),
        (lambda x: [x, sg.quantize(np.ones(32), "q8_0")], {}, r"params\[1\] is q8_0"),
        (lambda x: [x.detach()], {}, "needs no gradient"),
        (lambda x: [x[1:]], {}, "is a view or a result"),
        (lambda x: [x, x], {}, r"params\[1\] is the same tensor as params\[0\]"),
        (lambda x: [x, *parameters("webgpu")], {}, r"params\[1\] is on webgpu"),
        (lambda x: [x], {"lr": np.nan}, "lr is nan"),
        (lambda x: [x], {"betas": 0.9}, "give two numbers"),
        (lambda x: [x], {"eps": -1}, "eps is -1"),
        (lambda x: [x], {"max_grad_norm": 0}, "max_grad_norm is 0"),
    ],
)
def test_bad_arguments(params, options, message):
    with pytest.raises(sg.Error, match=f"AdamW: .*{message}"):
        sg.optim.AdamW(params(parameters("vulkan")[1]), **options)


def grouped(device=None, **options):
    first, second, third = parameters(device)
    groups = [
        {"params": iter([first]), "name": "matrices"},
        {"params": []},
        {"params": [second, third], "lr": 0.03, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0},
    ]
    return sg.optim.AdamW(groups, 0.1, weight_decay=0.3, **options)


def test_groups_step_as_optimisers_of_their_own_would():
    opt, (first, second, third) = grouped(), parameters()
    own = (
        sg.optim.AdamW([first], 0.1, weight_decay=0.3),
        sg.optim.AdamW([second, third], 0.03, (0.5, 0.9), 0.1, 0),
    )
    for grads in map(arrays, (1, 2)):
        step(opt, grads)
        step(own[0], grads[:1])
        step(own[1], grads[1:])
    assert [x.numpy().tolist() for x in opt.params] == [x.numpy().tolist() for x in (first, second, third)]
    assert [group["lr"] for group in opt.param_groups] == [0.1, 0.1, 0.03]
    assert opt.param_groups[0]["name"] == "matrices"


def test_a_captured_step_sees_each_setting_change(device):
    eager, captured = (grouped(device, max_grad_norm=2) for _ in range(2))
    for opt in (eager, captured):
        step(opt, arrays(1))
    plan = sg.capture(captured.step)
    for change in ({"lr": 0.5}, {"weight_decay": 0.7}, {"betas": (0.1, 0.2), "eps": 0.3}):
        for opt in (eager, captured):
            opt.param_groups[2].update(change)
        eager.step()
        plan()
        assert snapshot(eager) == snapshot(captured)
    before = [x.numpy().tolist() for x in captured.params]
    captured.lr = 0
    plan()
    assert [x.numpy().tolist() for x in captured.params] == before
    assert captured.grad_norm.item() == pytest.approx(np.linalg.norm(np.concatenate(arrays(1), None)))


def test_a_state_may_be_edited_and_may_lack_its_setting_bits():
    opt = sg.optim.AdamW(parameters(), lr=0.1 / 3, eps=1e-8 / 7)
    state = {name: sg.tensor(array) for name, array in opt.state_dict().items()}
    opt.load_state_dict(state | {"lr": sg.tensor(0.5)})
    assert (opt.lr, opt.param_groups[0]["eps"]) == (0.5, 1e-8 / 7)
    del state["setting_bits"]
    opt.load_state_dict(state)
    assert opt.lr == float(np.float32(0.1 / 3))


def test_groups_resume_bit_for_bit_from_safetensors(tmp_path):
    first = grouped(max_grad_norm=1 / 3)
    first.param_groups[0].update(lr=0.1 / 3, betas=(2 / 3, 1 - 1e-9))
    first.param_groups[2].update(eps=1e-8 / 7, weight_decay=np.pi / 30, betas=(0.9, 0.5 ** (1 / 2000)))
    step(first, [None, *arrays(1)[1:]])
    sg.save(tmp_path / "state", first.state_dict())
    params = [sg.tensor(x.numpy(), requires_grad=True) for x in first.params]
    second = sg.optim.AdamW([{"params": params[0]}, {"params": []}])
    second.add_param_group({"params": params[1:]})
    second.load_state_dict(sg.load(tmp_path / "state"))
    for opt in (first, second):
        step(opt, arrays(2))
    assert snapshot(first) == snapshot(second)
    with pytest.raises(sg.ArgumentError, match=r"its groups have \[1 0 2\] parameters"):
        sg.optim.AdamW([{"params": x} for x in params]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda opt: opt.param_groups[2].update(lr=-1), "group 2's lr is -1"),
        (lambda opt: opt.param_groups[0].update(weight_deacy=0), "write 'weight_decay'"),
        (lambda opt: opt.param_groups[0].update(params=[]), "params cannot change"),
        (lambda opt: opt.param_groups[0].pop("lr"), "lr cannot be removed"),
        (lambda opt: opt.add_param_group({"params": parameters(), "amsgrad": True}), "amsgrad would have no"),
        (lambda opt: opt.add_param_group({"params": opt.params[1]}), "same tensor as group 2's params"),
        (lambda opt: opt.add_param_group({"lr": 1}), "group 3 has no 'params'"),
        (lambda opt: sg.optim.AdamW([{"params": []}, *opt.params]), "group 1 is a Tensor"),
    ],
)
def test_a_bad_group_or_setting_changes_nothing(change, message):
    opt = grouped()
    before = snapshot(opt)
    with pytest.raises(sg.Error, match=message):
        change(opt)
    assert snapshot(opt) == before


@pytest.mark.heavy
@pytest.mark.parametrize("max_grad_norm", [None, 40.0])
def test_against_pytorch(device, max_grad_norm):
    torch = importlib.import_module("torch")
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays(0)]

    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3}]

    theirs = torch.optim.AdamW(groups(leaves), weight_decay=0.1)
    ours = sg.optim.AdamW(groups(parameters(device)), weight_decay=0.1, max_grad_norm=max_grad_norm)
    for count in range(1, 60):
        for opt in (ours, theirs):
            opt.param_groups[0]["lr"], opt.param_groups[1]["weight_decay"] = 0.3 / count, count / 100
        grads = [None if count % (4 + i) == 1 else x for i, x in enumerate(arrays(count, count % 3 / 2))]
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = None if grad is None else torch.tensor(grad, dtype=torch.float64)
        step(ours, grads)
        if max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_(leaves, max_grad_norm)
            assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        theirs.step()
        for param, leaf in zip(ours.params, leaves, strict=True):
            assert nmse(param.numpy(), leaf.detach().numpy()) <= 1e-12
