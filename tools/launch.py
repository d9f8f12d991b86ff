"""What tools/run, test, bench, compilers and dev each need, and the command that each then becomes."""

import os
import sys

from bootstrap import features, heavy_tests, peers, vulkan
from bootstrap.components import GLSLANG
from bootstrap.process import ROOT, SetupError, output_of, say
from bootstrap.virtualenv import Virtualenv

VENV = Virtualenv(ROOT / ".venv")
MODEL_COMMANDS = {"quantize", "generate", "chat", "finetune", "eval", "merge"}


def prepare(*extras: str) -> None:
    VENV.install_project(*extras)
    vulkan.provide_missing()
    os.environ["PATH"] = f"{VENV.python.parent}{os.pathsep}{os.environ['PATH']}"


def run(args: list[str]) -> list[str]:
    prepare(*["models"] * (not MODEL_COMMANDS.isdisjoint(args[:1])))
    return [str(VENV.python.with_name("shadegrad")), *args]


def test(args: list[str]) -> list[str]:
    prepare("dev", "models")
    selection = ["-m", "not heavy"]
    if "--all" in args:
        args = [arg for arg in args if arg != "--all"]
        selection = []
        heavy_tests.provide(VENV)
    elif os.environ.get("SHADEGRAD_VALIDATE", "") not in ("", "0"):
        vulkan.provide_validation_layer()
    lacking = features.provide(VENV)
    args = with_absolute_paths(args)
    os.chdir(ROOT)
    # Under PYTHONDONTWRITEBYTECODE, each of the tests' hundreds of processes would compile the source again.
    output_of(VENV.python, "-Pm", "compileall", "-q", "src")
    # -P: otherwise the top-level links `ops`, `runtime` and `shaders` would be importable.
    command = [str(VENV.python), "-P", "-m", "pytest", "--dist", "worksteal", "-n", "2", *selection, *args]
    if lacking:
        sys.exit(features.run_in_two_parts(command, lacking))
    return command


def with_absolute_paths(args: list[str]) -> list[str]:
    """Keep the caller's test paths valid once the working directory is the checkout."""
    return [
        os.path.abspath(arg) if option not in ("-k", "-m") and os.path.exists(arg.split("::")[0]) else arg
        for option, arg in zip(["", *args], args, strict=False)
    ]


def bench(args: list[str]) -> list[str]:
    options = {arg.partition("=")[0] for arg in args}
    if "--offline" in options or peers.brought_along():
        python = sys.executable
        peers.use_what_is_there()
    else:
        python = str(VENV.python)
        prepare()
        if not {"-h", "--help", "--list", "--load"} & options:
            peers.provide(VENV, args)
        elif "--chart" in options:
            peers.provide_matplotlib(VENV)
    return module(python, "tools.benchmarks", args)


def compilers(args: list[str]) -> list[str]:
    prepare()
    if vulkan.glslang_version() < features.FULL_GLSLANG and not os.environ.get("SHADEGRAD_GLSLANG"):
        # An older one would leave out the kernels on matrix units and packed dot products.
        GLSLANG.fetch_from_conda()
    return module(str(VENV.python), "tools.gpu_compilers", args)


def module(python: str, name: str, args: list[str]) -> list[str]:
    folders = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return [python, "-Pm", name, *args]


def dev(args: list[str]) -> list[str]:
    if not args:
        raise SetupError("usage: tools/dev COMMAND [ARGS]")
    prepare("dev", "models")
    return args


def main() -> int:
    os.environ.setdefault("PATH", os.defpath)
    try:
        tools = {"run": run, "test": test, "bench": bench, "compilers": compilers, "dev": dev}
        command = tools[sys.argv[1]](sys.argv[2:])
        os.execvp(command[0], command)
    except (SetupError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
