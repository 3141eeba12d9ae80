import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import seqlab as sl
from seqlab.corpora import documents as module

TEXT = "\ufeffOne.\r\nTwo.\r\n  \r\n\r\nThree.\r\n"


def rows(dataset):
    return [(row["line"], row["text"]) for row in dataset]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("line", [(1, "One."), (2, "Two."), (3, ""), (4, ""), (5, "Three.")]),
        ("paragraph", [(1, "One.\nTwo."), (5, "Three.")]),
        ("file", [(1, "One.\nTwo.\n\n\nThree.")]),
    ],
)
def test_text_files(tmp_path, by, expected):
    (tmp_path / "a.txt").write_bytes(TEXT.encode())
    assert rows(sl.read_documents(tmp_path / "a.txt", by=by)) == expected


def test_records_of_every_kind_agree(tmp_path):
    records = [{"id": 1, "body": "One."}, {"id": 2, "body": None}, {"id": 3, "body": "Three."}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "a.json").write_text(json.dumps(records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in [*tmp_path.iterdir(), records, pd.DataFrame(records), Dataset.from_list(records)]:
        assert rows(sl.read_documents(source, column="body")) == [(1, "One."), (2, ""), (3, "Three.")]
        with pytest.raises(sl.InputError, match=r"no column 'text'.*'body'.*column="):
            sl.read_documents(source)


def test_strings_and_lists_of_sentences():
    assert rows(sl.read_documents(iter(["a", None, ["b.", "c."]]))) == [(1, "a"), (2, ""), (3, "b.\nc.")]


def test_a_folder_is_read_in_order_and_names_what_it_passes_over(tmp_path, capsys):
    for name in ["b.txt", "AA/wiki_00", ".cache/c.txt", "README.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"from {name}")
    read = sl.read_documents(tmp_path)
    assert list(read["file"]) == ["AA/wiki_00", "b.txt"]
    assert "README.md" in capsys.readouterr().err
    assert sl.read_documents(read.select([1])).to_list() == [
        {"text": "from b.txt", "line": 1, "file": "b.txt"}
    ]
    assert list(sl.read_documents([tmp_path / "b.txt", tmp_path / "AA"])["text"]) == list(read["text"])[::-1]


def test_a_first_word_is_an_id_only_when_asked():
    assert list(sl.read_documents(["wiki-7\tSome text"])["text"]) == ["wiki-7\tSome text"]
    assert list(sl.read_documents(["wiki-7\tSome text", "wiki-8"], leading_id=True)["text"]) == [
        "Some text",
        "",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no rows"),
        ("a.txt", b"fine\ncaf\xe9", "line 2, is not utf-8"),
        ("a.csv", b"body\nOne", "column="),
        ("a.txt.gz", b"\x1f\x8b", "damaged or incomplete gzip"),
        ("a.parquet", b"text\0", "as Parquet"),
        ("a.jsonl", b'{"text": {"a": 1}}', "where text was expected"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sl.InputError, match=f"{name}.*{message}"):
        sl.read_documents(tmp_path / name)


def test_mistaken_arguments(tmp_path, monkeypatch):
    Path(file := str(tmp_path / "a.txt")).write_text("short\n" * 10)
    with pytest.raises(sl.InputError, match="Did you mean 'paragraph'"):
        sl.read_documents(file, by="paragraphs")
    with pytest.raises(sl.InputError, match="is a path"):
        sl.read_documents([file])
    with pytest.raises(sl.InputError, match="put it in a list"):
        sl.read_documents("One.\nTwo.")
    monkeypatch.setattr(module, "MAX_CHARACTERS", 30)
    with pytest.raises(sl.InputError, match="line 1, starts a document longer"):
        sl.read_documents(file, by="file")


def test_real_corpora(data):
    assert len(sl.read_documents(data / "text/wikipedia")) == 30
    assert len(sl.read_documents(data / "text/wikitext-2/valid.txt")) == 3760
