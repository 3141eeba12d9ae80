"""A disk that refuses is named, temporary files are freed, and a user's files are never lost."""

import errno
import gc
import io
import os
import pickle
import resource
import signal
import tempfile
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from forked import Process
from tiny_chat import counting, tiny_chat_task
from tiny_encoders import documents, tokenizer_of
from tiny_jobs import build
from tiny_models import PAIRS

import seqlab as sl
from seqlab.batching.rows import RowWriter
from seqlab.corpora import storage
from seqlab.disk.errors import DiskError, writing
from seqlab.disk.scratch import ScratchFolder, temporary_folder
from seqlab.shards import publishing
from seqlab.shards.token_writing import write_token_file

LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """A temporary folder of this test's own, in which even a small corpus is stored."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(storage, "_IN_MEMORY_BYTES", 0)
    return folder


@contextmanager
def files_of_at_most(size):
    """The system itself refuses longer files, so each library fails in its own way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit would also cut short the bytecode of a module that is first imported now, and pytest's output.
    with mock.patch("sys.dont_write_bytecode", True), redirect_stderr(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def corpus_files():
    gc.collect()
    return list(temporary_folder().iterdir())


def test_a_full_disk_is_described_whoever_reports_it(tmp_path):
    message = f"no room for the table: it needs 5.00MB, and the disk of {tmp_path} has .*B free. Make room"
    with pytest.raises(DiskError, match=message), writing("the table", tmp_path, size=5_000_000):
        Path("/dev/full").write_bytes(b"full")
    with pytest.raises(DiskError, match="reached its quota"), writing("the table", tmp_path / "not yet"):
        raise Exception(f"{os.strerror(errno.EDQUOT)} (os error {errno.EDQUOT})")  # as Rust's libraries do
    with pytest.raises(FileNotFoundError), writing("the table", tmp_path):
        (tmp_path / "an input").read_text()


@pytest.mark.parametrize(
    "job", ["reading", "extending", "translation", "masked_lm", "denoising", "chat", "find_lr"]
)
def test_a_temporary_disk_that_refuses_is_named(job, folders, temporary, monkeypatch):
    texts, pairs, task = documents(300), PAIRS * 200, build("chat", folders)
    options = {"extend": False, "max_length": 32}
    work = {
        "reading": lambda: sl.read_parallel(pairs, **LANGUAGES),
        "extending": lambda: sl.extend_tokenizer(folders["t5"], "ɓ"),
        "translation": lambda: sl.Translation(folders["t5"], pairs, **LANGUAGES, **options),
        "masked_lm": lambda: build("masked_lm", folders),
        "denoising": lambda: sl.Denoising(folders["t5"], texts, **options),
        "chat": lambda: tiny_chat_task(counting(300)),
        "find_lr": lambda: sl.find_lr(task),
    }[job]
    if job != "reading":
        monkeypatch.setattr(storage, "_IN_MEMORY_BYTES", 2**26)
    with (
        pytest.raises(DiskError, match=f"temporary copy of .* in {temporary}.*TMPDIR"),
        files_of_at_most(900),
    ):
        work()


@pytest.mark.parametrize("job", ["shards", "tokens", "sample", "findings"])
def test_an_output_folder_that_refuses_is_named_and_the_call_works_later(job, tmp_path):
    texts, tokenizer, folder = documents(300), tokenizer_of("bert"), tmp_path / "out"
    report = sl.audit(PAIRS * 20, **LANGUAGES)
    folder.mkdir()
    work = {
        "shards": lambda: sl.write_shards(texts, folder, tokenizer=tokenizer, workers=1),
        "tokens": lambda: write_token_file([[range(900)]], folder / "tokens", vocabulary=900),
        "sample": lambda: sl.write_sample(folder),
        "findings": lambda: report.save(folder / "findings.csv"),
    }[job]
    with pytest.raises(DiskError, match=f"{folder}.*another folder"), files_of_at_most(900):
        work()
    work()
    assert list(folder.glob("[!.]*")) and not list(folder.glob(".seqlab-partial*"))


def test_writing_shards_names_a_full_temporary_disk_and_not_its_own_folder(tmp_path, temporary, monkeypatch):
    monkeypatch.setattr("seqlab.shards.tokenizing.TemporaryFile", partial(Path("/dev/full").open, "wb"))
    with pytest.raises(DiskError, match=f"no room for a temporary copy .* disk of {temporary} has .*TMPDIR"):
        sl.write_shards(documents(9), tmp_path / "out", tokenizer=tokenizer_of("bert"), workers=1)


def test_a_corpus_file_lasts_as_long_as_any_dataset_that_uses_it(temporary):
    for _ in range(3):
        pairs = sl.read_parallel(PAIRS, **LANGUAGES)
    assert len(corpus_files()) == 1
    part = pairs.select([3, 1]).rename_column("line", "number")
    del pairs
    assert len(corpus_files()) == 1
    assert pickle.loads(pickle.dumps(part))["number"] == [4, 2]
    mapped = part.map(lambda row: {"number": -row["number"]})
    del part
    assert [str(path) for path in corpus_files()] == [file["filename"] for file in mapped.cache_files]
    assert pickle.loads(pickle.dumps(mapped)).map(lambda row: row)["number"] == [-4, -2]


@pytest.mark.parametrize("job", ["denoising", "chat"])
def test_token_files_go_with_the_last_copy_of_their_task(job, folders, temporary):
    task = build(job, folders)
    twin = pickle.loads(pickle.dumps(task))
    del task
    assert corpus_files() and next(pickle.loads(pickle.dumps(twin)).batches())
    del twin
    assert corpus_files() == []


def test_what_a_killed_process_left_is_freed_and_nothing_else(tmp_path, temporary, monkeypatch):
    cache = tmp_path / "cache"

    def killed_while_preparing():
        tempfile.tempdir, storage._IN_MEMORY_BYTES = str(temporary), 0
        RowWriter.extend = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tiny_chat_task(cache=True)

    assert Process(killed_while_preparing, {"SEQLAB_CACHE": str(cache)}).outcome() == -signal.SIGKILL
    left = [*cache.glob(".partial-*"), *temporary.glob("seqlab-*")]
    assert len(left) == 2 and list(left[1].rglob("*.arrow"))
    mine = [cache / ".partial-mine", temporary / "seqlab-notes"]
    older = cache / ".partial-of_first"  # as the first release left it
    for folder in (*mine, older):
        folder.mkdir()
        (folder / "ids").write_text("text")
    os.utime(older / "ids", (0, 0))
    monkeypatch.setenv("SEQLAB_CACHE", str(cache))
    with ScratchFolder(cache, ".partial-") as live:
        tiny_chat_task(cache=True)
        assert live.exists()
    assert not any(folder.exists() for folder in (*left, older))
    assert all((folder / "ids").exists() for folder in mine)


def test_an_edited_table_of_findings_is_kept(tmp_path, said):
    report, path = sl.audit(PAIRS * 2, **LANGUAGES), tmp_path / "findings.csv"
    report.save(path)
    report.save(path)
    written = path.read_bytes()
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(written + b"my note")
    report.save(path)
    assert (path.read_bytes(), (tmp_path / "findings.earlier.csv").read_bytes()) == (
        written,
        written + b"my note",
    )
    assert "renamed to findings.earlier.csv" in said()


def test_a_file_that_appears_while_tokens_are_written_is_kept(tmp_path):
    def texts():
        yield "The dog sleeps."
        (tmp_path / "tokens.bin").write_text("mine")

    sl.write_tokens(texts(), tmp_path / "tokens", tokenizer=tokenizer_of("bert"))
    assert (tmp_path / "tokens.earlier.bin").read_text() == "mine"
    assert len(sl.read_tokens(tmp_path / "tokens")) == 1


@pytest.mark.parametrize("name", ["shard-7.parquet", "tokenizer/tokenizer.json", ".num_samples.json"])
def test_a_resumed_shard_job_replaces_only_its_own_files(name, tmp_path, monkeypatch):
    def write(shards):
        sl.write_shards(documents(20), tmp_path, tokenizer=tokenizer_of("bert"), shards=shards, workers=1)

    def stop_before_the_manifest(path, record, write_json=publishing._write_json):
        if path.name == publishing.MANIFEST:
            raise KeyboardInterrupt
        write_json(path, record)

    (tmp_path / publishing.UNFINISHED).mkdir()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(sl.InputError, match=f"{name} is in the way"):
        write(3)
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(publishing, "_write_json", stop_before_the_manifest)
        write(3)
    write(2)
    assert sorted(path.name for path in tmp_path.glob("shard-*")) == ["shard-0.parquet", "shard-1.parquet"]
