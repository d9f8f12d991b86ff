"""Write an op's shaders as WGSL, GLSL or SPIR-V, and for one case its manifest. Needs no device."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shadegrad.cli import selection
from shadegrad.core.cases import Case
from shadegrad.core.errors import ArgumentError, ShaderError
from shadegrad.core.launch import Shader
from shadegrad.core.limits import Limits
from shadegrad.core.module import Module
from shadegrad.core.planner import Target
from shadegrad.core.profiles import profile
from shadegrad.core.view import buffer_sizes, fresh_view
from shadegrad.runtime.export.folder import SUFFIXES, write_folder
from shadegrad.runtime.export.manifest import Frozen, Port
from shadegrad.runtime.export.replanning import browser_limits
from shadegrad.runtime.graph import Call, Graph, Value, Virtual
from shadegrad.runtime.lowering.lower import lower
from shadegrad.runtime.op import Op
from shadegrad.runtime.plannable import PlannedOp
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.shaders.notes import fixed_in, with_note
from shadegrad.testing.arguments import precision_for
from shadegrad.testing.case_text import parse_for_any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="our name or ggml's, in any case")
    parser.add_argument(
        "--lang",
        choices=("glsl", "wgsl", "spirv"),
        default="wgsl",
        help="spirv needs glslang (default: wgsl)",
    )
    parser.add_argument(
        "--case",
        metavar="TEXT",
        help="your own shapes, types and options, such as 'x=f32[8,4096],scale=0.5'",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        help="write all shaders, with a manifest if --case is given; without it, the main shader is printed",
    )
    selection.add_kernel_options(parser)
    selection.add_schedule_option(parser)


class _Emission:
    """One case of one op, planned."""

    def __init__(self, op: Op, case: Case, arguments: argparse.Namespace) -> None:
        self.op, self.case, self.language, self.schedule = op, case, arguments.lang, arguments.schedule
        self.profile = arguments.limits or ("nvidia" if self.schedule == "matrix" else "webgpu-default")
        self.limits = self._limits(for_player=arguments.case is not None and not arguments.limits)
        views = {name: each.view(self.limits) for name, each in case.inputs.items()}
        target = Target(self.limits, precision_for(self.schedule), self.schedule)
        self.planned = PlannedOp(op, target, views, case.options)
        self.stages = {stage.shader: stage for stage in reversed(self.planned.plan.stages)}

    def _limits(self, for_player: bool) -> Limits:
        if self.language == "wgsl" and for_player and self.schedule in (None, "portable"):
            return browser_limits(self.profile)
        limits = profile(self.profile)
        if self.schedule == "subgroup" and not limits.subgroup_size:
            # Shaders planned for the smallest subgroup are correct on every device with subgroups.
            limits = replace(limits, subgroup_size=4)
        return limits.without("matrices") if self.language == "wgsl" else limits

    def code(self, shader: Shader) -> bytes:
        return with_note(
            self._own(shader.module) if shader.module else self._made(shader), self._note(shader)
        )

    def _own(self, module: Module) -> str | bytes:
        """A user's whole shader, with its includes, defines and constants filled in."""
        language = "wgsl" if isinstance(module.code, str) else "spirv"
        if language != self.language:
            raise ArgumentError(
                f"emit: {self.op.name} runs {module.name}, a shader of your own, which cannot be translated "
                f"to {self.language}; give --lang {language}"
            )
        return module.code

    def _made(self, shader: Shader) -> str | bytes:
        source = assemble(shader, "wgsl" if self.language == "wgsl" else "glsl", browser=True)
        try:
            return compile_glsl(source.text) if self.language == "spirv" else source.text
        except ShaderError as error:
            raise source.compiler_error(shader.template, str(error)) from None

    def _note(self, shader: Shader) -> Iterator[str]:
        stage = self.stages[shader]
        schedule = f" and the {self.schedule} schedule" if self.schedule else ""
        yield f"Made by shadegrad for {self.op.name}, under {self.profile}{schedule}, for the case"
        yield str(self.case)
        if len(names := [each.kernel.name for each in self.planned.plan.stages]) > 1:
            yield f"This is {stage.kernel.name}, one of the kernels of that call: {', '.join(names)}."
        yield from fixed_in(stage)
        yield "`shadegrad emit --case ... -o DIR` also writes a manifest of buffers and launches."

    def write(self, folder: Path) -> list[Path]:
        """The shaders and the manifest. An input that the op changes is among the outputs."""
        storages = [
            Virtual(buffer_sizes(fresh_view(each.placement()[0], view.dtype, self.limits)))
            for each, view in zip(self.case.inputs.values(), self.planned.views.values(), strict=True)
        ]
        call = Call.on(self.planned, storages)
        results: dict[str, Value | None] = {f"result.{at}": each for at, each in enumerate(call.outputs)}
        returned = {each.storage for each in call.outputs if each}
        results |= {n: v for n, v in call.inputs.items() if v in call.changed and v.storage not in returned}
        graph = Graph(self.limits, storages, [*dict.fromkeys(v.storage for v in results.values() if v)])
        graph.splice(0, 0, [call])
        executable, indices = lower(graph)
        inputs, outputs = (
            [Port(name, indices[v.storage], v.view) if v else Frozen(name, None) for name, v in named.items()]
            for named in (call.inputs, results)
        )
        about = {
            "op": self.op.name,
            "case": str(self.case),
            "profile": self.profile,
            "schedule": self.schedule,
        }
        return write_folder(
            folder,
            executable,
            inputs,
            outputs,
            language=self.language,
            code=self.code,
            subgroup_size=self.limits.subgroup_size,
            about=about,
        )


def _write_variants(emissions: list[_Emission], folder: Path) -> list[Path]:
    """Each shader once, with the note of the first case that uses it."""
    first: dict[Shader, _Emission] = {}
    for emission in emissions:
        for stage in emission.planned.plan.stages:
            first.setdefault(stage.shader, emission)
    files, variants = {}, Counter[str]()
    for shader, emission in first.items():
        name, kernel = emission.op.name, Path(shader.template).name.partition(".")[0]
        stem = name if kernel == name else f"{name}.{kernel}"
        files[folder / f"{stem}.{variants[stem]}.{SUFFIXES[emission.language]}"] = emission.code(shader)
        variants[stem] += 1
    # Nothing is written unless every shader is valid.
    folder.mkdir(parents=True, exist_ok=True)
    for path, code in files.items():
        path.write_bytes(code)
    return list(files)


def run(arguments: argparse.Namespace) -> bool:
    ops = selection.ops([arguments.op], arguments.load)
    if arguments.case is None:
        cases = [(op, case) for op in ops for case in op.cases()]
    else:
        cases = parse_for_any(ops, arguments.case)[:1]
    if not cases:
        raise ArgumentError(
            f'emit: {arguments.op} has no test case; give its shapes, as in --case "x=f32[8,64]"'
        )
    emissions = (_Emission(op, case, arguments) for op, case in cases)
    if arguments.output is not None:
        folder = arguments.output
        paths = (
            _write_variants([*emissions], folder) if arguments.case is None else next(emissions).write(folder)
        )
        print(*paths, sep="\n")
        return True

    if arguments.lang == "spirv" and sys.stdout.isatty():
        raise ArgumentError("emit: SPIR-V is binary; give -o DIR, or redirect the output")
    for emission in emissions:
        if launched := [stage for stage in emission.planned.plan.stages if stage.launches]:
            sys.stdout.buffer.write(emission.code(max(launched, key=lambda stage: stage.kernel.flops).shader))
            return True
    raise ArgumentError(f"emit: {cases[0][0].name} runs no shader for {cases[0][1]}; give another --case")
