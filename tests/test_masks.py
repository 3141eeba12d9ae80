from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqlab.errors import InputError
from seqlab.objectives.masks import Masking
from seqlab.objectives.next_sentence import sentence_pairs
from seqlab.objectives.passages import Documents, EncoderTokens, single_passages

PAD, CLS, SEP, MASK, UNK = range(5)
IDS = np.arange(100_000)
TOKENS = EncoderTokens(CLS, SEP, PAD, MASK, IDS > UNK, IDS % 3 != 0, IDS[5:])
CORPORA = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=8), min_size=1, max_size=6)


def corpus(sentence_lengths):
    """Documents in which each token is its place plus 5. Every third continues a word."""
    sentences = np.cumsum([0, *(length for document in sentence_lengths for length in document)])
    offsets = np.cumsum([0, *map(sum, sentence_lengths)])
    return Documents(
        np.arange(offsets[-1], dtype=np.int32) + 5, offsets, np.arange(len(offsets) - 1), sentences
    )


def framed(lengths):
    return single_passages(corpus([[length] for length in lengths]), TOKENS, max_length=512).frame(TOKENS)


@given(CORPORA, st.integers(3, 50))
def test_long_documents_are_split_and_lose_nothing(lengths, max_length):
    documents = corpus(lengths)
    passages = single_passages(documents, TOKENS, max_length=max_length)
    rows = passages.frame(TOKENS)
    assert rows.ids.shape[1] <= max_length
    assert rows.ids[rows.in_first].tolist() == documents.ids.tolist()
    for ids, length, line in zip(rows.ids, rows.lengths, passages.lines, strict=True):
        assert [ids[0], *ids[length - 1 :]] == [CLS, SEP, *[PAD] * (len(ids) - length)]
        assert documents.offsets[line] <= ids[1] - 5 <= ids[length - 2] - 5 < documents.offsets[line + 1]
        assert max_length < 10 or TOKENS.starts_word[ids[1]] or ids[1] - 5 == documents.offsets[line]


@given(CORPORA, st.integers(5, 70), st.integers(0, 100))
def test_pairs_hold_each_token_once_and_are_labelled_truly(lengths, max_length, seed):
    documents = corpus(lengths)
    pairs = sentence_pairs(
        documents, TOKENS, np.random.default_rng(seed), max_length=max_length, short_rate=0.3
    )
    rows = pairs.frame(TOKENS)
    assert rows.ids.shape[1] <= max_length
    assert rows.in_first.any(axis=1).all() and rows.in_second.any(axis=1).all()
    if len(documents) > 1:
        assert (
            rows.ids[rows.in_first | rows.in_second & ~pairs.is_random[:, None]].tolist()
            == documents.ids.tolist()
        )
        source = np.searchsorted(documents.offsets, pairs.spans[:, 2], side="right") - 1
        assert ((source != pairs.lines) == pairs.is_random).all()
    assert (pairs.spans[:, 1] == pairs.spans[:, 2])[~pairs.is_random].all()


def test_about_half_of_the_pairs_are_random_and_a_few_are_short():
    pairs = sentence_pairs(corpus([[12] * 60] * 100), TOKENS, np.random.default_rng(0), max_length=128)
    assert 0.5 < pairs.is_random.mean() < 0.62
    assert 0.05 < (pairs.lengths < 100).mean() < 0.4


@pytest.mark.parametrize("whole_words", [False, True])
@pytest.mark.parametrize(
    ("rate", "shares"), [(0.15, (0.8, 0.1, 0.1)), (0.4, (0.5, 0.5, 0)), (1, (0, 0.3, 0.7))]
)
def test_rates_and_shares_are_those_asked(rate, shares, whole_words):
    rows = framed([30, 47, 126] * 400)
    masked = Masking(rate, shares, whole_words).apply(rows, TOKENS, np.random.default_rng(0))
    chosen = masked.labels != -100
    assert chosen.sum() / rows.in_first.sum() == pytest.approx(rate, abs=0.002)
    hidden, kept = masked.ids[chosen] == MASK, masked.ids[chosen] == rows.ids[chosen]
    assert [hidden.mean(), (~hidden & ~kept).mean(), kept.mean()] == pytest.approx(shares, abs=0.012)
    assert (np.where(chosen, masked.labels, masked.ids) == rows.ids).all()
    assert (masked.ids[chosen][~hidden] > UNK).all()
    assert chosen[:, 1:31].mean(axis=0) == pytest.approx(rate, abs=0.05)


def test_whole_words_are_chosen_together():
    rows = framed([50] * 200)
    chosen = Masking(0.3, whole_words=True).apply(rows, TOKENS, np.random.default_rng(0)).labels != -100
    for left, right in pairwise(range(1, 51)):
        inside = ~TOKENS.starts_word[rows.ids[:, right]]
        assert (chosen[inside, left] == chosen[inside, right]).all()


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_short_row_always_has_a_target_and_it_is_text(whole_words):
    rows = framed([2, 1, 3, 9])
    rows.ids[2, 2] = UNK
    for seed in range(1000):
        chosen = (
            Masking(whole_words=whole_words).apply(rows, TOKENS, np.random.default_rng(seed)).labels != -100
        )
        assert chosen.any(axis=1).all() and (rows.ids[chosen] > UNK).all()


def test_fixed_masks_follow_their_rows():
    pairs = sentence_pairs(corpus([[7] * 30] * 200), TOKENS, np.random.default_rng(0), max_length=32)
    fixed = Masking().fix(pairs, TOKENS, np.random.default_rng(0))
    rows, some = fixed.frame(TOKENS), fixed.take(np.array([1500, 3])).frame(TOKENS)
    assert (np.where(rows.labels != -100, rows.labels, rows.ids) == pairs.frame(TOKENS).ids).all()
    assert (some.labels == rows.labels[[1500, 3], : some.ids.shape[1]]).all()
    assert Masking().apply(some, TOKENS, np.random.default_rng(1)) is some


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": 15}, {"shares": (80, 10, 10)}, {"shares": (2, -1, 0)}]
)
def test_bad_options(options):
    with pytest.raises(InputError, match=r"mask_(rate|shares)"):
        Masking(**options)
