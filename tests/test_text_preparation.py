import unicodedata
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from seqlab.errors import InputError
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
