from functools import cache

import pytest
from datasets import Dataset
from tiny_models import FAMILIES, normalising
from transformers import AutoTokenizer

from seqlab.errors import InputError
from seqlab.vocab.coverage import coverage
from seqlab.vocab.damage import marked_tokens
from seqlab.vocab.extension import extend_tokenizer

T5 = "google-t5/t5-small"
tokenizer_of = cache(AutoTokenizer.from_pretrained)


def damage(report):
    columns = report.characters[["character", "problem", "becomes", "count"]]
    return [tuple(row) for row in columns.to_numpy()]


def test_figures_of_a_small_corpus():
    # ▁Good ▁morning, and then ▁the ▁ <unk> ▁dog
    report = coverage(tokenizer_of(T5), ["Good morning", "", "the ɓɓ dog"])
    assert (report.lines, report.unknown_rate, report.round_trip_rate) == (2, 1 / 6, 0.5)
    assert report.tokens_per_word == 6 / 5
    assert report.line_tokens_per_word.tolist() == pytest.approx([1, 4 / 3])
    assert report.examples == {"ɓ": ["the ɓɓ dog"]}
    assert report.characters.to_dict("records") == [
        {
            "character": "ɓ",
            "code_point": "U+0253",
            "name": "LATIN SMALL LETTER B WITH HOOK",
            "script": "Latin",
            "problem": "lost",
            "becomes": "<unk>",
            "count": 2,
            "example": "the ɓɓ dog",
        }
    ]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "bart"])
def test_damage_is_seen_in_every_family_and_gone_after_extension(tiny_folder, family):
    stock, texts = normalising(tokenizer_of(tiny_folder(family))), ["B\u0331a Ḇa kʷa", "a\u200cb"]
    expected = [("Ḇ", "lost", "<unk>", 2), ("ʷ", "altered", "w", 1), ("\u200c", "altered", " ", 1)]
    assert damage(coverage(stock, texts)) == expected
    after = coverage(extend_tokenizer(stock, texts), texts)
    assert (after.unknown_rate, after.round_trip_rate, damage(after)) == (0, 1, [])


def test_a_destroyed_joiner_is_reported_although_nothing_is_unknown():
    report = coverage(tokenizer_of("FacebookAI/xlm-roberta-base"), "می\u200cروم")
    assert (report.unknown_rate, report.round_trip_rate) == (0, 0)
    assert damage(report) == [("\u200c", "altered", " ", 1)]


def test_quotation_marks_flattened_by_moses_are_listed(tiny_folder):
    extended = extend_tokenizer(tiny_folder("nllb"), "«sí» “no”")
    assert damage(coverage(extended, "«sí» “no”")) == []
    assert damage(coverage(extended, "«sí» “no”", moses=True)) == [
        (mark, "altered", '"', 1) for mark in "«»“”"
    ]


def test_case_and_spacing_are_an_uncased_models_own_rule():
    uncased = tokenizer_of("google-bert/bert-base-uncased")
    assert coverage(uncased, ["Hello, World! It's ΟΔΟΣ."]).round_trip_rate == 1
    report = coverage(uncased, ["Café daɗi"])
    assert damage(report) == [("é", "altered", "e", 1), ("ɗ", "lost", "[UNK]", 1)]
    assert "letter case or spacing" in str(report)


def test_a_failure_with_no_character_to_blame_is_still_told():
    assert "do not come back" in str(coverage(tokenizer_of("google-bert/bert-base-cased"), "a" * 101))


def test_a_dataset_is_read_on_both_sides_with_progress():
    pairs = Dataset.from_dict({"translation": [{"en": "dog", "ff": "ɓ"}] * 700})
    seen = []
    report = coverage(tokenizer_of(T5), pairs, progress=seen.append)
    assert (seen, report.round_trip_rate, report.examples) == ([1000, 1400], 0.5, {"ɓ": ["ɓ"]})


def test_no_text_is_refused():
    with pytest.raises(InputError, match="no text"):
        coverage(tokenizer_of(T5), ["", " "])


def test_the_report_keeps_text_as_text_and_does_not_round_damage_away():
    report = coverage(tokenizer_of(T5), ["<img src=x>\u202e"] + ["dog"] * 3000)
    html = report._repr_html_()
    assert "<img" not in html and "img src=x&gt;" in html
    assert "\u202e" not in html + str(report)
    assert ">99.9% come back whole" in str(report)


@pytest.mark.parametrize("family", ["t5", "nllb", "m2m100", "marian"])
def test_marked_tokens_cover_the_sentence_and_mark_only_the_damage(tiny_folder, family):
    marked = marked_tokens(tokenizer_of(tiny_folder(family)), "The ɓa kʷa a\u200cb dog")
    assert "".join(token.text for token in marked) == "Theɓakʷaa\u200cbdog"
    assert [token.text for token in marked if token.problem == "lost"] == ["ɓ"]
    altered = [token.text for token in marked if token.problem == "altered"]
    assert len(altered) == 2 and "ʷ" in altered[0] and "\u200c" in altered[1]
