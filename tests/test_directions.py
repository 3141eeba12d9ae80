from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import LANGUAGES, PAIRS
from tiny_tasks import assert_same_weights, interrupt_at, weights

import seqlab as sl
from seqlab.tasks.mixing import Mixture, quotas

GERMAN = [PAIRS[2], PAIRS[15]]
NEW = [(english, text) for (english, _), text in zip(GERMAN, ["ɓa aɓa", "ŋo ŋo mi"], strict=True)]
NEW_CODES = {"t5": "yo", "nllb": "new_Latn", "m2m100": "nc", "mbart": "nl_NS", "mbart50": "nl_NS"}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.sampled_from([0.5, 1, 2, 5, 100]))
def test_over_the_epochs_each_row_of_a_corpus_comes_equally_often(sizes, temperature):
    sizes, starts = np.array(sizes), np.cumsum([0, *sizes])
    mixture = Mixture([sl.Corpus([])] * len(sizes), sizes, np.arange(len(sizes)), temperature)
    seen = np.concatenate([mixture.examples(seed=1, epoch=epoch) for epoch in range(7)])
    for part, quota in enumerate(quotas(sizes, temperature)):
        counts = np.bincount(seen, minlength=sizes.sum())[starts[part] : starts[part + 1]]
        assert counts.sum() == 7 * quota
        assert counts.max() - counts.min() <= 1


def test_temperature_sets_the_shares(tiny_folder):
    def shares(**options):
        task = sl.Translation(tiny_folder("t5"), {("en", "de"): PAIRS * 4, ("en", "yo"): NEW * 2}, **options)
        updates = task.updates(batch_tokens=200, seed=0, epoch=0)
        return Counter(name for update in updates for name in update.groups), str(task.report)

    assert shares()[0] == {"en-de": 64, "en-yo": 4}
    counts, report = shares(temperature=2)
    assert counts == {"en-de": 54, "en-yo": 14}  # as 8 to 2
    assert "en-yo has 4 examples, and each is used about 3.5 times in an epoch" in report


@pytest.mark.parametrize("family", NEW_CODES)
def test_one_source_is_translated_two_ways_with_scores_for_each(tiny_folder, tmp_path, family):
    (english, german), new = LANGUAGES[family], NEW_CODES[family]
    corpora = {(english, german): GERMAN, (english, new): [*NEW, ("Empty", "")]}
    task = sl.Translation(tiny_folder(family), corpora, valid=corpora)
    assert task.report.dropped == {f"empty target in {english}-{new}": 1}
    run = sl.train(task, tmp_path, steps=200, eval_every=200, lr=1e-2, precision="fp32")
    for target, pairs in ((german, GERMAN), (new, NEW)):
        assert run.metrics[f"chrf_{english}-{target}"] == pytest.approx(100)
        assert run.history[f"loss_{english}-{target}"].iloc[-1] < 0.5
        sources, targets = map(list, zip(*pairs, strict=True))
        assert sl.Translator(run.model_dir, tgt_lang=target).translate(sources) == targets
    with pytest.raises(sl.InputError, match=f"{english} to {german}, {english} to {new}. Choose"):
        sl.Translator(run.model_dir)


def test_a_mixed_run_resumes_exactly_and_only_at_its_temperature(tiny_folder, tmp_path):
    def task(temperature=3):
        corpora = {("en", "de"): PAIRS, ("en", "yo"): NEW}
        return sl.Translation(tiny_folder("t5"), corpora, valid={("en", "yo"): NEW}, temperature=temperature)

    call, whole, resumed = {"steps": 8, "batch_tokens": 300}, task(), task()
    run = sl.train(whole, tmp_path / "whole", **call)
    assert [name for name in run.validation if name.startswith("chrf")] == ["chrf", "chrf_en-yo"]
    sl.train(task(), tmp_path / "broken", progress=interrupt_at(5), **call)
    with pytest.raises(sl.InputError, match="temperature"):
        sl.train(task(1), tmp_path / "broken", **call)
    sl.train(resumed, tmp_path / "broken", **call)
    assert_same_weights(weights(whole.model), weights(resumed.model))


def test_a_family_without_codes_needs_a_prefix_for_each_target(tiny_folder):
    corpora = {("en", "de"): GERMAN, ("en", "yo"): NEW}
    with pytest.raises(sl.InputError, match="whether to generate de or yo"):
        sl.Translation(tiny_folder("bart"), corpora)
    task = sl.Translation(tiny_folder("bart"), corpora, prefix={each: f"{each[1]}: " for each in corpora})
    texts = task.tokenizer.batch_decode(next(task.batches())["input_ids"], skip_special_tokens=True)
    assert sorted(text[:3] for text in texts) == ["de:", "de:", "yo:", "yo:"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"src_lang": "en"}, "Leave out src_lang"),
        ({"valid": NEW}, "valid= is a dict"),
        ({"valid": {("yo", "en"): NEW}}, "not trained"),
        ({"temperature": 0}, "above 0"),
    ],
)
def test_mistakes_are_named(tiny_folder, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.Translation(tiny_folder("t5"), {("en", "de"): GERMAN, ("en", "yo"): NEW}, **options)


def test_one_corpus_is_read_both_ways_only_if_its_sides_have_names(tiny_folder):
    with pytest.raises(sl.InputError, match="same way round"):
        sl.Translation(tiny_folder("t5"), {("en", "de"): GERMAN, ("de", "en"): GERMAN})
    named = sl.read_parallel(GERMAN[1:], src_lang="en", tgt_lang="de")
    task = sl.Translation(tiny_folder("t5"), {("en", "de"): named, ("de", "en"): named})
    texts = task.tokenizer.batch_decode(next(task.batches())["input_ids"], skip_special_tokens=True)
    assert sorted(texts) == ["translate de to en: Vielen Dank.", "translate en to de: Thank you very much."]


def test_marian_gets_new_tags_and_an_export_keeps_its_direction(tiny_folder, tmp_path):
    corpora = {("en", "de"): GERMAN, ("en", "yo"): NEW}
    tags = {each: f">>{each[1]}<< " for each in corpora}
    task = sl.Translation(tiny_folder("marian"), corpora, prefix=tags, trim=True)
    run = sl.train(task, tmp_path / "run", steps=200, lr=1e-2, precision="fp32")
    for (_, target), [(source, expected), _] in corpora.items():
        export = sl.Translator(run.folder, tgt_lang=target).export(tmp_path / target)
        assert sl.Translator(export).translate([source]) == [expected]
    with pytest.raises(sl.InputError, match="Choose with"):
        sl.Translator(run.folder, src_lang="en", tgt_lang="yor")
