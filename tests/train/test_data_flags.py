"""Several paths after one flag, as a shell makes of a pattern."""

import pytest

from shadegrad import cli, train


class Called(Exception):
    pass


def given(line, monkeypatch):
    def call(**keywords):
        raise Called(keywords)

    for name in ("finetune", "evaluate"):
        monkeypatch.setattr(train, name, call)
    with pytest.raises(Called) as called:
        cli.main(line.split())
    return called.value.args[0]


@pytest.mark.parametrize("command", ["finetune", "eval"])
@pytest.mark.parametrize("model", ["m.gguf", "owner/repo"])
@pytest.mark.parametrize(
    "line",
    [
        "M -f a.csv b.csv",
        "-f a.csv b.csv M",
        "-f a.csv M -f b.csv",
        "-f a.csv -f b.csv M",
        "-f a.csv b.csv --assistant-loss-only M",
    ],
)
def test_the_model_may_stand_anywhere(command, model, line, monkeypatch):
    keywords = given(f"{command} {line.replace('M', model)}", monkeypatch)
    assert (keywords["model"], keywords["data"]) == (model, ["a.csv", "b.csv"])


def test_held_out_paths(monkeypatch):
    keywords = given("finetune -f a.csv b.csv --val-file c.csv d.csv m", monkeypatch)
    assert (keywords["model"], keywords["val_file"]) == ("m", ["c.csv", "d.csv"])


@pytest.mark.parametrize("line", ["-f a.csv", "-f a.csv b.csv", "-f a b --val-file c m"])
def test_a_missing_or_doubtful_model_is_refused(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["finetune", *line.split()])
    assert "MODEL is required; give it first" in capsys.readouterr().err
