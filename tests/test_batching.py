import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seqlab.batching.batch import Batch, input_side, micro_batches
from seqlab.batching.rows import RowWriter, truncate
from seqlab.batching.sampler import plan_epoch

lengths = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=200).map(np.array)


@given(lengths, st.integers(1, 500), st.integers(0, 9))
def test_a_plan_has_each_row_once_and_keeps_the_budget(lengths, budget, seed):
    plan = plan_epoch(lengths, batch_tokens=budget, seed=seed, epoch=0)
    assert sorted(np.concatenate(plan)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or lengths[rows].sum() <= budget for rows in plan)


def test_a_plan_is_a_function_of_seed_and_epoch():
    lengths = np.random.default_rng(0).integers(1, 60, (500, 2))

    def plan(seed, epoch):
        return [rows.tolist() for rows in plan_epoch(lengths, batch_tokens=400, seed=seed, epoch=epoch)]

    assert plan(0, 1) == plan(0, 1)
    assert len({str(plan(*key)) for key in [(0, 0), (0, 1), (1, 0)]}) == 3


def test_both_sides_of_varied_rows_are_padded_little():
    random = np.random.default_rng(0)
    source = random.integers(5, 80, 10_000)
    lengths = np.stack([source, (source * random.uniform(2, 4, 10_000)).astype(int)], axis=1)
    plan = plan_epoch(lengths, batch_tokens=2048, seed=0, epoch=0)
    padded = sum(len(rows) * lengths[rows].max(axis=0) for rows in plan)
    assert (padded < 1.1 * lengths.sum(axis=0)).all()


def test_rows_of_like_length_are_mixed_since_length_may_give_away_content():
    lengths = np.random.default_rng(0).integers(20, 26, (2000, 1))
    plan = plan_epoch(lengths, batch_tokens=512, seed=0, epoch=0)
    assert np.mean([len(np.unique(lengths[rows])) for rows in plan]) > 5


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 100), st.integers(1, 4))
def test_micro_batches_share_out_each_row_once_and_whole(sizes, tokens, ranks):
    sizes = np.array(sizes)
    ids = np.where(np.arange(sizes.max()) < sizes[:, None], np.arange(1, len(sizes) + 1)[:, None], 0)
    batch = Batch({"text": input_side(ids, sizes)}, lines=np.arange(len(sizes)))
    parts = [
        part for rank in range(ranks) for part in micro_batches(batch, tokens=tokens, rank=rank, ranks=ranks)
    ]
    assert sorted(line for part in parts for line in part.lines) == list(range(len(sizes)))
    for part in parts:
        assert len(part) == 1 or part.padded_tokens <= tokens
        assert (part.arrays["input_ids"].sum(axis=1) == (part.lines + 1) * sizes[part.lines]).all()


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=8), min_size=1, max_size=20))
def test_rows_come_back_as_written_also_in_another_interpreter(rows):
    writer = RowWriter()
    writer.extend(rows[:3])
    writer.extend(rows[3:])
    stored = pickle.loads(pickle.dumps(writer.finish()))
    ids, sizes = stored.padded(np.arange(len(rows))[::-1], pad=-1)
    assert [row[:size].tolist() for row, size in zip(ids, sizes, strict=True)] == rows[::-1]
    assert (ids == -1).sum() == ids.size - sum(map(len, rows))


def test_truncation_keeps_the_closing_tokens():
    assert truncate([5, 6, 7, 8, 2, 9], 4, closing=2) == [5, 6, 2, 9]
    assert truncate([5, 6, 7], 2, closing=0) == [5, 6]
    assert truncate([5, 1], 4, closing=1) == [5, 1]
