"""Which file a tag or a name means, among names as publishers write them."""

import pytest

from shadegrad.core.errors import ModelError
from shadegrad.models.sources.gguf_choice import choose


def chosen(names, tag=None, file=None):
    return choose("own/model", {f"{name}.gguf": 1 for name in names.split()}, tag, file)[0].removesuffix(
        ".gguf"
    )


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_K", "m.Q4_K m.Q4_K_M m.IQ4_K"),
        ("Q4_0", "m_q4_0-it m_Q4_0_4_4"),
        ("f16", "m-F16 m-BF16 mmproj-m-F16 m.mmproj-f16 m-f16.Q8_0"),
        ("Q4_K_M", "m-Q4_K_M m-UD-Q4_K_M mtp-m-Q4_K_M m-Q4_K_M.imatrix"),
        ("Q8_0", "m-Q8_0-Imatrix imatrix-m-Q8_0 m-imatrix"),
        ("IQ2_M", "imatrix/m-NEO-imatrix-IQ2_M imatrix/imatrix"),
        ("f16", "m-f16 m-f16-imatrix"),
        ("ud-q4_k_m", "m-UD-Q4_K_M m-Q4_K_M"),
        ("Q1_0", "m-Q1_0 m-TQ1_0"),
        ("Q6_K", "m.i1-Q6_K m.i1-Q6_K_L"),
        ("Q8_0", "m-q8_0 m-q8_0-00001-of-00002 m-q8_0-00002-of-00002"),
        ("Q8_0", "Q8_0/m BF16/m"),
        ("7B-Q8_0", "m-7B-Q8_0 m-27B-Q8_0"),
        ("MXFP4_MOE", "m-MXFP4_MOE m-MXFP4"),
        ("compact", "m-Compact m-Compacter"),
    ],
)
def test_a_tag_is_a_whole_part_of_the_name(tag, names):
    assert chosen(names, tag) == names.split()[0]


@pytest.mark.parametrize("tag", ["Q4", "K_M", "Q4_K", "F16", "-"])
def test_a_piece_of_a_type_is_no_tag(tag):
    with pytest.raises(ModelError, match="has no model with the tag"):
        chosen("m-Q4_K_M m-BF16 mmproj-F16 plain", tag)


def test_an_ambiguous_tag_lists_the_files_that_fit():
    with pytest.raises(
        ModelError, match=r"2 models .*\n +a-Q8_0.gguf.*\n +b-Q8_0.gguf.*\n.*own/model/a-Q8_0.gguf"
    ):
        chosen("a-Q8_0 b-Q8_0 a-Q4_0", "Q8_0")


@pytest.mark.parametrize("file", ["x/M-00002-of-00002.gguf", "m.gguf", "X/m-00001-of-00002.GGUF"])
def test_a_file_is_found_in_any_case_and_by_any_shard(file):
    assert chosen("x/M-00001-of-00002 x/M-00002-of-00002 am", file=file) == "x/M-00001-of-00002"
