"""MBR decoding, a length limit relative to the source, and choosing the settings on validation."""

import numpy as np
import pytest
import sacrebleu
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import PAIRS
from tiny_tasks import translation

import seqlab as sl
from seqlab.errors import InputError
from seqlab.inference.mbr import by_agreement
from seqlab.inference.tuning import best_trial, search_decoding

SOURCES = [source for source, _ in PAIRS]


@given(st.lists(st.text("ab ẹ", min_size=0, max_size=20), min_size=2, max_size=6))
def test_mbr_picks_the_sample_with_the_best_mean_chrf(samples):
    means = [np.mean([sacrebleu.sentence_chrf(one, [other]).score for other in samples]) for one in samples]
    ranked = by_agreement(samples)
    assert means[ranked[0]] == pytest.approx(max(means), abs=1e-3)
    assert sorted(samples[place] for place in ranked) == sorted(set(samples))


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    task = translation(tiny_folder("t5"), valid=PAIRS, generation="auto")
    return sl.train(task, tmp_path_factory.mktemp("run"), steps=25, eval_every=25, lr=1e-2, precision="fp32")


def test_the_saved_model_scores_what_the_chosen_decoding_scored(tuned):
    chosen, trials = tuned.generation, tuned.generation["trials"]
    assert (
        chosen["chrf"] == max(each["chrf"] for each in trials if each["looping"] < 0.02) > trials[0]["chrf"]
    )
    assert sl.evaluate(tuned, PAIRS).scores["chrf"] == pytest.approx(chosen["chrf"])
    assert hf.GenerationConfig.from_pretrained(tuned.model_dir).max_length_ratio == chosen["max_length_ratio"]
    assert "Only seqlab uses these options" in (tuned.model_dir / "README.md").read_text("utf-8")
    for trial in trials:
        options = {"no_repeat_ngram_size": None} | trial["options"]
        assert sl.evaluate(tuned, PAIRS, **options).scores["chrf"] == pytest.approx(trial["chrf"])


def test_mbr_is_the_same_in_any_batch_and_differs_from_greedy_search(tuned):
    translator = sl.Translator(tuned.model_dir)
    outputs = translator.translate(SOURCES, mbr=8)
    assert outputs == translator.translate(SOURCES[::-1], mbr=8, batch_size=1)[::-1]
    assert outputs != translator.translate(SOURCES, num_beams=1)
    assert [each[0].text for each in translator.inspect(SOURCES, n=2, mbr=8)] == outputs


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_length_limit_follows_each_source(tiny_folder, options):
    translator = sl.Translator(tiny_folder("t5"), prefix="")
    stuck = {
        "sequence_bias": [[translator.tokenizer.convert_tokens_to_ids(["a"]), 99.0]],
        "max_length_ratio": 2,
    }
    texts = ["a", "a " * 10, "a " * 30]
    lengths = [len(each.own) for each in translator.reader.read(texts)]
    found = translator.inspect(texts, **stuck, **options)
    for length, [best] in zip(lengths, found, strict=True):
        assert 2 * length + 8 <= len(best.tokens) < 2 * length + 16 and "hit_limit" in best.flags


def test_a_setting_that_loops_loses_to_one_that_does_not():
    def score(options):
        guarded = options.get("no_repeat_ngram_size") == 3
        return 20 - 3 * guarded + options.get("length_penalty", 0), 0.2 * (not guarded)

    expected = {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    assert best_trial(search_decoding(score)).options == expected


def test_beams_that_loop_are_tried_with_a_guard_that_greedy_search_did_not_need():
    def score(options):
        loops = options["num_beams"] > 1 and "no_repeat_ngram_size" not in options
        return 20 + options.get("length_penalty", 0), 0.1 * loops

    trials = search_decoding(score)
    assert best_trial(trials) == ({"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3}, 22, 0)
    assert len(trials) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation": "auto"}, "Give valid="),
        ({"generation": "beams"}, '"auto", or a dict'),
        ({"generation": {"mbr": 1}}, "mbr"),
        ({"generation": {"mbr": 8, "num_beams": 4}}, "no effect"),
        ({"generation": {"max_length_ratio": "2"}}, "must be a number"),
    ],
)
def test_wrong_decoding_options_are_refused(tiny_folder, options, message):
    with pytest.raises(InputError, match=message):
        translation(tiny_folder("t5"), **options)
