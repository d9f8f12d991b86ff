"""Write an op's shaders as GLSL, WGSL or SPIR-V. Needs no device."""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from shadegrad.cli import selection
from shadegrad.core.errors import ArgumentError, ShaderError
from shadegrad.core.launch import Shader
from shadegrad.core.profiles import profile
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.testing.arguments import plan_case

_SUFFIXES = {"glsl": "comp", "wgsl": "wgsl", "spirv": "spv"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="our name or ggml's, in any case")
    parser.add_argument("--lang", choices=list(_SUFFIXES), required=True, help="spirv needs glslang")
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        help="write every variant that the op's test cases use; without it, its main shader is printed",
    )
    selection.add_kernel_options(parser)
    selection.add_schedule_option(parser)


def _code(shader: Shader, language: str) -> bytes:
    source = assemble(shader, "wgsl" if language == "wgsl" else "glsl", browser=True)
    try:
        return compile_glsl(source.text) if language == "spirv" else source.text.encode()
    except ShaderError as error:
        raise source.compiler_error(shader.template, str(error)) from None


def run(arguments: argparse.Namespace) -> bool:
    limits = profile(arguments.limits or "webgpu-default")
    if arguments.schedule == "subgroup" and not limits.subgroup_size:
        # Shaders planned for the smallest subgroup are correct on every device with subgroups.
        limits = replace(limits, subgroup_size=4)
    if arguments.schedule == "matrix" and not arguments.limits:
        limits = profile("nvidia")
    if arguments.lang == "wgsl":
        limits = limits.without("matrices")
    plans = [
        (op.name, plan_case(op, case, limits, arguments.schedule))
        for op in selection.ops([arguments.op], arguments.load)
        for case in op.cases()
    ]
    if not plans:
        raise ArgumentError(f"emit: {arguments.op} has no test case to take its shaders from")
    if arguments.output is None:
        if arguments.lang == "spirv" and sys.stdout.isatty():
            raise ArgumentError("emit: SPIR-V is binary; give -o DIR, or redirect the output")
        main = max(plans[0][1].stages, key=lambda stage: stage.kernel.flops)
        sys.stdout.buffer.write(_code(main.shader, arguments.lang))
        return True

    arguments.output.mkdir(parents=True, exist_ok=True)
    variants: Counter[str] = Counter()
    for shader, name in {stage.shader: name for name, plan in plans for stage in plan.stages}.items():
        kernel = Path(shader.template).name.partition(".")[0]
        stem = name if kernel == name else f"{name}.{kernel}"
        path = arguments.output / f"{stem}.{variants[stem]}.{_SUFFIXES[arguments.lang]}"
        variants[stem] += 1
        path.write_bytes(_code(shader, arguments.lang))
        print(path)
    return True
