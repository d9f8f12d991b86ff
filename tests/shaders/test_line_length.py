"""ruff does not read templates, so their line limit is checked here."""

from shadegrad.shaders.templating import TEMPLATES


def test_no_template_line_passes_120_characters():
    lines = {
        f"{path.relative_to(TEMPLATES)}:{number}": line
        for path in TEMPLATES.rglob("*.j2")
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
    }
    assert lines
    assert [place for place, line in lines.items() if len(line) > 120] == []
