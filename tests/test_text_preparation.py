import unicodedata
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

import seqlab as sl
from seqlab.errors import InputError
from seqlab.text.moses import MosesChanges
from seqlab.text.preparation import prepare_text
from seqlab.text.sources import line_batches


@given(st.text())
def test_prepared_text_is_nfc_single_spaced_and_settled(text):
    prepared = prepare_text(text)
    assert unicodedata.is_normalized("NFC", prepared)
    assert prepared.split() == (prepared.split(" ") if prepared else [])
    assert prepare_text(prepared) == prepared


@pytest.mark.parametrize("text", ["kʷa tʰa", "ทำ", "می\u200cروم", "«sí» “no”", "ក\u200bខ"])
def test_letters_and_quotation_marks_are_kept(text):
    assert prepare_text(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“Hello” — it’s… fine", '"Hello" - it\'s... fine'),
        ("a ( b ) , 5 %", "a (b), 5%"),
        ('He said "yes".', 'He said "yes."'),
        ("1\u00a0000", "1.000"),
        ("B\u0331a", "Ḇa"),
    ],
)
def test_moses_punctuation(text, expected):
    assert prepare_text(text, moses=True) == expected


ROWS = {"translation": [{"en": "a", "yo": "b"}, {"en": "c", "yo": None}], "file": ["x.tsv", "x.tsv"]}


@pytest.mark.parametrize(
    "texts",
    [
        "a\nb\r\n\nc",
        ["a", " ", "b", None, float("nan"), "c "],
        [("a", "b"), ("c", "")],
        [{"en": "a", "yo": "b"}, {"en": "c"}],
        [{"messages": [{"role": "user", "content": letter} for letter in "abc"]}],
        pd.DataFrame({"en": ["a", "c"], "yo": ["b", None]}),
        pd.Series(["a", "b", "c"]),
        Dataset.from_dict(ROWS),
        Dataset.from_dict(ROWS).to_iterable_dataset(),
        Dataset.from_dict(ROWS)["translation"],
        DatasetDict(train=Dataset.from_dict(ROWS)),
    ],
    ids=lambda texts: type(texts).__name__,
)
def test_every_shape_of_corpus_gives_its_lines(texts):
    assert sorted(line for batch in line_batches(texts) for line in batch) == ["a", "b", "c"]


def test_lines_are_streamed():
    assert next(line_batches(map(str, count()), size=3)) == ["0", "1", "2"]


@pytest.mark.parametrize("texts", [__file__, Path(__file__), [Path(__file__)], [b"bytes"]])
def test_files_and_bytes_are_not_taken_for_text(texts):
    with pytest.raises(InputError, match="read_parallel"):
        list(line_batches(texts))


@pytest.mark.parametrize(
    "use",
    [
        lambda tokenizer, names: sl.coverage(tokenizer, names),
        lambda tokenizer, names: sl.coverage(tokenizer, names[0]),
        lambda tokenizer, names: sl.coverage(tokenizer, [names]),
        lambda tokenizer, names: sl.extend_tokenizer(tokenizer, list(names)),
        lambda tokenizer, names: sl.CoverageExplorer(tokenizer, dict(zip("ab", zip(names), strict=True))),
        lambda _, names: sl.read_parallel([names[0]], [names[1]], src_lang="en", tgt_lang="yo"),
        lambda _, names: sl.read_parallel([names], src_lang="en", tgt_lang="yo"),
        lambda _, names: sl.read_summaries([names]),
        lambda _, names: sl.read_documents(list(names)),
        lambda _, names: sl.translation_scores([names[1]], [names[0]]),
    ],
)
@pytest.mark.parametrize("exist", [True, False])
def test_names_of_files_are_not_taken_as_text(use, exist, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.en", "train.yo") * exist:
        (tmp_path / name).write_text("Text\n")
    with pytest.raises(sl.InputError, match=r"'train\.en' (is|looks like) (the name of a file|a path)"):
        use(tiny_folder("t5"), ("train.en", "train.yo"))


def test_text_that_only_resembles_a_name_is_text(tiny_folder):
    for texts in (["example.com"], ["Yes.", "No."], ["train.en", "Open train.en now"], iter(["train.en"])):
        assert sl.coverage(tiny_folder("t5"), texts).lines


MOSES_CHANGES = {
    "no-break spaces within numbers": "1\u00a0000 cows",
    "quotation marks": "«sí» no",
    "apostrophes": "ka’a",
    "dashes": "1–2",
    "ellipses": "So…",
    "spaces beside punctuation": "Oui\u00a0! 5 %",
    "commas and full stops after a quotation mark": 'He said "yes".',
}


def test_every_kind_of_change_by_moses_is_counted_and_shown(tiny_folder):
    pairs = [("Plain.", text) for text in [*MOSES_CHANGES.values(), "2\u00a0500", "Plain  too."]]
    languages = {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}
    task = sl.Translation(tiny_folder("nllb"), pairs, valid=pairs[:1], **languages)
    for shown in (task.report, sl.coverage(task.tokenizer, pairs, moses=True)):
        for page in (repr(shown), shown._repr_html_()):
            assert "Moses punctuation changes 8 texts" in page and "1⟨U+00A0⟩000 cows" in page
            for number, kind in enumerate(MOSES_CHANGES):
                assert f"{kind} in {'1 text ' if number else '2 texts'}" in page
    assert "(target of line 1): 1⟨U+00A0⟩000 cows  ->  1.000 cows" in repr(task.report.valid)
    assert "Moses" not in repr(sl.Translation(tiny_folder("nllb"), pairs, moses=False, **languages).report)


@given(st.text("a1 \u00a0().,:;?!%\"'`´«»“”„‘’‚–—…", max_size=12))
def test_no_change_by_moses_goes_uncounted(text):
    changes = MosesChanges()
    changes.add(text, "here")
    assert changes.remarks() or prepare_text(text, moses=True) == prepare_text(text)
