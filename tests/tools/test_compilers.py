"""What `tools/compilers` reads from machine code, how it deals shaders out, and what it prints."""

from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def c(import_tool):
    """The modules."""
    names = ("check", "children", "listings", "main_loop", "table")
    return SimpleNamespace(**{n: import_tool(f"gpu_compilers.{n}") for n in names})


AMD_MATMUL = """
BB0:
    buffer_load_b32 v9, v0, s[0:3], 0 offen
BB1:
    buffer_load_b128 v[0:3], v4, s[0:3], 0 offen
    buffer_load_u16 v5, v4, s[0:3], 0 offen
    s_waitcnt vmcnt(0)
    v_cvt_f16_f32_e32 v0, v0
    ds_store_b128 v6, v[0:3]
    s_barrier
    v_wmma_f32_16x16x16_f16 v[8:11], v[16:23], v[24:31], v[8:11]
    (then repeated 1 times)
    s_add_u32 s4, s4, 1
    s_cbranch_scc1 BB1
BB2:
    buffer_store_b32 v8, v4, s[0:3], 0 offen
    s_endpgm
"""

NVIDIA_MATMUL = """
block.u 0 L0 [] -> {
r0 = mov 0x0
} -> [1]
block.u 1 L1 [0, 1] -> {
r4..8 = ld.global.a64.constant.b128 [r2..4]
r9 = ld.shared.b32 [r8]
ur1 = iadd3 ur1 0x1 rZ
r10 = fmul r4 r9
nop
bar.sync
r12..16 = hmma.m16n8k16.f32 r4..8 r16..18 r12..16
r20..24 = hmma.m16n8k8.f32 r4..6 r16 r20..24
@p0 bra L1
} -> [1, 2]
block.u 2 L2 [1] -> {
st.global.a64.b32 [r2..4] r12
exit
} -> []
"""


def amd(*lines):
    return "\n".join(line if line.endswith(":") else f"    {line}" for line in lines)


def test_radvs_main_loop_is_counted_without_its_waits_or_what_is_round_it(c):
    loop = c.main_loop.main_loop(AMD_MATMUL, 64)
    assert (loop.instructions, loop.alu, loop.barriers, loop.loads) == (9, 1, 1, {2: 1, 16: 1})
    assert loop.matrix == {"v_wmma_f32_16x16x16_f16": 2}
    assert (loop.other_per_matrix, loop.alu_per_matrix) == (3.5, 0.5)
    assert not loop.whole_kernel and not loop.inner_loops


def test_at_half_the_lanes_vector_instructions_count_half_and_scalar_ones_in_full(c):
    loop = c.main_loop.main_loop(AMD_MATMUL, 32)
    assert (loop.other_per_matrix, loop.alu_per_matrix) == ((4 / 2 + 3) / 2, 0.25)


def test_nvks_matrix_instructions_count_by_their_size(c):
    loop = c.main_loop.main_loop(NVIDIA_MATMUL, 32)
    assert (loop.instructions, loop.alu, loop.barriers, loop.loads) == (8, 1, 1, {16: 1})
    assert loop.other_per_matrix == 6 / 1.5


@pytest.mark.parametrize(
    ("opcode", "nbytes"),
    [
        ("buffer_load_dwordx4", 16),
        ("global_load_dword", 4),
        ("buffer_load_ushort", 2),
        ("buffer_load_ubyte", 1),
        ("global_load_b96", 12),
        ("buffer_load_d16_hi_b16", 2),
    ],
)
def test_a_loads_width_is_read_from_each_generations_opcode(c, opcode, nbytes):
    assert c.main_loop.main_loop(amd("BB0:", f"{opcode} v0", "s_endpgm"), 64).loads == {nbytes: 1}


def test_the_loop_that_multiplies_wins_over_a_longer_one(c):
    staging = ["BB1:", "buffer_load_b32 v0", *["v_add_u32 v1"] * 5, "s_cbranch_scc1 BB1"]
    summing = ["BB2:", "buffer_load_b64 v0", "v_fmac_f32 v2", "s_cbranch_scc1 BB2"]
    loop = c.main_loop.main_loop(amd("BB0:", *staging, *summing, "s_endpgm"), 64)
    assert (loop.instructions, loop.loads, loop.other_per_matrix) == (3, {8: 1}, None)


def test_a_loop_over_staged_tiles_is_widened_to_the_one_that_loads_them(c):
    inner = ["BB2:", "ds_load_b32 v1", "v_fmac_f32 v2", "s_cbranch_scc1 BB2"]
    code = amd("BB0:", "BB1:", "buffer_load_b32 v0", *inner, "s_cbranch_scc1 BB1", "s_endpgm")
    loop = c.main_loop.main_loop(code, 64)
    assert (loop.instructions, loop.inner_loops, loop.whole_kernel) == (5, 1, False)


def test_a_block_that_was_moved_away_belongs_to_its_loop_and_one_in_between_does_not(c):
    loop = ["BB1:", "buffer_load_b32 v0", "s_cbranch_scc1 BB3"]
    code = amd("BB0:", *loop, "BB2:", "v_mov_b32 v3", "s_endpgm", "BB3:", "v_fmac_f32 v2", "s_branch BB1")
    assert c.main_loop.main_loop(code, 64).instructions == 4


def test_a_kernel_without_a_loop_is_counted_whole(c):
    loop = c.main_loop.main_loop(amd("BB0:", "buffer_load_b32 v0", "v_fmac_f32 v2", "s_endpgm"), 64)
    assert (loop.instructions, loop.whole_kernel) == (3, True)


@pytest.mark.parametrize(
    "code", ["", "START B0 (12 cycles)\nmov(16) g2<1>UD g0<8,8,1>UD", "block0 {\nnop\n}"]
)
def test_other_drivers_code_is_not_counted(c, code):
    assert c.listings.parse(code) is None and c.main_loop.main_loop(code, 32) is None


def test_each_compiler_gets_each_shader_once_and_every_target_its_matrix_kernels(c):
    plain = {f"{n:x}": {"matrices": False} for n in range(8)}
    matrix = {"f0": {"matrices": True}}
    own = {key: {"matrices": False} for key in ("e0", "e1")}
    shares = c.check.deal({"rdna3": plain | matrix, "rdna4": plain | matrix | own, "turing": plain})
    assert shares["turing"] == list(plain)
    assert sorted(shares["rdna3"] + shares["rdna4"]) == sorted([*plain, *own, *matrix, *matrix])
    assert set(own) < set(shares["rdna4"]) and len(shares["rdna3"]) == 5


@pytest.mark.parametrize(
    ("result", "fails"),
    [({"messages": [], "spills": 9}, False), ({"messages": ["bad"]}, True), ({"failure": "CRASH"}, True)],
)
def test_crashes_and_validation_messages_fail_a_check_and_spills_do_not(c, result, fails):
    assert c.check.failed(c.children.Outcome(results={"0": result})) == fails


def test_a_mock_that_does_not_open_fails_a_check(c):
    outcome = c.children.Outcome(failure="no device")
    assert c.check.failed(outcome) and "no device" in "".join(c.check.report("m1", outcome))


def test_markdown_by_column_sets_the_targets_side_by_side(c):
    def sides(ours, theirs):
        return {
            "shadegrad": c.children.Outcome({"device": "GPU", "driver": "Mesa 1"}, {"a|b": ours, "c": {}}),
            "ggml": c.children.Outcome(results={"a|b": theirs}),
        }

    reports = {
        "rdna3": sides({"occupancy": 4}, {"occupancy": 16}),
        "arc": sides({"occupancy": None}, {}),
        "ada": sides({"failure": "CRASH"}, {}),
    }
    (table,) = c.table.tables(reports, ["occupancy"], "column", markdown=True)
    assert table.splitlines() == [
        "occupancy, Mesa 1 (shadegrad / ggml; counts, not speeds)",
        "",
        "| case | rdna3 | ada |",
        "| --- | --- | --- |",
        r"| `a\|b` | 4 / 16 | failed / - |",
    ]
