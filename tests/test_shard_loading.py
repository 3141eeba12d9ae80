import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lddl_shards import PIECES, npy, numbers_in, write_numbered, write_rows
from tiny_encoders import config_of, word_pieces
from torch.utils.data import DataLoader

import seqlab as sl
from seqlab.shards import reading, stream

TOKENIZER = word_pieces(PIECES)
ROW = {"A": "the [MASK]", "B": "dog ##s", "is_random_next": True}
MASKED = ROW | {"masked_lm_positions": npy([2, 5]), "masked_lm_labels": "cat ##s"}


@pytest.fixture(autouse=True, scope="module")
def small_pools():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_POOL_ROWS", "_FEWEST_POOL_ROWS", "_FEWEST_POOL_STEPS"):
            patch.setattr(stream, name, 20 if name.endswith("ROWS") else 1)
        patch.setattr(reading, "_CHUNK_ROWS", 7)
        yield


def loader(folder, **options):
    return sl.ShardLoader(folder, **{"tokenizer": TOKENIZER, "batch_size": 6} | options)


def listed(batches):
    return [{name: each.tolist() for name, each in batch.items()} for batch in batches]


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(0, 9)
)
def test_every_row_once_from_any_shards_and_any_step(tmp_path_factory, bins, epoch):
    bins[0][0] += 1
    folder = write_numbered(tmp_path_factory.mktemp("shards"), *bins, row_group_size=11)
    steps = loader(folder, epoch=epoch)
    batches = listed(steps)
    assert sorted(number for batch in batches for number in numbers_in(batch)) == list(
        range(sum(map(sum, bins)))
    )
    assert all(np.all(batch["attention_mask"]) and len(batch["labels"]) <= 6 for batch in batches)  # one bin
    assert listed(steps[index] for index in reversed(range(len(steps)))) == batches[::-1]
    assert listed(loader(folder, epoch=epoch, start=len(steps) // 2)) == batches[len(steps) // 2 :]


def test_order_and_masks_depend_on_seed_and_epoch_alone(tmp_path):
    write_numbered(tmp_path, [30, 7, 23], [41])
    steps = loader(tmp_path)
    whole = listed(steps)
    assert listed(DataLoader(steps, batch_size=None, num_workers=2)) == whole
    assert listed(pickle.loads(pickle.dumps(steps))) == whole
    for rank in range(3):
        share = [{name: rows[rank::3] for name, rows in batch.items()} for batch in whole]
        assert listed(loader(tmp_path, rank=rank, ranks=3)) == share
    orders = [list(map(numbers_in, loader(tmp_path, **other))) for other in ({}, {"seed": 1}, {"epoch": 1})]
    assert orders[0] != orders[1] != orders[2] != orders[0]


def test_a_rank_without_a_row_repeats_one_and_says_so(tmp_path, capsys):
    write_numbered(tmp_path, [1])
    assert [numbers_in(loader(tmp_path, rank=rank, ranks=2)[0]) for rank in range(2)] == [[0], [0]]
    assert "no example of its own repeats another's" in capsys.readouterr().err


def test_the_task_trains_on_lddl_shards_and_resumes_at_a_step(tmp_path):
    folder = write_numbered(tmp_path, [30, 0, 23], [41])
    task = sl.MaskedLM(config_of("bert"), folder, tokenizer=TOKENIZER, valid=folder)
    plan = {"batch_tokens": 60, "seed": 1, "epoch": 2}
    batches = listed(task.batches(**plan))
    assert sorted(number for batch in batches for number in numbers_in(batch)) == list(range(94))
    assert len(batches) == task.count_updates(**plan) and task.report.kept == 94
    assert max(np.sum(batch["attention_mask"]) for batch in batches) <= 60
    assert listed(each.tensors() for each in task.updates(**plan, start=9)) == batches[9:]
    assert task.model(**next(task.batches())).seq_relationship_logits.shape[1] == 2
    small, large = (
        sorted(
            row
            for batch in task.validation_batches(batch_tokens=size)
            for row in batch.arrays["labels"].tolist()
        )
        for size in (30, 100)
    )
    assert small == large
    with pytest.raises(sl.InputError, match=r"examples of 15 tokens.*max_length=12"):
        sl.MaskedLM(config_of("bert"), folder, tokenizer=TOKENIZER, max_length=12)
    with pytest.raises(sl.InputError, match="stores no masks"):
        sl.MaskedLM(config_of("bert"), folder, tokenizer=TOKENIZER, static_masks=True)


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("the stored positions were unpickled",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masked_lm_positions": npy([Explosive()], object)}, "row 2 is not an .npy"),
        ({"masked_lm_positions": npy([2, 5])[:-1]}, "row 2 is not an .npy"),
        ({"masked_lm_positions": npy([2, 5]).replace(b"}", b"(")}, "row 2 is not an .npy"),
        ({"masked_lm_positions": b""}, "row 2 is not an .npy"),
        ({"masked_lm_positions": npy([2, 6])}, "row 2 do not fit"),
        ({"masked_lm_positions": npy([3, 5])}, "row 2 do not fit"),
        ({"masked_lm_labels": "cat"}, "row 2 do not fit"),
        ({"A": None}, "values are missing"),
        ({"B": "dog ##gy"}, "row 2, holds the token '##gy'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    write_rows(tmp_path / "shard-0.parquet", [MASKED, MASKED | change])
    with pytest.raises(sl.InputError, match=f"shard-0.parquet.*{message}"):
        list(loader(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "shard-0.parquet_1 is damaged"),
        (Path.unlink, "none of bin 1"),
        (lambda path: path.rename(path.with_suffix(".parquet")), "mixes binned"),
        (lambda path: pq.write_table(pa.table({"text": ["a"]}), path), "parquet_1 lacks the column 'A'"),
        (lambda path: write_rows(path, [MASKED]), "lacks the column 'masked_lm_positions'"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, spoil, message):
    spoil(write_numbered(tmp_path, [3], [3], [3]) / "shard-0.parquet_1")
    with pytest.raises(sl.InputError, match=message):
        sl.MaskedLM(config_of("bert"), tmp_path, tokenizer=TOKENIZER)


def test_two_gloo_processes_read_each_row_once_in_equal_steps(tmp_path):
    write_numbered(tmp_path / "shards", [10, 10, 10, 10], [9, 9])
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES))
    script, loopback = (
        Path(__file__).with_name("two_rank_loading.py"),
        "lo0" if sys.platform == "darwin" else "lo",
    )
    shared = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "MASTER_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, script, tmp_path, rank],
            env=shared | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for name in ("native", "compat"):
        steps = [mine + theirs for mine, theirs in zip(first[name], second[name], strict=True)]
        assert sorted(number for step in steps for number in step) == list(range(58))
        assert all(max(step) < 40 or min(step) >= 40 for step in steps)  # one bin on both ranks
    assert sum(first["train"] + second["train"]) == 58 and len(first["train"]) == len(second["train"])
    assert first["loss"] == second["loss"]
    assert (tmp_path / "node-0_local-1_worker-0.txt").exists()


def test_masks_are_new_each_epoch_and_the_same_in_a_spawned_worker(tmp_path):
    write_numbered(tmp_path, [60])  # rows of one length, so their order cannot move the masks
    first, second = (
        [(batch["labels"] != -100).tolist() for batch in loader(tmp_path, epoch=epoch)] for epoch in (0, 1)
    )
    assert first != second
    steps = loader(tmp_path)
    spawned = DataLoader(steps, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert listed(spawned) == listed(steps)
