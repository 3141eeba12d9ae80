import inspect
import json
import logging
import pickle
import random
from itertools import chain

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lddl_shards import PIECES, npy, numbers_in, write_numbered, write_rows
from torch.utils.data import DataLoader

from seqlab.compat import BertPretrainBinned, BertPretrainDataset, get_bert_pretrain_data_loader
from seqlab.compat.lddl.rows import Partition, shuffled
from seqlab.shards.layout import ShardFile

ROW = {"A": "the [MASK]", "B": "dog ##s", "is_random_next": True}
MASKED = ROW | {"masked_lm_positions": npy([2, 5]), "masked_lm_labels": "cat ##s"}


@pytest.fixture
def load(tmp_path):
    def load(batch_size=4, pieces=PIECES, torch_options=(), **options):
        (tmp_path / "vocab.txt").write_text("\n".join(pieces))
        options.setdefault("data_loader_kwargs", {"batch_size": batch_size, **dict(torch_options)})
        return get_bert_pretrain_data_loader(tmp_path, vocab_file=str(tmp_path / "vocab.txt"), **options)

    return load


def order(loader):
    return list(chain.from_iterable(map(numbers_in, loader)))


def test_positional_order():
    assert " ".join(inspect.signature(get_bert_pretrain_data_loader).parameters) == (
        "path local_rank shuffle_buffer_size shuffle_buffer_warmup_factor tokenizer_class vocab_file "
        "tokenizer_kwargs data_loader_class data_loader_kwargs mlm_probability base_seed log_dir log_level "
        "return_raw_samples start_epoch sequence_length_alignment ignore_index"
    )


def test_the_worked_batch(tmp_path, load):
    write_rows(tmp_path / "shard-0.parquet", [MASKED])
    [batch] = load(pieces=PIECES[:10], mlm_probability=1)
    assert {name: each.tolist() for name, each in batch.items()} == {
        "input_ids": [[2, 5, 4, 3, 8, 9, 3, 0]],
        "token_type_ids": [[0, 0, 0, 0, 1, 1, 1, 0]],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 1, 0]],
        "labels": [[-1, -1, 6, -1, -1, 9, -1, -1]],
        "next_sentence_labels": [1],
    }
    assert {each.dtype for each in batch.values()} == {torch.int64}
    [exact] = load(sequence_length_alignment=7, ignore_index=-100)
    assert exact["labels"].tolist() == [[-100, -100, 6, -100, -100, 9, -100]]
    [raw] = load(return_raw_samples=True)
    assert [list(column) for column in raw] == [[value] for value in MASKED.values()]


def test_the_worked_order(tmp_path, load):
    write_numbered(tmp_path, [3, 3, 3, 4])
    assert order(load()) == [5, 3, 1, 10, 0, 2, 11, 12, 7, 6, 9, 4]
    partition = Partition([ShardFile(number, 3, frozenset()) for number in range(4)], ranks=1, workers=1)
    assert [[file.path for file in partition.share(12345 + epoch, 0, 0)[0]] for epoch in (0, 1)] == [
        [3, 2, 0, 1],
        [3, 2, 1, 0],
    ]


def test_the_worked_lengths_and_the_logs(tmp_path, load):
    write_numbered(tmp_path, [3, 3, 3, 4])
    loader = load(torch_options={"num_workers": 2}, log_dir=tmp_path / "logs")
    assert (len(loader.dataset), len(loader)) == (12, 4)
    assert [len(batch["labels"]) for batch in loader] == [4, 4, 2, 2]
    assert order(loader) == order(load(torch_options={"num_workers": 2}, start_epoch=1))
    logs = {path.name: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert logs.keys() == {
        f"node-0{end}.txt" for end in ("", "_local-0", "_local-0_worker-0", "_local-0_worker-1")
    }
    assert "drops 1 of 13 samples" in logs["node-0.txt"]
    list(load(log_dir=tmp_path / "quiet", log_level=logging.ERROR))
    assert not list((tmp_path / "quiet").iterdir())


@given(st.integers(1, 90), st.integers(1, 30), st.integers(1, 4), st.integers(1, 25), st.integers(0, 5))
def test_the_buffer_is_the_one_that_moves_rows_singly(rows, size, factor, chunk, surplus):
    chance, buffer, expected, quota = random.Random(7), [], [], max(0, rows - surplus)
    for row in range(rows):
        if len(buffer) < min(size, (len(expected) + 1) * factor):
            buffer.append(row)
        else:
            slot = chance.randrange(len(buffer))
            expected.append(buffer[slot])
            buffer[slot] = row
    chance.shuffle(buffer)
    tables = (pa.table({"row": range(start, min(rows, start + chunk))}) for start in range(0, rows, chunk))
    mixed = shuffled(tables, quota=quota, size=size, warmup_factor=factor, rng=random.Random(7))
    assert [row for table in mixed for row in table[0].to_pylist()] == (expected + buffer)[:quota]


def test_dynamic_masks(tmp_path, load):
    write_rows(tmp_path / "shard-0.parquet", [ROW | {"A": " ".join(["cat"] * 96)}] * 5000)
    batches = list(load(batch_size=700, mlm_probability=0.3))
    ids, labels = (torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "labels"))
    chosen = labels != -1
    assert len(ids) == 5000 and not chosen[:, [0, 97, 100, 103]].any()
    assert chosen.sum() / 5000 / 98 == pytest.approx(0.3, abs=0.003)
    assert (ids[chosen] == 4).float().mean() == pytest.approx(0.8, abs=0.005)
    assert (ids == labels).sum() / chosen.sum() == pytest.approx(0.1, abs=0.005)


def test_bins_are_never_mixed_and_all_are_used_up(tmp_path, load):
    write_numbered(tmp_path, [9, 9], [0, 0], [5, 5])
    loader = load(torch_options={"collate_fn": numbers_in})
    batches = list(loader)
    assert len(batches) == len(loader) == 8 and sorted(chain(*batches)) == list(range(28))
    assert all(max(batch) < 18 or min(batch) >= 18 for batch in batches)
    assert list(loader) == list(load(torch_options={"collate_fn": numbers_in}, start_epoch=1)) != batches
    for path in tmp_path.glob("*_0"):
        path.unlink()
    with pytest.raises(ValueError, match="none of bin 0"):
        load()


def test_the_callers_class_is_used(tmp_path, load):
    class Own(DataLoader):
        pass

    write_numbered(tmp_path, [5])
    loader = load(data_loader_class=Own)
    assert isinstance(loader, Own) and loader.batch_size == 4 and len(order(loader)) == 5


def test_the_loader_pickles_and_runs_with_a_spawned_worker(tmp_path, load):
    write_numbered(tmp_path, [5, 5])
    loader = load(torch_options={"num_workers": 1, "multiprocessing_context": "spawn"})
    plain = pickle.loads(pickle.dumps(load()))
    assert [order(loader), order(loader)] == [order(plain), order(plain)]


@pytest.mark.parametrize("sizes", [[4, 4], [1, 9, 0, 2], [12]])
def test_fault_equal_or_uneven_shards_are_refused(tmp_path, load, sizes):
    write_numbered(tmp_path, sizes)
    assert sorted(order(load(torch_options={"num_workers": 2}))) == list(range(sum(sizes)))


def test_fault_no_workers_fails(tmp_path, load):
    write_numbered(tmp_path, [2, 2])
    assert sorted(order(load(data_loader_kwargs=None))) == [0, 1, 2, 3]


@pytest.mark.parametrize("bins", [[[7, 7]], [[7, 7], [1, 1], [5, 5]]])
def test_fault_length_ignores_drop_last_and_raw_bins_fail(tmp_path, load, bins, capsys):
    write_numbered(tmp_path, *bins)
    loader = load(torch_options={"drop_last": True}, return_raw_samples=True)
    assert (
        [len(first) for first, _, _ in loader]
        == [4] * len(loader)
        == [4] * sum(sum(each) // 4 for each in bins)
    )
    assert f"drops {2 * len(bins)} of" in capsys.readouterr().err


def test_fault_masks_ignore_the_seed(tmp_path, load):
    write_rows(tmp_path / "shard-0.parquet", [ROW] * 40)
    first, same, other = (next(iter(load(40, base_seed=seed)))["labels"] for seed in (1, 1, 2))
    assert first.equal(same) and not first.equal(other)


def test_fault_padding_and_special_tokens_are_fixed(tmp_path, load):
    write_rows(tmp_path / "shard-0.parquet", [{"A": "a", "B": "b", "is_random_next": False}])
    names = {f"{kind}_token": f"<{kind}>" for kind in ("unk", "mask", "sep", "cls", "pad")}
    [batch] = load(pieces=["a", "b", *names.values()], tokenizer_kwargs=names, mlm_probability=0)
    assert batch["input_ids"].tolist() == [[5, 0, 4, 1, 4, 6, 6, 6]]


def test_fault_the_callers_options_are_changed(tmp_path, load):
    write_numbered(tmp_path, [4])
    options = {"batch_size": 2}
    assert order(load(data_loader_kwargs=options)) == order(load(data_loader_kwargs=options))
    assert options == {"batch_size": 2}


def test_fault_stale_counts_and_kept_inputs_are_trusted(tmp_path, load, capsys):
    write_numbered(tmp_path, [3, 3])
    (tmp_path / ".num_samples.json").write_text(json.dumps({"shard-0.parquet": 1, "shard-1.parquet": 1}))
    (tmp_path / "part.0.parquet").write_bytes((tmp_path / "shard-0.parquet").read_bytes())
    assert sorted(order(load())) == list(range(6))
    assert "part.*" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"mlm_probability": 1.5},
        {"shuffle_buffer_size": 0},
        {"batch_size": None},
        {"torch_options": {"drop_last": True}},
    ],
)
def test_bad_options(tmp_path, load, options):
    write_numbered(tmp_path, [3])
    with pytest.raises(ValueError, match=next(iter(options.get("torch_options", options)))):
        load(**options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_scripts_own_loaders_give_the_same_order(tmp_path, load, workers):
    write_numbered(tmp_path, [5, 5], [3, 4])
    options = {"batch_size": 2, "num_workers": workers}
    ours = load(return_raw_samples=True, data_loader_kwargs=options, start_epoch=1)
    datasets = [BertPretrainDataset(sorted(tmp_path.glob(f"*_{bin_id}")), start_epoch=1) for bin_id in (0, 1)]
    theirs = BertPretrainBinned([DataLoader(each, **options) for each in datasets], start_epoch=1)
    assert isinstance(ours, BertPretrainBinned) and list(map(len, datasets)) == [10, 6]
    epochs = [[[batch[0] for batch in loader] for _ in range(2)] for loader in (ours, theirs)]
    assert epochs[0] == epochs[1] and epochs[1][0] != epochs[1][1] and len(epochs[1][0]) == len(theirs)


def test_a_dataset_transforms_the_worked_order(tmp_path):
    files = sorted(write_numbered(tmp_path, [3, 3, 3, 4]).iterdir())
    numbers = BertPretrainDataset(files, transform=lambda sample: int(sample[0]))
    assert list(numbers) == [5, 3, 1, 10, 0, 2, 11, 12, 7, 6, 9, 4]
    with pytest.raises(ValueError, match="list of Parquet files"):
        BertPretrainDataset(tmp_path)
