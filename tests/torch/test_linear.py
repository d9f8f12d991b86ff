import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import shadegrad as sg

pytestmark = pytest.mark.heavy


@pytest.fixture
def source(torch):
    torch.manual_seed(0)
    return torch.nn.Linear(32, 40)


def test_a_layer_is_its_rounded_source(torch, sgt, source, normal, distance, device):
    layer = sgt.Linear.from_linear(source, "q8_0", device)
    assert f"in_features=32, out_features=40, bias=True, dtype=q8_0, device={device.spec}" in repr(layer)
    assert not any(each.requires_grad for each in layer.parameters())
    source.weight.data = sgt.to_torch(layer.weight)
    x, grad = normal(2, 6, 32), normal(2, 6, 40)
    ours, theirs = (
        [y := each(x), *torch.autograd.grad(y, [x, each.bias], grad)]
        for each in (layer.requires_grad_(), source)
    )
    assert max(map(distance, ours, theirs)) < 1e-9
    empty = normal(0, 3, 32)
    layer(empty).sum().backward()
    assert empty.grad.shape == empty.shape and not layer.bias.grad.any()


def weight_of(kind, seed):
    rng = np.random.default_rng(seed)
    if kind != "nbits":
        return sg.tensor(rng.normal(size=(6, 32)), kind)
    # The last block is not full.
    return sg.from_nbits(rng.integers(0, 256, (6, 2, 8), np.uint8), rng.random((6, 2)), k=27, block_size=16)


@pytest.mark.parametrize("kind", ["q4_0", "bf16", "nbits"])
def test_copies_and_state_keep_the_weight(torch, sgt, kind):
    weight = weight_of(kind, 0)
    model = torch.nn.Sequential(sgt.Linear(weight, torch.arange(6.0)))
    loaded = torch.nn.Sequential(sgt.Linear(weight_of(kind, 1), torch.zeros(6)))
    state = model.state_dict()
    assert list(state) == [f"0.weight_{weight.dtype}", "0.bias"]
    loaded.load_state_dict(state)
    for (layer,) in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.half()):
        assert layer.weight.dtype == weight.dtype and np.array_equal(layer.weight.numpy(), weight.numpy())
        assert layer.bias.tolist() == list(range(6))


def test_another_weights_state_is_refused(torch, sgt, source):
    layer = sgt.Linear.from_linear(source, "q4_0")
    for state, message in (
        (source.state_dict(), r'Missing key.*"weight_q4_0"'),
        (sgt.Linear.from_linear(source, "q8_0").state_dict(), r'Unexpected key.*"weight_q8_0"'),
        (sgt.Linear.from_linear(torch.nn.Linear(64, 40), "q4_0").state_dict(), r"of shape \(40, 18\)"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    with pytest.raises(sg.ArgumentError, match="cannot be saved"):
        sgt.Linear(layer.weight.mT).state_dict()


def test_a_graph_keeps_its_weight_for_as_long_as_it_needs_it(torch, sgt, source, normal, distance):
    with torch.inference_mode():
        weight = sgt.from_torch(source.weight, "q8_0")
        layer = sgt.Linear(weight)
    x, values, storage = normal(2, 6, 32), sgt.to_torch(weight), weakref.ref(weight._storage)
    target = torch.arange(12).view(2, 6)
    loss = layer(x).sum() + sgt.linear_cross_entropy(x, weight, target)
    del layer, weight
    gc.collect()
    plain = (x @ values.T).sum() + torch.nn.functional.cross_entropy((x @ values.T).mT, target)
    assert distance(*[torch.autograd.grad(each, x)[0] for each in (loss, plain)]) < 1e-9
    del loss
    sg.device().synchronize()
    assert storage() is None


def test_a_weight_that_changed_before_backward_is_an_error(sgt, source, normal):
    layer = sgt.Linear.from_linear(source, "q8_0")
    y = layer(normal(2, 6, 32))
    layer.weight.copy_(sg.quantize(np.ones((40, 32)), "q8_0"))
    with pytest.raises(sg.GradientError, match="overwritten"):
        y.sum().backward()


def test_wrong_arguments_are_named(torch, sgt, source):
    weight = sgt.from_torch(source.weight)
    for message, call in {
        "use from_linear": lambda: sgt.Linear(source),
        "give a torch.nn.Linear": lambda: sgt.Linear.from_linear(source.weight, "q4_0"),
        "multiple of 32": lambda: sgt.Linear.from_linear(torch.nn.Linear(30, 2), "q4_0"),
        "weight has shape": lambda: sgt.Linear(weight[0]),
        "bias has shape": lambda: sgt.Linear(weight, torch.ones(3)),
        "x has shape": lambda: sgt.Linear(weight)(torch.ones(2, 31)),
    }.items():
        with pytest.raises(sg.Error, match=message):
            call()
