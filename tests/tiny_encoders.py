"""Tiny tokenizers and configs of the real encoder classes, and a small corpus for them."""

import random
import string
from functools import cache

import transformers as hf
from tiny_models import _FAIRSEQ_SPECIALS, PAIRS, _bart, _unigram

ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")
SENTENCES = [english for english, _ in PAIRS]


def documents(count, seed=0, most_sentences=12):
    chance = random.Random(seed)
    return [" ".join(chance.choices(SENTENCES, k=chance.randint(1, most_sentences))) for _ in range(count)]


def word_pieces(pieces, **options):
    return hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, **options)


@cache
def tokenizer_of(family):
    if family == "bert":
        words = sorted({word.strip(".,!?")[:4] for text in SENTENCES for word in text.lower().split()})
        letters = string.ascii_lowercase + string.digits
        pieces = [*words, *letters, *".,:!?[]", *(f"##{letter}" for letter in letters)]
        return word_pieces(dict.fromkeys(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *pieces]))
    if family == "xlm-roberta":
        return _unigram(hf.XLMRobertaTokenizer, _FAIRSEQ_SPECIALS, ["<mask>"])
    backend = _bart().backend_tokenizer
    names = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **{f"{kind}_token": token for kind, token in names.items()},
    )


def config_of(family, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    if family != "modernbert":
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if "roberta" in family:
        sizes |= {"type_vocab_size": 1}
    return hf.AutoConfig.for_model(family, **sizes | {"max_position_embeddings": 66} | options)
