import pickle
import struct
import tracemalloc
from itertools import accumulate

import numpy as np
import pytest
from denoising_rows import TEXTS
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import seqlab as sl
from seqlab.shards.blends import split_edges, weighted_sources
from seqlab.shards.token_writing import temporary_token_file, write_token_file

DOCUMENTS = [[[1, 2, 3], [4, 5]], [[6]]]
IDS, MAGIC = struct.pack("<6H", 1, 2, 3, 4, 5, 6), b"MMIDIDX\0\0"
LEGACY = struct.pack("<4q4q3q", 0, 1, 2, 3, 0, 3, 5, 6, 3, 2, 1)
INDEXES = {
    "megatron": MAGIC + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 3, 2, 1, 0, 6, 10, 0, 2, 3),
    "multimodal": MAGIC + struct.pack("<QBQQ3i3q3q3b", 1, 8, 3, 3, 3, 2, 1, 0, 6, 10, 0, 2, 3, 0, 0, 0),
    "fairseq": MAGIC + struct.pack("<QBQ3i3q", 1, 8, 3, 3, 2, 1, 0, 6, 10),
    "legacy": b"TNTIDX\0\0" + struct.pack("<6Q", 1, 8, 2, 3, 3, 3) + LEGACY + struct.pack("<3q", 0, 2, 3),
    "fairseq legacy": b"TNTIDX\0\0" + struct.pack("<5Q", 1, 8, 2, 3, 3) + LEGACY,
}


def stored(folder, index=INDEXES["megatron"], ids=IDS):
    (folder / "pair.idx").write_bytes(index)
    (folder / "pair.bin").write_bytes(ids)
    return folder / "pair"


def read(prefix):
    return [document.tolist() for document in sl.read_tokens(prefix)]


def test_the_writer_gives_megatrons_bytes(tmp_path):
    write_token_file(DOCUMENTS, tmp_path / "pair", vocabulary=65_499)
    assert (tmp_path / "pair.idx").read_bytes() == INDEXES["megatron"] and len(INDEXES["megatron"]) == 94
    assert (tmp_path / "pair.bin").read_bytes() == IDS
    assert write_token_file(DOCUMENTS, tmp_path / "wide", vocabulary=65_500).ids.dtype == np.int32


@pytest.mark.parametrize("form", INDEXES)
def test_every_form_is_read(tmp_path, form):
    expected = [[1, 2, 3], [4, 5], [6]] if "fairseq" in form else [[1, 2, 3, 4, 5], [6]]
    ids = struct.pack("<6H", *range(2, 8)) if form == "fairseq legacy" else IDS  # that form adds 1
    prefix = stored(tmp_path, INDEXES[form], ids)
    assert read(prefix) == read(f"{prefix}.bin") == read(f"{prefix}.idx") == expected
    assert pickle.loads(pickle.dumps(sl.read_tokens(prefix)))[-1].tolist() == [6]


@pytest.mark.parametrize(("code", "letter"), [*enumerate("BbhiqdfH", 1), (7, "d")])
def test_every_type_is_read(tmp_path, code, letter):
    index = MAGIC + struct.pack("<QBQQ2i2q3q", 1, code, 2, 3, 2, 1, 0, 2 * struct.calcsize(letter), 0, 1, 2)
    assert read(stored(tmp_path, index, struct.pack(f"<3{letter}", 7, 8, 9))) == [[7, 8], [9]]


@pytest.mark.parametrize(("code", "letter"), [(9, "I"), (10, "Q")])
def test_fairseqs_own_types_are_read(tmp_path, code, letter):
    index = MAGIC + struct.pack("<QBQiq", 1, code, 1, 2, 0)
    assert read(stored(tmp_path, index, struct.pack(f"<2{letter}", 70_000, 8))) == [[70_000, 8]]


@given(st.lists(st.lists(st.lists(st.integers(0, 99_999), max_size=4), max_size=3), max_size=5))
def test_any_documents_come_back_empty_ones_too(documents):
    file = temporary_token_file(documents, vocabulary=100_000)
    assert read(file.path) == [[index for ids in sequences for index in ids] for sequences in documents]


@pytest.mark.parametrize("form", ["megatron", "fairseq", "legacy", "fairseq legacy"])
def test_an_index_cut_anywhere_is_named(tmp_path, form):
    for size in range(len(INDEXES[form])):
        with pytest.raises(sl.InputError, match=r"pair\.idx"):
            sl.read_tokens(stored(tmp_path, INDEXES[form][:size]))


def with_bytes(at, new):
    return INDEXES["megatron"][:at] + new + INDEXES["megatron"][at + len(new) :]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ids": IDS[:-1]}, r"pair\.bin is truncated.* 11 bytes, but pair\.idx .* should have 12"),
        ({"ids": b""}, r"pair\.bin is truncated"),
        ({"ids": IDS * 2}, r"pair\.bin belongs to another index"),
        ({"index": b"some text, and no index"}, "is not a Megatron or fairseq index"),
        ({"index": with_bytes(9, b"\2")}, "has version 2"),
        ({"index": with_bytes(17, b"\x09")}, "9 is not the code of a type"),
        ({"index": with_bytes(18, b"\xff" * 8)}, "is truncated"),
        ({"index": with_bytes(54, b"\4")}, "sequence 1 does not follow"),
        ({"index": with_bytes(78, b"\7")}, "documents do not run in order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_pair_is_named(tmp_path, files, message):
    with pytest.raises(sl.InputError, match=message):
        sl.read_tokens(stored(tmp_path, **files))


def test_a_missing_file_is_named(tmp_path):
    prefix = stored(tmp_path)
    with pytest.raises(sl.InputError, match=r"Did you mean 'pair\.idx'"):
        sl.read_tokens(tmp_path / "pairs")
    (tmp_path / "pair.bin").unlink()
    with pytest.raises(sl.InputError, match=r"no file .*pair\.bin"):
        sl.read_tokens(prefix)


def test_a_gigabyte_is_opened_without_reading_it(tmp_path):
    lengths = [500_000] * 1000
    starts = [0, *accumulate(2 * length for length in lengths)][:-1]
    prefix = stored(tmp_path, MAGIC + struct.pack("<QBQ1000i1000q", 1, 8, 1000, *lengths, *starts))
    with (tmp_path / "pair.bin").open("r+b") as file:
        file.truncate(10**9)  # a hole, which takes no disk
    tracemalloc.start()
    file = sl.read_tokens(prefix)
    file.check_ids(7), file.digest()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert file[0][:7].tolist() == [1, 2, 3, 4, 5, 6, 0] and len(file.ids) == 5 * 10**8 and peak < 5 * 10**6


def test_a_failed_write_leaves_nothing(tmp_path):
    def documents():
        yield [[1, 2]]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_token_file(documents(), tmp_path / "pair", vocabulary=9)
    assert list(tmp_path.iterdir()) == []


def test_text_is_written_with_its_sentences_and_ends(tiny_folder, tmp_path, capsys):
    tokenizer, texts = AutoTokenizer.from_pretrained(tiny_folder("t5")), [TEXTS[0], "", "Thank you ɓ."]
    sl.write_tokens(texts, tmp_path / "a", tokenizer=tokenizer, split_sentences=True, append_eod=True)
    assert read(tmp_path / "a") == tokenizer([texts[0], texts[2]]).input_ids
    assert struct.unpack_from("<QQ", (tmp_path / "a.idx").read_bytes(), 18) == (17, 3)
    assert "Dropped 1 document: empty. Unknown tokens: 1." in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_core_writes_the_same_bytes_and_reads_ours(tmp_path, dtype):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    random = np.random.default_rng(0)
    documents = [
        [random.integers(60_000, size=size) for size in random.integers(1, 40, 5)] for _ in range(50)
    ]
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype=dtype)
    for sequences in documents:
        builder.add_document(np.concatenate(sequences), [len(ids) for ids in sequences])
    builder.finalize(str(tmp_path / "theirs.idx"))
    write_token_file(documents, tmp_path / "ours", vocabulary=60_000 if dtype == np.uint16 else 250_000)
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()
    assert read(tmp_path / "theirs") == [np.concatenate(sequences).tolist() for sequences in documents]
    ours = megatron.IndexedDataset(str(tmp_path / "ours"))
    assert [ours[each].tolist() for each in range(len(ours))] == [
        ids.tolist() for each in documents for ids in each
    ]


@pytest.mark.parametrize(
    ("split", "documents", "edges"),
    [
        ("949,45,5", 1000, [0, 950, 995, 1000]),
        ("1,1,1", 10, [0, 4, 7, 10]),
        ("90/5/5", 10, [0, 10, 10, 10]),
        ("0,1,1", 3, [0, 0, 1, 3]),
    ],
)
def test_a_split_string_gives_megatrons_boundaries(split, documents, edges):
    assert split_edges(split, documents) == edges


@pytest.mark.parametrize("split", ["9,1", "1,1,1,1", "0,0,0", "a,b,c", "-1,1,1", "nan,1,1", (8, 1, 1)])
def test_a_bad_split_is_refused(split):
    with pytest.raises(sl.InputError, match="three numbers"):
        split_edges(split, 10)


def test_weights_are_normalised_and_may_be_quoted():
    assert weighted_sources(["3", "a", 0, "b", 1.0, "c"]) == [(0.75, "a"), (0.25, "c")]
