"""An adapter brings the template that it was trained with, and stops at the token that ends its turns."""

import json

import numpy as np
import pytest
from model_fixtures import TEMPLATE, load_small
from model_judges import ONE_CORE
from tiny_run import OPTIONS

from shadegrad.models import merge
from shadegrad.models.adapters.training_record import read_record
from shadegrad.models.sources.opening import open_model
from shadegrad.models.turn_end import turn_end
from shadegrad.train import evaluate, finetune

OVER = 2
OWN = TEMPLATE.replace("<|im_end|>", "<|over|>")
CHAT = [{"role": "user", "content": "say 3"}, {"role": "assistant", "content": "the rain"}]


@pytest.fixture
def base(changed_model):
    """It has no template, and `<|over|>` is a special token at which nothing stops."""
    folder = changed_model(eos_token_id=0)
    tokens = folder / "tokenizer.json"
    tokens.write_text(tokens.read_text().replace("<|im_end|>", "<|over|>"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def test_the_end_is_a_marker_that_no_stop_token_follows(base):
    tokenizer = open_model(base).load_tokenizer()
    for template, end in [
        (OWN, OVER),
        (OWN.replace("<|over|>", "\n<|over|>"), OVER),
        (OWN + "{{ eos_token }}", None),
        (TEMPLATE, None),
        ("{{ raise_exception(messages) }}", None),
        (None, None),
    ]:
        assert turn_end(tokenizer, template) == end


def test_markers_that_are_plain_text_get_a_warning(base):
    template = "{% for each in messages %}### {{ each.role }}\n{{ each.content }}\n{% endfor %}"
    options = OPTIONS | {"assistant_loss_only": False, "chat_template": template}
    assert "may never stop" in str(finetune(base, [{"messages": CHAT}], dry_run=True, **options))


@pytest.mark.heavy
def test_it_stops_here_and_in_llama_cpp_and_keeps_its_template(base, llama_cpp, tmp_path, capfd):
    records, lora = [{"messages": CHAT}] * 30, tmp_path / "a.gguf"
    options = OPTIONS | {"lora_modules": "attn_q,attn_v,output,token_embd", "checkpoint_save_steps": 100}
    options |= {"val_split": 0, "batch": 1, "lr_scheduler": "constant", "learning_rate": 0.01}
    run = finetune(base, records, lora, chat_template=OWN, **options)
    assert "warning" not in capfd.readouterr().err
    merged, model = merge(base, run.peft_folder, tmp_path / "merged.gguf").path, load_small(base, lora=lora)
    for each in (model, load_small(merged)):
        answer = each.generate("say 3", temperature=0)
        assert (answer.text(), answer.reason) == ("the rain", "stop")
    prompt = model.tokenizer.render_chat(CHAT[:1], add_generation_prompt=True)
    flags = ["-p", prompt, "-n", 20, "--temp", 0, "-no-cnv", "-c", 64, "--prompt-cache-all", *ONE_CORE]
    llama_cpp("llama-completion", "-m", merged, *flags, "--prompt-cache", tmp_path / "session")
    # The session's third word counts the tokens that llama.cpp has read.
    read = np.fromfile(tmp_path / "session", np.int32, 3)[2]
    assert read == len(answer.prompt_tokens) + len(answer.tokens)

    scored = {"assistant_loss_only": True, "progress": False}
    wanted = evaluate(merged, records[:1], **scored).loss
    assert evaluate(base, records[:1], lora=lora, **scored).loss == pytest.approx(wanted, abs=1e-4)
    model.save_adapter(tmp_path / "saved")
    further = finetune(base, records[:1], tmp_path / "b.gguf", lora=tmp_path / "saved", **options)
    assert read_record(further.adapter).chat_template == OWN
