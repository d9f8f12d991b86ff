import numpy as np
import pytest

import shadegrad as sg
from shadegrad.train.rows.packing import (
    IGNORED,
    Example,
    counted,
    empty_rows,
    example_bounds,
    pack,
    shuffled,
    split,
    used,
)

X = IGNORED


def example(tokens, first=0):
    return Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= first)


def test_rows_never_change():
    """Checkpoints of earlier releases depend on these values, and on those of the next two tests."""
    examples = [[10, 11], [20, 21, 22, 23], [30, 31, 32, 33, 34], [40, 41, 42, 43], [50, 51, 52], [60, 61]]
    rows = pack([example(each, first=2 * (each[0] == 20)) for each in examples], 5)
    assert rows.dtype == np.int32
    assert rows.tolist() == [
        [[30, 31, 32, 33, 10], [31, 32, 33, 34, 11], [0, 1, 2, 3, 0], [1, 1, 1, 1, 2]],
        [[20, 21, 22, 60, 0], [X, 22, 23, 61, X], [0, 1, 2, 0, 0], [1, 1, 1, 2, 0]],
        [[40, 41, 42, 50, 51], [41, 42, 43, 51, 52], [0, 1, 2, 0, 1], [1, 1, 1, 2, 2]],
    ]
    assert (used(rows), counted(rows)) == (14, 13)


def test_bounds_give_each_example_its_places_and_each_place_of_padding_its_own():
    rows = pack([example(range(size + 1)) for size in (5, 2, 1)], 5)
    assert example_bounds(np.concatenate([rows, empty_rows(1, 5)])).tolist() == [
        [[0, 5]] * 5,
        [[0, 2], [0, 2], [2, 3], [3, 4], [4, 5]],
        [[at, at + 1] for at in range(5)],
    ]
    assert example_bounds(rows).dtype == np.int32


def test_order_never_changes():
    assert shuffled(10, 0, 0).tolist() == [8, 2, 4, 3, 6, 0, 9, 1, 5, 7]
    assert shuffled(10, 0, 1).tolist() == [6, 7, 4, 0, 1, 8, 2, 9, 5, 3]
    assert shuffled(10, 2**32, 0).tolist() == [0, 9, 3, 4, 5, 7, 8, 6, 1, 2]
    assert shuffled(10, 2**64 - 1, 3).tolist() == [3, 9, 7, 1, 2, 8, 6, 4, 5, 0]


def test_split_never_changes():
    held_out = [12, 30, 33, 56, 85]
    assert split(range(100), 0.05, 0) == ([each for each in range(100) if each not in held_out], held_out)
    assert split(range(40), 0.05, 2**64 - 1)[1] == [20, 28]


@pytest.mark.parametrize(
    ("count", "share", "held_out"), [(19, 0.05, 0), (20, 0.05, 1), (100, 0.29, 29), (1, 0.5, 0), (9, 0.0, 0)]
)
def test_share_is_rounded_down(count, share, held_out):
    assert [len(each) for each in split(range(count), share, 1)] == [count - held_out, held_out]


def test_every_example_comes_back_with_little_padding():
    rng = np.random.default_rng(0)
    examples = [example(rng.integers(0, 99, n), rng.integers(n)) for n in rng.integers(2, 40, 1000)]
    rows, found = pack(examples, 64), []
    for row in rows:
        for number in range(1, row[3].max() + 1):
            tokens, targets, positions, _ = row[:, row[3] == number].tolist()
            assert positions == list(range(len(tokens)))
            found.append((tokens, targets))
        assert (row[:, row[3] == 0].T == [0, X, 0, 0]).all()
    wanted = [(x.tokens[:-1].tolist(), np.where(x.learned, x.tokens, X)[1:].tolist()) for x in examples]
    assert sorted(found) == sorted(wanted)
    assert used(rows) > 0.98 * len(rows) * 64


def test_nothing_to_learn_takes_no_row():
    assert pack([example([]), example([1]), example([1, 2, 3], first=3)], 4).shape == (0, 4, 4)
    assert (used(empty_rows(2, 4)), counted(empty_rows(2, 4))) == (0, 0)


def test_an_example_must_fit():
    assert used(pack([example(range(5))], 4)) == 4
    with pytest.raises(sg.Error, match="6 tokens"):
        pack([example(range(6))], 4)
