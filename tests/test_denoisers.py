from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from denoising_rows import rebuild, span_lengths
from hypothesis import given
from hypothesis import strategies as st

from seqlab.errors import InputError
from seqlab.objectives.corruption import Corruption, Frame
from seqlab.objectives.denoisers import NGRAM_SAMPLINGS, SAMPLINGS, Denoiser, fit_window, worst_case
from seqlab.objectives.ngrams import ngram_lengths, ngram_runs, word_starts
from seqlab.objectives.windows import cut_windows

SENTINELS = range(10**6, 10**6 + 1000)


def corrupt(denoisers, lengths, seed=0, *, full=None, starts_word=None):
    """For each window of distinct ids: its text, input and target."""
    lengths, random = np.array(lengths), np.random.default_rng(seed)
    windows, modes = np.full(len(denoisers), full or lengths.max()), np.full(len(denoisers), -1)
    corruption = Corruption(
        denoisers, windows, modes, np.array(SENTINELS), Frame([], [], -1), 10**4, starts_word
    )
    text, kinds = np.arange(lengths.sum()), np.arange(len(lengths)) % len(denoisers)
    originals = np.split(text.copy(), lengths.cumsum()[:-1])
    [sides] = corruption.apply(text, corruption.runs(text, lengths, kinds, random), kinds, [0, len(lengths)])
    source, target = ([ids[:size].tolist() for ids, size in zip(*side, strict=True)] for side in sides)
    assert (sides[0].lengths + sides[1].lengths <= corruption.sizes(lengths, kinds).sum(axis=1)).all()
    return list(zip([each.tolist() for each in originals], source, target, strict=True))


def hidden_of(rows):
    return [rebuild(source, target, SENTINELS)[1] for _, source, target in rows]


@st.composite
def any_denoiser(draw):
    options = {"sampling": draw(st.sampled_from(SAMPLINGS)), "rate": draw(st.floats(0.01, 0.99))}
    low, high = 1, 70
    if options["sampling"] in NGRAM_SAMPLINGS:
        low, high = sorted(draw(st.tuples(st.integers(1, 12), st.integers(1, 40))))
        options |= {"min_span": low, "max_span": high, "whole_words": draw(st.booleans())}
    return Denoiser(span=draw(st.floats(low, high)), **options)


@given(
    st.lists(any_denoiser(), min_size=1, max_size=3),
    st.lists(st.integers(2, 150), min_size=1),
    st.integers(0),
)
def test_any_mixture_rebuilds_the_text_within_its_worst_case(denoisers, lengths, seed):
    starts_word = np.random.default_rng(seed).random(sum(lengths)) < 0.5
    for row, (text, source, target) in enumerate(corrupt(denoisers, lengths, seed, starts_word=starts_word)):
        denoiser = denoisers[row % len(denoisers)]
        rebuilt, hidden = rebuild(source, target, SENTINELS)
        worst = worst_case(denoiser, np.array([len(text)]), 10**4)
        assert rebuilt == text and any(hidden) and not all(hidden)
        assert len(source) <= worst.source and len(target) <= worst.target
        assert sum(index in SENTINELS for index in source) <= worst.sentinels
        if not (denoiser.is_prefix or denoiser.whole_words):
            assert sum(hidden) == min(max(1, round(denoiser.rate * len(text))), len(text) - 1)


@pytest.mark.parametrize("sampling", ["google", "geometric"])
@pytest.mark.parametrize("rate", [0.05, 0.15, 0.5, 0.9])
def test_short_and_dense_rows_rebuild_and_their_spans_move(sampling, rate):
    for length in range(2, 65, 1 if sampling == "google" else 7):
        rows = corrupt([Denoiser(rate=rate, sampling=sampling)], [length] * 12 * (1 + 2 * (length < 9)))
        assert [rebuild(source, target, SENTINELS)[0] for _, source, target in rows] == [
            row[0] for row in rows
        ]
        assert len(set(map(tuple, hidden_of(rows)))) > 1, length


def test_the_end_of_a_document_is_not_always_hidden():
    ends = [hidden[-1] for hidden in hidden_of(corrupt([Denoiser()], [60] * 400, full=568))]
    assert 0.02 < np.mean(ends) < 0.2


def test_a_full_window_has_googles_lengths_and_layout():
    assert fit_window(Denoiser(), 511, 511) == (568, 113, 28)
    for _, source, target in corrupt([Denoiser()], [568] * 5):
        assert (len(source), len(target), source[-1]) == (511, 113, SENTINELS[27])
        assert source[0] not in SENTINELS


def test_googles_layouts_are_all_equally_likely():
    seen = Counter(map(tuple, hidden_of(corrupt([Denoiser(rate=4 / 9, span=2)], [9] * 6000))))
    expected = len(list(combinations(range(3), 1))) * len(list(combinations(range(4), 1)))
    assert len(seen) == expected and all(abs(count - 500) < 80 for count in seen.values())


@pytest.mark.parametrize("denoiser", [*Denoiser.preset("paper"), *Denoiser.preset("nemo")], ids=repr)
def test_each_preset_hides_its_rate_and_its_window_is_the_longest_that_fits(denoiser):
    window = fit_window(denoiser, 510, 511).window
    starts_word = np.random.default_rng(0).random(window * 400) < 0.7
    rows = corrupt([denoiser], [window] * (400 if denoiser.is_prefix else 12), starts_word=starts_word)
    assert np.mean(hidden_of(rows)) == pytest.approx(denoiser.rate, abs=0.04 if denoiser.is_prefix else 0.002)
    assert worst_case(denoiser, np.array([window, window + 1]), 511).source.tolist() == [510, 511]
    if denoiser.sampling == "google":
        assert {len(source) for _, source, _ in rows} == {510}


def test_the_worst_case_of_ngrams_is_reached():
    singles = Denoiser(sampling="uniform", max_span=2, rate=0.25)
    rows, worst = corrupt([singles], [12] * 300), worst_case(singles, np.array([12]), 99)
    assert [max(len(row[side]) for row in rows) for side in (1, 2)] == [worst.source, worst.target] == [12, 6]


def test_a_prefix_is_cut_at_every_place_but_the_ends():
    rows = corrupt([Denoiser(sampling="prefix", rate=0.5)], [6] * 1000)
    pivots = Counter(len(source) for _, source, _ in rows)
    assert sorted(pivots) == [1, 2, 3, 4, 5] and min(pivots.values()) > 160


@pytest.mark.parametrize(
    ("sampling", "odds"),
    [
        ("geometric", [0.5, 0.25, 0.125, 0.125]),
        ("uniform", [1, 1, 1, 1]),
        ("favor_short", [1, 1 / 2, 1 / 3, 1 / 4]),
        ("favor_long", [1 / 4, 1 / 3, 1 / 2, 1]),
        ("normal", [0.5, 0.26, 0.161, 0.079]),
    ],
)
def test_ngram_lengths_follow_their_distribution(sampling, odds):
    drawn = ngram_lengths(Denoiser(sampling=sampling, span=2, max_span=4), 40_000, np.random.default_rng(0))
    assert np.bincount(drawn)[1:] / len(drawn) == pytest.approx(np.divide(odds, sum(odds)), abs=0.01)


def test_sparse_ngrams_have_the_lengths_drawn():
    rows = corrupt([Denoiser(sampling="uniform", min_span=4, max_span=6, rate=0.02)], [5000] * 10)
    lengths = np.concatenate([span_lengths(hidden) for hidden in hidden_of(rows)])
    assert np.isin(lengths, [4, 5, 6]).mean() > 0.9


@pytest.mark.parametrize(
    "pieces",
    [
        ["the", "un", "##break", "##able", "好"],
        ["▁the", "▁un", "break", "able", "好"],
        ["Ġthe", "Ġun", "break", "able", "好"],
    ],
)
def test_each_convention_of_word_starts_is_recognised(pieces):
    assert word_starts(pieces).tolist() == [True, True, False, False, True]


def test_whole_words_are_hidden_whole():
    starts_word = np.random.default_rng(1).random(100 * 50) < 0.5
    rows = corrupt([Denoiser(sampling="geometric", whole_words=True)], [100] * 50, starts_word=starts_word)
    hidden = np.array(hidden_of(rows))
    assert starts_word.reshape(50, 100)[:, 1:][hidden[:, 1:] != hidden[:, :-1]].all()
    assert hidden.mean() == pytest.approx(0.15, abs=0.003)


def test_a_row_that_is_one_long_word_still_has_a_target():
    words = Denoiser(sampling="geometric", whole_words=True)
    assert np.sum(hidden_of(corrupt([words], [40] * 3, starts_word=np.zeros(120, bool)))) == 18


def test_permutation_shuffles_only_a_budget_of_kept_tokens():
    moved = []
    for text, source, target in corrupt([Denoiser(sampling="geometric", permutation=True)], [200] * 20):
        rebuilt, hidden = rebuild(source, target, SENTINELS)
        changed = np.not_equal(rebuilt, text)
        assert sorted(rebuilt) == text and sum(hidden) == 30 and not (changed & hidden).any()
        moved.append(changed.sum())
    assert max(moved) == 30 and min(moved) > 24


def test_barred_tokens_stay_and_a_limit_on_spans_keeps_the_rate():
    text, lengths, random = np.arange(2000), np.full(20, 100), np.random.default_rng(0)
    options = {"barred": text % 25 == 0, "most_spans": 5}
    runs = ngram_runs(
        Denoiser(sampling="geometric", span=1), text, lengths, np.full(20, 20), None, random, **options
    )
    hidden = np.tile(np.arange(runs.shape[1]) % 2, 20).repeat(runs.ravel()).astype(bool)
    assert (runs[:, 1::2].sum(axis=1) == 20).all() and (runs[:, 1::2] > 0).sum(axis=1).max() == 5
    assert not hidden[::25].any()


@given(
    st.lists(st.integers(2, 90), min_size=1),
    st.lists(st.integers(3, 20), min_size=1, max_size=3),
    st.integers(0),
)
def test_windows_hold_every_token_once_and_stay_in_their_document(lengths, sizes, seed):
    ends, sizes = np.cumsum(lengths), np.array(sizes)
    starts, found, kinds = cut_windows(
        ends - lengths, ends, sizes, np.ones(len(sizes)), np.random.default_rng(seed)
    )
    stops = np.sort(starts + found)
    assert np.sort(starts).tolist() == [0, *stops[:-1]] and np.isin(ends, stops).all()
    assert (found >= 2).all() and (found <= sizes[kinds]).all()
    assert (np.isin(starts + found, [*ends, *(ends - 2)]) | (found == sizes[kinds])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 15}, "rate must be above 0"),
        ({"rate": 0}, "rate must be above 0"),
        ({"rate": float("nan")}, "rate must be a number"),
        ({"span": 0.5}, "1 or more"),
        ({"weight": -1}, "weight must be"),
        ({"mode": "two words"}, "no spaces"),
        ({"sampling": "geometrical"}, "Did you mean 'geometric'"),
        ({"whole_words": True}, 'Add sampling="geometric"'),
        ({"sampling": "uniform", "min_span": 11}, "max_span must be from min_span=11"),
    ],
)
def test_a_bad_denoiser_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Denoiser(**options)
