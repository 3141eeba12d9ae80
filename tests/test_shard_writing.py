import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import LocalCluster
from tiny_encoders import config_of, documents, tokenizer_of, word_pieces

import seqlab as sl
from seqlab.cli.main import main
from seqlab.shards import writing

TEXTS, TOKENIZER = documents(120), tokenizer_of("bert")
OPTIONS = {"max_length": 32, "shards": 3, "bin_size": 8, "static_masks": True, "passes": 2}


def write(folder, texts=TEXTS, **options):
    return sl.write_shards(texts, folder, **{"tokenizer": TOKENIZER} | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("shard-*")}


def rows_in(folder):
    return [row for path in sorted(folder.glob("shard-*")) for row in pq.read_table(path).to_pylist()]


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_PART_CHARACTERS", 3000)
        yield


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shards"), **OPTIONS)


def test_the_layout_is_lddls(written):
    sizes = {path.name: pq.read_metadata(path).num_rows for path in written.glob("shard-*")}
    assert sizes.keys() == {f"shard-{index}.parquet_{bin_id}" for index in range(3) for bin_id in range(4)}
    assert json.loads((written / ".num_samples.json").read_text()) == sizes
    assert all(
        np.ptp([sizes[f"shard-{index}.parquet_{each}"] for index in range(3)]) <= 1 for each in range(4)
    )
    table = pq.read_table(written / "shard-0.parquet_2")
    assert [(field.name, field.type) for field in table.schema][:7] == [
        ("A", pa.string()),
        ("B", pa.string()),
        ("is_random_next", pa.bool_()),
        ("num_tokens", pa.uint16()),
        ("masked_lm_positions", pa.binary()),
        ("masked_lm_labels", pa.string()),
        ("bin_id", pa.int64()),
    ]
    assert set(table["bin_id"].to_pylist()) == {2}
    for row in rows_in(written):
        pieces = ["[CLS]", *row["A"].split(), "[SEP]", *row["B"].split(), "[SEP]"]
        assert len(pieces) == row["num_tokens"] <= 32 and row["bin_id"] == (len(pieces) - 1) // 8
        assert (
            TOKENIZER.convert_tokens_to_ids(f"{row['A']} {row['B']}".split()) == row["A_ids"] + row["B_ids"]
        )
        positions, again = np.load(BytesIO(row["masked_lm_positions"])), BytesIO()
        np.save(again, np.unique(positions).astype("uint16"))
        assert again.getvalue() == row["masked_lm_positions"]
        assert len(positions) == len(row["masked_lm_labels"].split()) == max(1, round(len(pieces) * 0.15))
        assert not {"[CLS]", "[SEP]"} & {pieces[position] for position in positions}


def test_every_token_of_every_document_is_stored_once_a_pass(written):
    stored = Counter()
    for batch in sl.ShardLoader(written, batch_size=64):
        ids = np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
        stored.update(ids[batch["token_type_ids"] * batch["next_sentence_label"][:, None] == 0].tolist())
    expected = Counter(
        each for ids in TOKENIZER(TEXTS * 2, add_special_tokens=False).input_ids for each in ids
    )
    assert {index: stored[index] for index in stored if index not in TOKENIZER.all_special_ids} == expected


def test_ids_and_text_columns_give_the_same_batches(written, tmp_path):
    for name, content in contents(written).items():
        (tmp_path / name).write_bytes(content)
    both = (sl.ShardLoader(folder, tokenizer=TOKENIZER, batch_size=64) for folder in (written, tmp_path))
    for by_ids, by_text in zip(*both, strict=True):
        np.testing.assert_equal(by_ids, by_text)


def test_the_seed_alone_sets_the_output(written, tmp_path):
    assert contents(write(tmp_path / "two", workers=2, **OPTIONS)) == contents(written)
    assert contents(write(tmp_path / "other", seed=1, **OPTIONS)) != contents(written)


def test_the_command_on_a_dask_cluster(written, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(f"id-{number} {text}" for number, text in enumerate(TEXTS)))
    flags = "--leading-id --max-length 32 --shards 3 --bin-size 8 --static-masks --passes 2"
    paths = [tmp_path / "text.txt", "--output-dir", tmp_path / "out", "--tokenizer", written / "tokenizer"]
    local = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=local
    ) as cluster:
        assert main(["shards", *map(str, paths), *flags.split(), "--dask", cluster.scheduler_address]) == 0
        assert cluster.scheduler.n_tasks > 12
    assert contents(tmp_path / "out") == contents(written) and (tmp_path / "text.txt").exists()


class Mortal(ThreadPoolExecutor):
    def __init__(self, life=None):
        super().__init__(1)
        self.life, self.jobs = life, 0

    def submit(self, *arguments):
        if self.jobs == self.life:
            self.shutdown()
            raise KeyboardInterrupt
        self.jobs += 1
        return super().submit(*arguments)


@pytest.mark.parametrize("life", [3, 14])
def test_a_stopped_job_continues(written, tmp_path, life):
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, executor=Mortal(life), **OPTIONS)
    with pytest.raises(sl.InputError, match="unfinished"):
        sl.MaskedLM(config_of("bert"), tmp_path)
    with Mortal() as rest, Mortal() as whole:
        assert contents(write(tmp_path, executor=rest, **OPTIONS)) == contents(written)
        assert not (tmp_path / ".unfinished").exists()
        write(tmp_path / "whole", executor=whole, **OPTIONS)
    assert rest.jobs == whole.jobs - life


def test_a_stopped_job_keeps_nothing_of_text_that_has_changed(written, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, [TEXTS[0][::-1], *TEXTS[1:]], executor=Mortal(14), **OPTIONS)
    assert contents(write(tmp_path, **OPTIONS)) == contents(written)


def test_nothing_is_overwritten(written, tmp_path, capsys):
    assert write(written, **OPTIONS) == written and "already holds" in capsys.readouterr().err
    with pytest.raises(sl.InputError, match="other text or options"):
        write(written, TEXTS[1:], **OPTIONS)
    (tmp_path / "text.txt").write_text("The cat.")
    with pytest.raises(sl.InputError, match="holds other files"):
        write(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("rows", "shards", "sizes"), [(14, 4, [3, 3, 4, 4]), (6, 2, [3, 3]), (3, 8, [0] * 5 + [1] * 3)]
)
def test_balancing_always_ends(tmp_path, rows, shards, sizes):
    write(tmp_path, [str(number) for number in range(rows)], next_sentence=False, shards=shards)
    assert sorted(pq.read_metadata(path).num_rows for path in tmp_path.glob("*.parquet")) == sizes
    assert sorted(row["line"] for row in rows_in(tmp_path)) == list(range(1, rows + 1))


def test_drops_are_counted_and_a_lone_document_is_labelled_truly(tmp_path, capsys):
    write(tmp_path, ["", "\n".join("abcdefghijklmnop"), "ɓ"], max_length=5, passes=20, shards=1)
    said = capsys.readouterr().err
    assert "empty (first at line 1)" in said and "only unknown tokens" in said and "only one document" in said
    assert all(
        row["is_random_next"] == (ord(row["B"][0]) != ord(row["A"][-1]) + 1) for row in rows_in(tmp_path)
    )


def test_a_damaged_or_mismatched_folder_is_named(tmp_path):
    write(tmp_path, shards=2)
    pieces = list(TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER))))
    assert len(sl.ShardLoader(tmp_path, tokenizer=word_pieces([*pieces, "ɓ"]), batch_size=10**6)) == 1
    with pytest.raises(sl.InputError, match="another vocabulary"):
        sl.MaskedLM(config_of("bert"), tmp_path, tokenizer=word_pieces([*pieces[:-2], *pieces[:-3:-1]]))
    shard, manifest = tmp_path / "shard-1.parquet", tmp_path / "manifest.json"
    stored, column = bytearray(shard.read_bytes()), pq.read_metadata(shard).row_group(0).column(4)
    stored[column.dictionary_page_offset + column.total_compressed_size - 20] ^= 1
    shard.write_bytes(stored)
    with pytest.raises(sl.InputError, match=r"shard-1.parquet is damaged.*checksum"):
        list(sl.ShardLoader(tmp_path, batch_size=8))
    shard.unlink()
    for text, message in [
        (manifest.read_text(), r"shard-1.parquet: the manifest lists \d+ rows"),
        (manifest.read_text().replace('"format": 1', '"format": 2'), "newer seqlab"),
        (manifest.read_text()[:50], "manifest.json is damaged"),
    ]:
        manifest.write_text(text)
        with pytest.raises(sl.InputError, match=message):
            sl.ShardLoader(tmp_path, batch_size=8)


def test_roberta_trains_on_its_shards_from_the_command_line(tmp_path):
    write(tmp_path / "shards", tokenizer=tokenizer_of("roberta"), max_length=32)
    config_of("roberta").save_pretrained(tmp_path / "config")
    (tmp_path / "valid.txt").write_text("\n".join(TEXTS[:5]))
    paths = {"model": "config", "train": "shards", "valid": "valid.txt", "output-dir": "run"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in paths.items()]
    assert main(["train", "masked-lm", *flags, "--from-config", "--whole-words", "--steps=8"]) == 0
    assert sl.load_run(tmp_path / "run").metrics["loss"] < np.log(len(tokenizer_of("roberta")))
    assert {row["B"] for row in rows_in(tmp_path / "shards")} == {""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin_size": 50}, "must divide"),
        ({"shards": 0}, "shards must be"),
        ({"max_length": 70_000}, "16 bits"),
        ({"mask_rate": 0.4}, "static_masks=True"),
        ({"passes": 2, "next_sentence": False}, "same examples"),
        ({"texts": ["", " "]}, "nothing to write"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(sl.InputError, match=message):
        write(tmp_path, **options)


def test_shards_of_an_extended_tokenizer_continue_the_stock_model(tmp_path):
    stock = sl.MaskedLM(config_of("bert"), TEXTS, tokenizer=TOKENIZER, extend=False)
    for part in (stock.model, stock.tokenizer):
        part.save_pretrained(tmp_path / "model")
    texts = ["ɓa aɓa. the ŋ dog."] * 9
    extended = sl.extend_tokenizer(tmp_path / "model", texts)
    task = sl.MaskedLM(tmp_path / "model", write(tmp_path / "shards", texts, tokenizer=extended))
    assert len(task.tokenizer) == task.model.config.vocab_size == len(extended) > len(TOKENIZER)
    assert task.model(**next(task.batches())).loss.isfinite()


def test_subfolders_are_checked_and_single_passages_are_not_taken_for_pairs(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / name, max_length=32, next_sentence=False, shards=2)
    assert not next(iter(sl.ShardLoader(tmp_path, tokenizer=TOKENIZER, batch_size=8))).keys() & {
        "next_sentence_label"
    }
    (tmp_path / "b/shard-1.parquet").unlink()
    with pytest.raises(sl.InputError, match=r"b.shard-1\.parquet: the manifest lists"):
        sl.ShardLoader(tmp_path, tokenizer=TOKENIZER, batch_size=8)
    (tmp_path / "c/.unfinished").mkdir(parents=True)
    with pytest.raises(sl.InputError, match="unfinished"):
        sl.ShardLoader(tmp_path, tokenizer=TOKENIZER, batch_size=8)


def test_one_sentence_a_line_is_pointed_out(tmp_path, capsys):
    lines = ["the dog."] * 50
    write(tmp_path, lines)
    assert "100% of the pairs are random" in capsys.readouterr().err
    task = sl.MaskedLM(config_of("bert"), lines, tokenizer=TOKENIZER, next_sentence=True)
    assert "100% of the pairs are random" in repr(task.report)


def test_numpy_numbers_are_stored_as_they_are(tmp_path):
    write(tmp_path, max_length=np.int64(32), short_rate=np.float32(0.5), seed=np.int64(3))
    assert json.loads((tmp_path / "manifest.json").read_text())["options"]["short_rate"] == 0.5
    assert sl.MaskedLM(config_of("bert"), tmp_path, seed=np.int64(1)).report.read > 100


def test_shards_may_lie_beside_their_text(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    for _ in range(2):
        write(tmp_path / "shards", tmp_path)
    assert "already holds" in capsys.readouterr().err
    assert len(sl.read_documents(tmp_path)) == len(TEXTS)
