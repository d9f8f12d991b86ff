import pytest

from shadegrad.core.planner import Planner, Target
from shadegrad.core.profiles import profile
from shadegrad.custom import Kernel, Tiling, read, update


@pytest.fixture
def shader_of(tmp_path_factory):
    """Gives the shader of a template's text, with operands x and y, two parameters and a shared array."""
    folder = tmp_path_factory.mktemp("bodies")

    def shader(text, batch=(), params=None, subgroups=True):
        # Templates are remembered by their paths, so each text gets its own.
        path = folder / str(hash(text)) / "body.j2"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        planner = Planner(Target(profile("nvidia")), 0)
        x, y = planner.new((*batch, 8)), planner.new((*batch, 8))
        axes = "... cols" if batch else "cols"
        kernel = Kernel(
            path,
            Tiling(8, {}, {"exchange": ("f32", 8)}),
            {"x": read(x, axes), "y": update(y, axes)},
            params=params or {"scale": 1.0, "shift": 1},
            subgroups=subgroups,
        )
        planner.add(kernel)
        return planner.finish((y,)).stages[0].shader

    return shader
