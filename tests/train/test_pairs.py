"""From preference records to rows, and the order of a run's rows. Nothing here needs a device."""

import numpy as np
import pytest
from data_rows import prepared
from tiny_pairs import PAIRS
from tiny_run import RECORDS

import shadegrad as sg
from shadegrad.models.sources.opening import open_model
from shadegrad.train.rows.batches import Batches
from shadegrad.train.rows.data import evaluation_rows, select
from shadegrad.train.rows.packing import IGNORED, counted, pair_count, shuffled, used
from shadegrad.train.settings import Settings


@pytest.fixture(scope="module")
def tokenizer(plain_model):
    return open_model(plain_model, progress=False).load_tokenizer()


@pytest.fixture
def said():
    return []


@pytest.fixture
def rows_of(tokenizer, said):
    def rows(data, **options):
        settings = Settings(**{"loss": "dpo", "val_split": 0} | options)
        return prepared(data, tokenizer, settings, None, said.append)[0]

    return rows


def answers(rows, tokenizer):
    """What is learned of each sequence, a list for each row."""
    return [
        [
            tokenizer.decode(targets[(numbers == each) & (targets != IGNORED)].tolist())
            for each in range(1, numbers.max() + 1)
        ]
        for _, targets, _, numbers in rows
    ]


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_strings_are_joined_and_ended_and_an_empty_answer_is_only_the_end(rows_of, tokenizer):
    assert answers(rows_of([pair("2+2=", "4", "5<|im_end|>")]), tokenizer) == [["4<|im_end|>", "5<|im_end|>"]]
    assert answers(rows_of([pair("so ", "it is", "")]), tokenizer) == [[" it is<|im_end|>", "<|im_end|>"]]


def test_of_messages_only_the_last_answer_counts(rows_of, tokenizer):
    asked = [*RECORDS[0]["messages"], {"role": "user", "content": "again"}]
    rows = rows_of([pair(asked, *([{"role": "assistant", "content": each}] for each in ("yes", "no")))])
    assert answers(rows, tokenizer) == [["yes<|im_end|>", "no<|im_end|>"]]
    text = tokenizer.decode(rows[0, 0, rows[0, 3] == 2].tolist())
    assert text.endswith("again<|im_end|>\n<|im_start|>assistant\nno<|im_end|>")


def test_pairs_are_packed_whole_and_tightly(rows_of, tokenizer):
    rows = rows_of(PAIRS, context=64)
    assert rows.shape[-1] == 64
    assert pair_count(rows) == len(PAIRS)
    assert used(rows) > 0.8 * rows[:, 0].size
    for row in answers(rows, tokenizer):
        assert ["rain" in each for each in row] == [True, False] * (len(row) // 2)


@pytest.mark.parametrize(("context", "width"), [(45, 90), (64, 96), (100, 100), (None, 512)])
def test_the_context_limits_each_side_and_rows_widen_for_a_pair(rows_of, said, context, width):
    rows = rows_of([pair("1" * 40, "2" * 5, "3" * 5)], context=context)
    assert (rows.shape[-1], used(rows), counted(rows)) == (width, 90, 12)
    assert not any("truncated" in each for each in said)


def test_pairs_that_teach_nothing_are_dropped_and_counted(tokenizer, said):
    data = [
        pair("1", "2", "3"),
        pair("1", "2" * 30, "3"),
        pair("1", "2" * 30 + "4", "2" * 30 + "5"),
        pair("1" * 30, "2", "3"),
        pair("1", "2", "2"),
    ]
    found = select(data, tokenizer, Settings(loss="dpo", context=16), None, said.append)
    assert [[len(side.tokens) for side in each] for each in found.training] == [[3, 3], [17, 3]]
    assert found.tallies[0][2:] == (5, 0, 3, 2, 1)
    assert "dropped 1 pair whose chosen and rejected answers are identical" in said
    assert any(each.startswith("truncated 3 pairs, and dropped 2 of them") for each in said)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([pair("1", "2", "2")], {}, "the same in every pair"),
        ([pair("1" * 30, "2", "3")], {"context": 16}, "a context of 31 would hold them all"),
        (RECORDS, {}, "--loss"),
        (PAIRS, {"loss": "sft"}, "--loss dpo"),
    ],
)
def test_data_that_does_not_suit_the_loss_is_refused(rows_of, data, options, cause):
    with pytest.raises(sg.DataError, match=cause):
        rows_of(data, **options)


def test_a_held_out_source_replaces_the_split_and_shares_the_width(tokenizer):
    long = [pair("1" * 40, "2", "3")]
    rows, held_out = prepared(PAIRS, tokenizer, Settings(loss="dpo", context=64), None, str, held_out=long)
    assert (pair_count(rows), pair_count(held_out)) == (len(PAIRS), 1)
    assert rows.shape[-1] == held_out.shape[-1] == 96
    alone, _ = prepared(PAIRS, tokenizer, Settings(loss="dpo", context=64, val_split=0), None, str)
    np.testing.assert_array_equal(rows[..., :64], alone)
    with pytest.raises(sg.DataError, match=r"val_file\[0\]"):
        prepared(PAIRS, tokenizer, Settings(loss="dpo"), None, str, held_out=RECORDS)


def test_a_long_held_out_record_is_scored_whole_and_leaves_the_training_rows_alone(tokenizer):
    given, long = (tokenizer, Settings(val_split=0), None, str), [{"text": "1" * 700}]
    rows, held_out = prepared(RECORDS, *given, held_out=long)
    np.testing.assert_array_equal(rows, prepared(RECORDS, *given)[0])
    assert (rows.shape[-1], counted(held_out)) == (512, 700)


def test_evaluation_counts_each_token_of_a_long_record_once(tokenizer):
    data = [{"prompt": "1" * 40, "completion": "23" * 20}]
    whole, split = (
        evaluation_rows(data, tokenizer, Settings(context=each, assistant_loss_only=True), None, str)[:, 1]
        for each in (128, 16)
    )
    assert sorted(split[split != IGNORED]) == sorted(whole[whole != IGNORED])


def test_batches_are_shuffled_for_each_epoch_in_any_order_of_asking():
    batches = Batches(np.arange(5), 2, seed=7)
    assert (batches.per_epoch, batches.name) == (3, None)
    for epoch in (2, 0):
        steps = [batches[3 * epoch + place] for place in range(3)]
        assert np.concatenate(steps).tolist() == shuffled(5, 7, epoch).tolist()


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (lambda *_: [], "no steps"),
        (lambda *_: [[5]], "from 0 to 4"),
        (lambda *_: [[]], "one or more"),
        (lambda *_: [0, 1], "a list of"),
        (lambda *given: [[0]] * (1 + given[-1]), "as many for each"),
        ([[0]], "give a function"),
    ],
)
def test_batches_that_make_no_sense_are_refused(order, cause):
    with pytest.raises(sg.Error, match=cause):
        Batches(np.arange(5), 2, 0, order)[1]
