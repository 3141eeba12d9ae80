"""Subword sampling, `subwords="auto"`, and a tokenizer that is learned from nothing."""

import math
from collections import Counter

import pytest
import transformers as hf
from tiny_encoders import tokenizer_of
from tiny_models import PAIRS
from tokenizers import Tokenizer, models, pre_tokenizers

import seqlab as sl
from seqlab.errors import InputError
from seqlab.vocab.encoding import decode_texts, encode_texts, special_tokens
from seqlab.vocab.new_tokenizer import learn_tokenizer
from seqlab.vocab.sampling import SubwordSampler
from seqlab.vocab.subwords import LEAST_USES

TEXTS = [text for pair in PAIRS for text in pair]


def wrapped(model):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


def shares(tokenizer, rate, word, draws=4000):
    sample, ids = SubwordSampler(tokenizer, rate), tokenizer(word).input_ids
    counts = Counter(" ".join(tokenizer.convert_ids_to_tokens(sample(ids, key))) for key in range(draws))
    return {split: count / draws for split, count in counts.items()}


def test_unigram_splits_are_drawn_by_their_likelihood():
    scores = {"▁": -2.0, "a": -3.0, "b": -4.0, "▁a": -3.5, "ab": -9.0, "▁ab": -5.0}
    splits = ("▁ab", "▁a b", "▁ ab", "▁ a b")
    weights = {split: math.exp(0.2 * sum(map(scores.get, split.split()))) for split in splits}
    expected = {split: 0.5 * weight / sum(weights.values()) for split, weight in weights.items()}
    expected["▁ab"] += 0.5
    assert shares(wrapped(models.Unigram(list(scores.items()))), 0.5, "ab") == pytest.approx(
        expected, abs=0.025
    )


def test_bpe_merges_are_dropped_as_in_the_paper():
    vocab = {token: index for index, token in enumerate(["▁", "a", "b", "ab", "▁a", "▁ab"])}
    tokenizer, p = wrapped(models.BPE(vocab, [("a", "b"), ("▁", "a"), ("▁", "ab")])), 0.3
    expected = {"▁ab": (1 - p) ** 2, "▁ ab": (1 - p) * p, "▁a b": p * (1 - p), "▁ a b": p * p}
    assert shares(tokenizer, p, "ab") == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("family", ["t5", "nllb", "m2m100", "mbart50", "marian", "bart"])
def test_a_sample_spells_the_same_text_and_depends_only_on_its_key(tiny_folder, family):
    texts = [*TEXTS, "ɓa aɓa </s> 12,5!", "aɓa" * 60]
    tokenizer = sl.extend_tokenizer(tiny_folder(family), texts * 2, subwords=20)
    sample, special = SubwordSampler(tokenizer, 0.5), special_tokens(tokenizer)
    plain = encode_texts(tokenizer, texts)
    first, again, other = ([sample(ids, seed, row) for row, ids in enumerate(plain)] for seed in (0, 0, 1))
    assert first == again and first != other and first != plain
    assert decode_texts(tokenizer, first) == decode_texts(tokenizer, plain)
    for before, after in zip(plain, first, strict=True):
        assert [index for index in after if index in special] == [
            index for index in before if index in special
        ]


@pytest.mark.parametrize("make", [lambda: tokenizer_of("bert"), hf.ByT5Tokenizer])
def test_a_tokenizer_with_one_way_to_split_is_refused(make):
    with pytest.raises(InputError, match="needs a Unigram or BPE tokenizer"):
        SubwordSampler(make(), 0.1)


def test_auto_learns_the_subwords_that_are_frequent(tiny_folder):
    texts = ["ɓɔŋɛ ɗɨʃʉ"] * LEAST_USES
    often, rarely = (
        sl.extend_tokenizer(tiny_folder("t5"), each, subwords="auto") for each in (texts, texts[1:])
    )
    assert often.tokenize(texts[0]) == ["▁ɓɔŋɛ", "▁ɗɨʃʉ"] and rarely.tokenize(texts[0]) == [*"▁ɓɔŋɛ▁ɗɨʃʉ"]
    assert len(sl.extend_tokenizer(hf.ByT5Tokenizer(), texts, subwords="auto")) == len(hf.ByT5Tokenizer())
    with pytest.raises(InputError, match="or \"auto\", not 'many'"):
        sl.extend_tokenizer(tiny_folder("t5"), texts, subwords="many")


def test_a_new_tokenizer_loses_nothing_and_is_the_same_each_time():
    unseen = ["Ẹ káàárọ̀, «ɓa» می\u200cروم </s>"]
    first, second = (learn_tokenizer(lambda: TEXTS, 30, unseen * 50) for _ in range(2))
    assert first.backend_tokenizer.to_str() == second.backend_tokenizer.to_str()
    assert sl.coverage(first, TEXTS + unseen).round_trip_rate == 1
    subwords = [
        token for token in first.get_vocab() if len(token) > 1 and token not in first.all_special_tokens
    ]
    assert len(subwords) == 30 and not any("á" in token for token in subwords)
