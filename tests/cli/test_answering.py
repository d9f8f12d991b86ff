"""`chat`, and the ways to give `generate` its prompt."""

import io
import json
import re
from types import SimpleNamespace

import pytest
from family_checks import random_adapter
from model_fixtures import load_small

import shadegrad as sg
from shadegrad.cli import answering, main, prompt_text
from shadegrad.models.adapters.files import write_gguf_adapter
from shadegrad.models.adapters.training_record import training_metadata
from shadegrad.models.dialogue import Dialogue
from shadegrad.models.sources.opening import open_model

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}a:"


@pytest.fixture(scope="module")
def model(plain_model):
    return load_small(plain_model, device="vulkan")


@pytest.fixture
def run(model, monkeypatch, capfd, tmp_path):
    """Runs a command on the loaded model. Gives its status, its two outputs, and the prompts that it read."""
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    monkeypatch.setattr("shadegrad.models.load", lambda *_, **__: model)

    def command(name, *flags, piped=b"", typed=None):
        monkeypatch.setattr("sys.stdin", stdin := io.TextIOWrapper(io.BytesIO(piped), "ascii"))
        if typed is not None:
            stdin.isatty = lambda: True
            monkeypatch.setattr("builtins.input", lambda *_: typed.pop(0))
        prompts, summary = [], answering.summary
        with monkeypatch.context() as patch:
            patch.setattr(answering, "summary", lambda x: prompts.append(x.prompt_tokens) or summary(x))
            status = main([name, "model", "-n", "3", "--temp", "0", "--chat-template", str(template), *flags])
        return status, *capfd.readouterr(), [model.tokenizer.decode(each) for each in prompts]

    return command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_line_from_a_pipe_is_a_turn(run, model, encoding):
    piped = "\ufeffhé\r\n\r\n  \r\nand\\\r\n/clear\r\nso\r\n/exit\r\nnever".encode(encoding)
    status, out, err, prompts = run("chat", "--system", "no", piped=piped)
    first, second, third = (model.generate(each, 3, temperature=0, raw=True).text() for each in prompts)
    assert (status, out) == (0, f"{first}\n{second}\n{third}\n")
    assert prompts == ["s:no|u:hé|a:", f"s:no|u:hé|a:{first}|u:and\\|a:", "s:no|u:so|a:"]
    assert int(re.findall(r"prompt: (\d+)", err)[1]) < len(model.tokenizer.encode(prompts[1])) - 8


def test_a_full_context_drops_the_oldest_turns_and_refuses_what_cannot_fit(run):
    lines = ["1" * 12, "2" * 12, "9" * 70, "3" * 12, "4"]
    status, _, err, prompts = run("chat", "--system", "no", piped="\n".join(lines).encode())
    assert status == 1 and "the context holds 64" in err and "turns were dropped" in err
    assert prompts[2] == f"s:no|u:{lines[3]}|a:" and prompts[3].startswith(prompts[2])


def test_several_lines_and_ctrl_c_at_a_terminal(run, monkeypatch):
    def interrupted(text):
        monkeypatch.setattr(answering, "write", write)
        pieces.append(text)
        raise KeyboardInterrupt

    pieces, write = [], answering.write
    monkeypatch.setattr(answering, "write", interrupted)
    status, _, _, prompts = run("chat", typed=["a\\", "b", '"""c', "", 'd"""', "/exit"])
    assert (status, prompts) == (0, ["u:a\nb|a:", f"u:a\nb|a:{pieces[0]}|u:c\n\nd|a:"])


def test_reasoning_that_the_template_will_not_take_back_is_left_out(model):
    refusing = "{{ raise_exception('marks') if '<|' in messages | map(attribute='content') | join }}"
    dialogue = Dialogue(model, None, {"chat_template": refusing + TEMPLATE})
    text = "hm<|im_start|>yes"
    dialogue.note("so?", SimpleNamespace(tokens=model.tokenizer.encode(text)), text)
    assert model.tokenizer.decode(dialogue.ask("and?")[0].prompt_tokens) == "u:so?|a:yes|u:and?|a:"


def test_an_adapter_brings_the_template_that_it_was_trained_with(plain_model, tmp_path):
    source, path = open_model(plain_model), tmp_path / "adapter.gguf"
    write_gguf_adapter(random_adapter(source), source, path, training_metadata(None, TEMPLATE))
    tuned = load_small(plain_model, device="vulkan", lora=path)
    assert tuned.tokenizer.decode(tuned.generate("hi").prompt_tokens) == "u:hi|a:"
    tuned.save_adapter(again := tmp_path / "again")
    assert load_small(plain_model, device="vulkan", lora=again).tokenizer.chat_template == TEMPLATE


def test_flags_have_the_names_of_the_python_keywords(run, model):
    status, out, _, prompts = run(
        "generate", "-p", "hi", "--system", "no", "--max-tokens", "5", "--temperature", "9", "--seed", "1"
    )
    answer = model.generate("hi", 5, temperature=9, seed=1, system="no", chat_template=TEMPLATE)
    assert (status, out, prompts) == (0, answer.text(), ["s:no|u:hi|a:"])


@pytest.mark.parametrize(
    "prompt", [[5, 6], [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]]
)
def test_a_system_message_is_never_dropped_or_doubled(model, prompt):
    with pytest.raises(sg.ArgumentError, match="system"):
        model.generate(prompt, system="no")


def test_a_template_that_leaves_out_the_system_message_is_reported(model):
    deaf = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.warns(UserWarning, match="leaves out the system message"):
        Dialogue(model, "no", {"chat_template": deaf})


def test_an_unknown_flag_shows_the_usage_of_its_command(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["chat", "model", "--heat", "0"])
    err = capfd.readouterr().err
    assert err.startswith("usage: shadegrad chat") and "unrecognized arguments: --heat 0" in err


def test_chat_needs_a_template(changed_model, capfd):
    config = (folder := changed_model()) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    assert main(["chat", str(folder), "--backend", "vulkan"]) == 1
    assert "has no chat template" in capfd.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_prompt_from_a_file_or_a_pipe(run, tmp_path, encoding):
    (file := tmp_path / "prompt.txt").write_bytes(saved := "\ufeffhé\r\nso \r\n\r\n".encode(encoding))
    for flags in (["-f", str(file)], ["-p", "-"], ["-f", "-"], ["-p", "hé\nso \n"]):
        assert run("generate", *flags, piped=saved)[3] == ["u:hé\nso \n|a:"]
    with pytest.raises(SystemExit):
        run("generate", "-p", "hi", "-f", str(file))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"GGUF\0\0", "is binary"),
        ("hé".encode("utf-32"), "is binary"),
        ("hé!".encode("latin-1"), "is not UTF-8: it has the byte 0xe9"),
        (b"a" * 101, "is larger than the limit"),
        (None, "cannot be read"),
    ],
)
def test_a_prompt_file_that_is_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(prompt_text, "MOST_BYTES", 100)
    if data:
        (tmp_path / "prompt").write_bytes(data)
    with pytest.raises(sg.ArgumentError, match=f"prompt {cause}"):
        prompt_text.read_prompt(tmp_path / "prompt")
