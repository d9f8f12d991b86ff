"""DPO on the device: a run, its cost as planned, and its loss and gradients against PyTorch with PEFT."""

import importlib
import math
import shutil

import numpy as np
import pytest
from family_checks import random_adapter
from model_fixtures import save_family
from model_judges import transformers_model
from safetensors.numpy import load_file
from tiny_pairs import PAIRS
from tiny_run import OPTIONS

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.testing.compare import nmse
from shadegrad.train import finetune
from shadegrad.train.loss import Loss, Saving
from shadegrad.train.memory import lowered_gradients
from shadegrad.train.rows.packing import Example, Pair, pack
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

DPO, BETA = OPTIONS | {"loss": "dpo"}, 0.3
RECURRENT = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def test_a_run_starts_at_ln_2_learns_and_resumes_to_the_same_bits(plain_model, tmp_path):
    steps = []
    whole = finetune(plain_model, PAIRS, tmp_path / "a.gguf", **DPO, on_step=steps.append)
    assert [whole.losses[0], whole.held_out_losses[0]] == pytest.approx([math.log(2)] * 2, rel=1e-6)
    assert max(whole.losses[-1], whole.held_out_losses[-1]) < 0.4
    assert [each.reward_accuracy for each in steps] == pytest.approx([0, 1, 1, 1])
    assert steps[-1].reward_margin == steps[-1]["reward_margin"] == steps[-1].extra["reward_margin"]

    middle = shutil.copy(min((tmp_path / "a-checkpoints").iterdir()), tmp_path)
    resumed = finetune(plain_model, PAIRS, tmp_path / "b.gguf", **DPO, resume_from=middle)
    assert resumed.adapter.read_bytes() == whole.adapter.read_bytes()
    with pytest.raises(sg.Error, match=r"dpo_beta 0\.1"):
        finetune(plain_model, PAIRS, tmp_path / "c.gguf", **DPO, resume_from=middle, dpo_beta=0.2)


def test_a_step_is_planned_as_one_more_forward_pass_and_holds_no_logits(import_tool):
    """With one layer most of the work is the head's, where a second pass would show."""
    tool = import_tool("benchmarks.long_contexts")
    model = tool.LLAMA_8B._replace(layers=1)
    with tool.planned_loss(model, PROFILES["nvidia"], "fast", 1024) as (plain, _):
        dpo = Loss(plain.decoder, Settings(context=1024, loss="dpo"), packed=True)
        plans = [lowered_gradients(each, Saving.NOTHING).executable for each in (plain, dpo)]
    plain_work, dpo_work = (sum(each.work for each in plan.commands) for plan in plans)
    assert dpo_work <= 1.6 * plain_work
    assert plans[1].memory - plans[0].memory < 4 * 1024 * model.vocabulary / 16


def random_pairs():
    """In rows of 64 they fall one, two and one."""
    rng, pairs = np.random.default_rng(0), []
    for prompt, *answers in [(12, 25, 14), (9, 3, 20), (2, 1, 6), (20, 11, 12)]:
        asked = rng.integers(3, 320, prompt)
        sides = [np.concatenate([asked, rng.integers(3, 320, each)]) for each in answers]
        pairs.append(Pair(*(Example(each, np.arange(len(each)) >= prompt) for each in sides)))
    return pairs


def one_step(source, start, device="vulkan", quantize=None, **options):
    """The loss, its figures and its gradients."""
    device = sg.device(device)
    decoder = Decoder(source.description, upload_weights(source, device, quantize=quantize, progress=False))
    settings = Settings(loss="dpo", dpo_beta=BETA, context=64, batch=3, max_grad_norm=1e30, **options)
    steps = Steps(decoder, Lora(start, device, trainable=True), settings)
    loss, _ = steps.train(pack(random_pairs(), 64), 0.0)
    # AdamW's first moment starts at a tenth of the gradient.
    return loss, steps.figures, steps.lora.weights(10 * np.asarray(steps.optimiser.state_dict()["exp_avg.0"]))


def their_margins(model):
    torch = importlib.import_module("torch")

    def log_prob(side):
        ids = torch.tensor(side.tokens)
        each = model(ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])
        return each[torch.tensor(side.learned[1:])].sum()

    def preferences():
        return torch.stack([log_prob(chosen) - log_prob(rejected) for chosen, rejected in random_pairs()])

    with torch.no_grad(), model.disable_adapter():
        reference = preferences()
    return BETA * (preferences() - reference)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("mistral", {"sliding_window": 8}, {"recompute": "off", "micro_batch": 2}),
        ("qwen3_5_text", RECURRENT, {"recompute": "on"}),
    ],
    ids=["window", "recurrent"],
)
def test_loss_and_gradients_follow_peft(model_type, config, options, tmp_path):
    source = open_model(save_family(tmp_path, model_type, shrunk=False, **config), progress=False)
    start = random_adapter(source)
    loss, figures, gradients = one_step(source, start, precision="exact", **options)
    for name, weights in (("start", start), ("gradients", gradients)):
        write_peft_adapter(weights, source, tmp_path / name)

    peft, torch = importlib.import_module("peft"), importlib.import_module("torch")
    model = peft.PeftModel.from_pretrained(
        transformers_model(tmp_path), tmp_path / "start", is_trainable=True
    )
    margins = their_margins(model.eval())
    theirs = -torch.nn.functional.logsigmoid(margins).mean()
    theirs.backward()
    assert loss == pytest.approx(theirs.item(), rel=1e-4)
    accuracy, margin = (margins > 0).double().mean().item(), margins.mean().item()
    assert figures == pytest.approx({"reward_accuracy": accuracy, "reward_margin": margin}, abs=1e-4)
    for name, ours in load_file(tmp_path / "gradients" / "adapter_model.safetensors").items():
        wanted = model.get_parameter(name.replace(".weight", ".default.weight")).grad.numpy()
        assert wanted.any() and nmse(ours, wanted) <= 1e-8, name


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["vulkan@nvidia", "webgpu"])
def test_with_rounded_activations_a_new_adapter_has_no_margin(plain_model, device):
    source = open_model(plain_model, progress=False)
    loss, figures, _ = one_step(source, initial_weights(source, ["all"], 4, 8, 0), device, "q8_0")
    assert loss == pytest.approx(math.log(2), rel=1e-6)
    assert figures == {"reward_accuracy": 0, "reward_margin": 0}
