import json
import pickle
import shutil
import string
import subprocess
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sentencepiece import SentencePieceTrainer

from seqlab.errors import InputError
from seqlab.metrics.rouge import rouge
from seqlab.metrics.scores import Scores
from seqlab.metrics.significance import paired_test, sentence_scores
from seqlab.metrics.translation import translation_scores

REFERENCES = [f"the train leaves platform {number} at noon" for number in range(12)]
POOR = [f"train goes from platform {number} at noon" for number in range(12)]
GOOD = [f"the train leaves platform {number} at midday" for number in range(12)]
KINDS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def test_translation_scores_are_sacrebleus():
    scores = translation_scores(POOR, REFERENCES)
    assert scores == {
        "chrf": sacrebleu.corpus_chrf(POOR, [REFERENCES], word_order=2).score,
        "bleu": sacrebleu.corpus_bleu(POOR, [REFERENCES]).score,
    }
    assert "nc:6|nw:2" in scores.signatures["chrf"]
    for shown in (str(scores), scores._repr_html_()):
        assert all(signature in shown for signature in scores.signatures.values())


def test_rows_may_have_different_numbers_of_references():
    scores = translation_scores(GOOD[:2], [[REFERENCES[0], GOOD[0]], GOOD[1]])
    assert scores == pytest.approx({"chrf": 100, "bleu": 100})
    assert "nrefs:var" in scores.signatures["bleu"]


def test_bleu_can_count_characters():
    texts = ["猫在垫子上睡觉"]
    assert translation_scores(texts, texts, tokenize="zh")["bleu"] == pytest.approx(100)
    with pytest.raises(InputError, match="Did you mean 'char'"):
        translation_scores(texts, texts, tokenize="chars")


@pytest.mark.parametrize("metric", [translation_scores, rouge])
class TestEveryMetric:
    def test_spellings_of_one_letter_match(self, metric):
        text = "Tiếng Việt rất đẹp và hay"
        decomposed = unicodedata.normalize("NFD", text)
        assert metric([decomposed], [text]) == metric([text], [decomposed]) == metric([text], [text])

    def test_any_sequence_will_do(self, metric):
        assert metric(iter(POOR), pd.Series(REFERENCES)) == metric(np.array(POOR), tuple(REFERENCES))

    def test_empty_outputs_score_nothing(self, metric):
        assert set(metric(["", ""], ["a b", ""]).values()) == {0}

    def test_results_can_be_stored(self, metric):
        scores = metric(POOR, REFERENCES)
        assert json.loads(json.dumps(scores)) == scores
        assert repr(pickle.loads(pickle.dumps(scores))) == repr(scores)

    @pytest.mark.parametrize(
        ("predictions", "references", "message"),
        [
            (["a", "b"], ["a"], "2 predictions but references for 1 example"),
            (["a", "b"], [["a", "b"]], "one list of references"),
            ([], [], "nothing to score"),
            ("ab", ["a", "b"], "predictions must be a list"),
            (["a", "b"], "ab", "references must be a list"),
            (pd.DataFrame({"a": [1]}), ["a"], "not DataFrame"),
            ([None], ["a"], r"predictions\[0\] must be text"),
            (["a"], [float("nan")], r"references\[0\] must be text"),
            (["a"], [{"en": "a"}], "not dict"),
            (["a"], [[]], "at least one reference"),
        ],
    )
    def test_mistakes_are_named(self, metric, predictions, references, message):
        with pytest.raises(InputError, match=message):
            metric(predictions, references)


def test_names_stay_text_in_html():
    assert "<b>" not in Scores({"<b>": 1.0}, signatures={"<b>": "<b>"})._repr_html_()


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("the cat sat on the mat", "the cat is on the mat", [0.833333, 0.6, 0.833333, 0.755556]),
        ("a b\nc d", "c d\na b", [1, 0.666667, 1, 0.888889]),
        ("a b c d", "c d a b", [1, 0.666667, 0.5, 0.722222]),
        ("Café, CATS!", "caf cat", [0, 0, 0, 0]),
        ("", "a", [0, 0, 0, 0]),
    ],
)
def test_rouge_figures(prediction, reference, expected):
    scores = rouge([prediction], [reference])
    names = ["rouge1", "rouge2", "rougeLsum", "mean-rouge"]
    assert [scores[name] for name in names] == pytest.approx(expected, abs=1e-6)


ASCII = st.lists(
    st.sampled_from(["cats", "Cat", "running", "runs", "it's", "a_b", "3.5", "x.", "\n", "WAS", "dying"])
    | st.text(st.characters(max_codepoint=127), max_size=5)
    | st.text(string.punctuation + "ab", max_size=5),
    max_size=14,
).map(" ".join)


@given(prediction=ASCII, references=st.lists(ASCII, min_size=1, max_size=3), stem=st.booleans())
def test_ascii_equals_rouge_score(prediction, references, stem):
    theirs = RougeScorer(KINDS, use_stemmer=stem).score_multi(references, prediction)
    unsplit, split = (
        rouge([prediction], [references], stem=stem, split_sentences=split) for split in (False, True)
    )
    assert [unsplit[kind] for kind in KINDS] == [theirs[kind].fmeasure for kind in KINDS]
    assert [split[kind] for kind in KINDS[:3]] == [theirs[kind].fmeasure for kind in KINDS[:3]]


def test_text_on_several_lines_is_not_split_again():
    prediction, reference = "a b. c d.\ne f.", "c d a b\ne f"
    theirs = RougeScorer(["rougeLsum"]).score(reference, prediction)["rougeLsum"].fmeasure
    assert rouge([prediction], [reference])["rougeLsum"] == theirs < 1


@pytest.mark.parametrize("pair", [("Cats sleep. ", "Dogs run. "), ("猫睡。", "狗跑。")])
def test_lsum_finds_sentences(pair):
    scores = rouge(["".join(pair)], ["".join(reversed(pair))])
    assert (scores["rougeL"], scores["rougeLsum"]) == (0.5, 1)


@pytest.mark.parametrize("stem", [False, True])
@pytest.mark.parametrize(
    "text", ["म घर जान्छु", "แมวนอนหลับ", "猫在睡觉", "привет мир", "ߌ ߣߌ߫ ߗߋ߫", "\ue000 \ue001"]
)
def test_identical_texts_score_one(text, stem):
    assert set(rouge([text], [text], stem=stem).values()) == {1}


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge1"),
    [
        ("कि", "की", 0),
        ("ọkọ̀", "ọkọ́", 0),
        ("ไม่", "ไม้", 0.5),
        ("猫睡", "猫跑", 0.5),
        ("GPT模型", "gpt 模型", 1),
        ("МИР İz ΟΔΟΣ", "мир iz οδος", 1),
        ("می\u200cروم", "میروم", 1),
        ("می\u200cروم", "می\u200cرود", 0),
        ("a\u200bb", "a b", 1),
    ],
)
def test_words_in_other_scripts(prediction, reference, rouge1):
    assert rouge([prediction], [reference])["rouge1"] == rouge1


def test_every_udhr_line_scores_one_against_itself(data):
    lines = [
        line for path in (data / "scripts/udhr").iterdir() for line in path.read_text("utf-8").splitlines()
    ]
    lines = [line[:120] for line in lines]  # the subsequence table is quadratic
    figures = rouge(lines, lines).per_pair
    assert {*figures["rouge1"], *figures["rougeL"], *figures["rougeLsum"]} == {1}
    without_pairs = [line for line, score in zip(lines, figures["rouge2"], strict=True) if score != 1]
    assert all(sum(any(map(str.isalnum, word)) for word in line.split()) == 1 for line in without_pairs)


def test_intervals_are_seeded_and_have_the_expected_width():
    predictions = [" ".join("abcdefg"[: 1 + row % 7]) for row in range(200)]
    scores, again, other = (rouge(predictions, ["a b c d e f g"] * 200, seed=seed) for seed in (0, 0, 1))
    assert scores.intervals == again.intervals != other.intervals
    margin = 1.96 * np.std(scores.per_pair["rouge1"]) / 200**0.5
    assert scores.intervals["rouge1"] == pytest.approx(
        [scores["rouge1"] + m for m in (-margin, margin)], abs=0.005
    )
    with pytest.raises(InputError, match="seed"):
        rouge(["a"], ["a"], seed=None)


def test_a_whole_file_in_one_row_is_refused():
    with pytest.raises(InputError, match="6,000 words"):
        rouge(["a " * 6000], ["a " * 6000])


def test_another_process_agrees_and_stays_light():
    script = f"""
import logging, sys
import seqlab.metrics.significance, seqlab.training.schedules
assert not {{"torch", "nltk", "absl"}} & set(sys.modules)
print(seqlab.metrics.rouge.rouge({[*POOR[:6], *GOOD[6:]]}, {REFERENCES}, stem=True))
assert not logging.root.handlers and "torch" not in sys.modules
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == str(rouge(POOR[:6] + GOOD[6:], REFERENCES, stem=True))


def test_sentence_scores():
    outputs, references = ["hello there", "zzz"], ["hello there", "good morning"]
    for metric, best in {"chrf": 100, "bleu": 100, "mean-rouge": 1}.items():
        assert sentence_scores(metric, outputs, references) == pytest.approx([best, 0])
    with pytest.raises(InputError, match="Did you mean 'chrf'"):
        sentence_scores("chrF++", outputs, references)


@pytest.mark.parametrize("metric", ["chrf", "bleu", "rouge2", "mean-rouge"])
class TestPairedTest:
    def test_scores_are_those_of_the_corpus(self, metric):
        result = paired_test(metric, POOR, GOOD, REFERENCES, trials=500)
        poor, good = (
            {**translation_scores(side, REFERENCES), **rouge(side, REFERENCES)} for side in (POOR, GOOD)
        )
        assert (result.score_a, result.difference) == pytest.approx(
            (poor[metric], good[metric] - poor[metric])
        )
        assert result.p_value < 0.01

    def test_identical_systems_do_not_differ(self, metric):
        result = paired_test(metric, POOR, POOR, REFERENCES, trials=50)
        assert (result.difference, result.p_value) == (0, 1)

    def test_p_value_is_that_of_a_sign_test_when_one_side_always_wins(self, metric):
        better = GOOD[:3] + POOR[3:]
        result = paired_test(metric, POOR, better, REFERENCES, trials=2000)
        assert result.p_value == pytest.approx(2 / 2**3, abs=0.03)
        assert paired_test(metric, better, POOR, iter(REFERENCES), trials=2000).p_value == result.p_value


def test_lsum_needs_no_download(monkeypatch):
    for name in ("download", "sent_tokenize"):
        monkeypatch.setattr(f"nltk.{name}", lambda *_, **__: pytest.fail("this needs NLTK's data"))
    assert rouge(["Cats sleep. Dogs run."], ["Dogs run. Cats sleep."])["rougeLsum"] == 1


def test_plain_chrf_ter_and_spbleu_are_sacrebleus(tmp_path, monkeypatch):
    SentencePieceTrainer.train(
        sentence_iterator=iter(REFERENCES + POOR),
        model_prefix=tmp_path / "pieces",
        vocab_size=32,
        minloglevel=2,
    )
    # sacrebleu reads FLORES-200's model from this file, and downloads nothing if it is there.
    (tmp_path / "models").mkdir()
    shutil.copy(tmp_path / "pieces.model", tmp_path / "models" / "flores200sacrebleuspm")
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_spm.SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setattr(
        "sacrebleu.tokenizers.tokenizer_spm.download_file", lambda *_: pytest.fail("a download")
    )
    both = [REFERENCES, GOOD]
    scores = translation_scores(
        POOR, zip(*both, strict=True), word_order=0, ter=True, spm_model=tmp_path / "pieces.model"
    )
    assert scores == {
        "chrf": sacrebleu.corpus_chrf(POOR, both).score,
        "bleu": sacrebleu.corpus_bleu(POOR, both).score,
        "spbleu": sacrebleu.corpus_bleu(POOR, both, tokenize="flores200").score,
        "ter": sacrebleu.corpus_ter(POOR, both).score,
    }
    assert len(set(scores.values())) == 4 and "tok:spm-" in scores.signatures["spbleu"]
    with pytest.raises(InputError, match="as a SentencePiece model"):
        translation_scores(POOR, REFERENCES, spm_model=tmp_path / "pieces.vocab")


def test_chrf_is_shown_as_what_it_is():
    assert str(translation_scores(POOR, REFERENCES)).splitlines()[1].split()[:2] == ["chrF++", "chrf"]
    assert str(translation_scores(POOR, REFERENCES, word_order=0)).splitlines()[1].split()[:2] == [
        "chrF",
        "chrf",
    ]
    assert "chrF++" in repr(paired_test("chrf", POOR, GOOD, REFERENCES, trials=1))


def test_chinese_gets_sacrebleus_own_tokenizer():
    references, outputs = (
        ["猫在 Tom 的垫子上睡觉。", "今天天气很好"],
        ["猫在 Tom 的床上睡觉。", "今天天气不好"],
    )
    scores = translation_scores(outputs, references, ter=True)
    assert 0 < scores["bleu"] == sacrebleu.BLEU(trg_lang="zh").corpus_score(outputs, [references]).score
    assert scores["ter"] < 30
    assert sentence_scores("bleu", references, references) == pytest.approx([100, 100])
    assert translation_scores(references, references, tokenize="13a")["bleu"] == 0


def test_perfect_output_has_a_bleu_of_100_in_every_script(data):
    tokenizers = {}
    for path in (data / "scripts/udhr").iterdir():
        lines = [max(path.read_text("utf-8").splitlines()[:20], key=len)[:150]]
        scores = translation_scores(lines, lines)
        assert scores["bleu"] == pytest.approx(100), path.name
        tokenizers[path.stem] = scores.signatures["bleu"].split("tok:")[1].split("|")[0]
    unusual = {name for name, tokenizer in tokenizers.items() if tokenizer != "13a"} - {"kor"}
    assert unusual == {"cmn_hans", "cmn_hant", "jpn", "tha", "lao", "khm", "mya", "bod", "amh"}
    assert tokenizers["cmn_hant"] == "zh" != tokenizers["jpn"]


def test_rouge_can_take_the_mean_of_reference_columns():
    columns = pd.DataFrame({"first": ["a b c d", "a b"], "second": ["a b x y", None]})
    best, mean = (rouge(["a b c d", "a b"], columns, combine=how) for how in ("best", "mean"))
    assert (best.per_pair["rouge1"], mean.per_pair["rouge1"]) == ([1, 1], [0.75, 1])
    assert "refs:mean" in mean.signatures["rouge1"] and "refs:mean" not in best.signatures["rouge1"]
    with pytest.raises(InputError, match="Did you mean 'mean'"):
        rouge(["a"], ["a"], combine="means")
