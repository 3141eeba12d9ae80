"""The seqlab task of each training row. Its peers are given the same model and the same ids."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf
from datasets import Dataset

import seqlab as sl

from .shapes import random_model

T5, BERT, SMOL = "google-t5/t5-small", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_LOSS = -100
VALIDATION_ROWS = 24

_PUBLISHED = {"t5-small": T5, "bert-base": BERT, "smol": SMOL}

Example = dict[str, list[int]]


@dataclass(frozen=True)
class Setup:
    data: Path
    size: int
    quick: bool  # tiny models of the same classes, which show only that everything runs
    offline: bool  # random weights in place of published ones
    unsteady: int  # updates that count as start-up

    def sample(self, corpus: Dataset, size: int | None = None) -> Dataset:
        """Rows come again if the corpus has too few."""
        return corpus.select(np.resize(np.random.default_rng(0).permutation(len(corpus)), size or self.size))

    def valid(self, corpus: Dataset) -> Dataset:
        return self.sample(corpus, 4 if self.quick else VALIDATION_ROWS)

    def model(self, shape: str, kind: Any, texts: Iterable[str]) -> tuple[Any, Any]:
        """A model and its tokenizer: the published ones, or else new ones for these `texts`."""
        if self.quick or self.offline or shape not in _PUBLISHED:
            return random_model(shape, kind, list(texts), quick=self.quick)
        name = _PUBLISHED[shape]
        return kind.from_pretrained(name, dtype="float32"), hf.AutoTokenizer.from_pretrained(name)


def _texts(*corpora: Dataset) -> list[str]:
    return [text for corpus in corpora for pair in corpus["translation"] for text in pair.values()]


def _mafand(setup: Setup, split: str) -> Dataset:
    path = setup.data / f"translation/mafand-en-yor/{split}.json"
    return sl.read_parallel(path, src_lang="en", tgt_lang="yor")


def _translation(setup: Setup) -> sl.Task:
    corpus, valid = _mafand(setup, "train"), setup.valid(_mafand(setup, "dev"))
    model, tokenizer = setup.model("t5-small", hf.AutoModelForSeq2SeqLM, _texts(corpus, valid))
    options = {
        "src_lang": "en",
        "tgt_lang": "yor",
        "tokenizer": tokenizer,
        "extend": not (setup.offline or setup.quick),
    }
    return sl.Translation(model, setup.sample(corpus), valid=valid, **options)


def nllb_model(setup: Setup, texts: list[str]) -> tuple[Any, Any]:
    return setup.model("nllb", hf.AutoModelForSeq2SeqLM, texts)


def _nllb(setup: Setup, trim: bool = False) -> sl.Task:
    corpus, valid = _mafand(setup, "train"), setup.valid(_mafand(setup, "dev"))
    model, tokenizer = nllb_model(setup, texts := _texts(corpus, valid))
    if trim:  # to the whole corpus, as a real run would be, and not to the few rows that are timed
        model, tokenizer = sl.trim_vocabulary(model, tokenizer, texts)
    languages = {"src_lang": "eng_Latn", "tgt_lang": "yor_Latn", "columns": ("en", "yor")}
    train = setup.sample(corpus)
    return sl.Translation(model, train, valid=valid, tokenizer=tokenizer, extend=False, **languages)


def _summarisation(setup: Setup) -> sl.Task:
    train, valid = (
        sl.read_summaries(
            setup.data / f"summarization/scitldr/{split}.jsonl", document="source", summary="target"
        )
        for split in ("train", "dev")
    )
    model, tokenizer = setup.model("t5-small", hf.AutoModelForSeq2SeqLM, train["document"])
    return sl.Summarization(
        model, setup.sample(train), valid=setup.valid(valid), tokenizer=tokenizer, extend=not setup.quick
    )


def _wikitext(setup: Setup) -> tuple[Dataset, Dataset]:
    train, valid = (
        sl.read_documents(setup.data / f"text/wikitext-2/{split}.txt") for split in ("test", "valid")
    )
    return setup.sample(train), setup.valid(valid)


def _masked_lm(setup: Setup, small: bool) -> sl.Task:
    train, valid = _wikitext(setup)
    if small and not setup.quick:
        sizes = {
            "hidden_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "intermediate_size": 1024,
        }
        model, tokenizer = hf.BertConfig(**sizes), BERT
    else:
        model, tokenizer = setup.model("bert-base", hf.AutoModelForMaskedLM, train["text"])
    return sl.MaskedLM(model, train, valid=valid, tokenizer=tokenizer, max_length=128, extend=False)


def _denoising(setup: Setup, shape: str) -> sl.Task:
    train, valid = _wikitext(setup)
    model, tokenizer = setup.model(shape, hf.AutoModelForSeq2SeqLM, train["text"])
    length = 64 if setup.quick else 512
    return sl.Denoising(model, train, valid=valid, tokenizer=tokenizer, max_length=length, extend=False)


def _chat(setup: Setup, shape: str) -> sl.Task:
    alpaca = sl.read_conversations(setup.data / "chat/alpaca.json")
    held_out = len(alpaca) - VALIDATION_ROWS
    train, valid = alpaca.select(range(held_out)), alpaca.select(range(held_out, len(alpaca)))
    texts = (message["content"] for messages in train["messages"] for message in messages)
    model, tokenizer = setup.model(shape, hf.AutoModelForCausalLM, texts)
    options = {"tokenizer": tokenizer, "max_length": 128 if setup.quick else 1024, "cache": False}
    return sl.Chat(model, setup.sample(train), valid=setup.valid(valid), **options)


def _causal(setup: Setup) -> sl.Task:
    train, valid = _wikitext(setup)
    model, tokenizer = setup.model("smol", hf.AutoModelForCausalLM, train["text"])
    options = {"tokenizer": tokenizer, "max_length": 128 if setup.quick else 1024, "extend": False}
    return sl.CausalLM(model, train, valid=valid, **options)


def _decoder_translation(setup: Setup) -> sl.Task:
    corpus, valid = _mafand(setup, "train"), setup.valid(_mafand(setup, "dev"))
    model, tokenizer = setup.model("smol", hf.AutoModelForCausalLM, _texts(corpus, valid))
    options = {"src_lang": "en", "tgt_lang": "yor", "tokenizer": tokenizer, "extend": False}
    train = setup.sample(corpus, setup.size * (4 if setup.quick else 1))  # enough for two packed sequences
    return sl.Translation(model, train, valid=valid, **options)


TASKS: dict[str, Callable[[Setup], sl.Task]] = {
    "translation": _translation,
    "nllb": _nllb,
    "nllb-trimmed": partial(_nllb, trim=True),
    "summarisation": _summarisation,
    "small-bert": partial(_masked_lm, small=True),
    "bert-base": partial(_masked_lm, small=False),
    "denoising": partial(_denoising, shape="t5-small"),
    "denoising-base": partial(_denoising, shape="t5-base"),
    "chat": partial(_chat, shape="smol"),
    "llama": partial(_chat, shape="llama-1b"),
    "causal": _causal,
    "decoder-translation": _decoder_translation,
}


def single_rows(task: sl.Task) -> Iterator[sl.Batch]:
    for batch in task.updates(batch_tokens=4096, seed=0, epoch=0):
        yield from (batch.take(np.array([row])) for row in range(len(batch)))


def examples(task: sl.Task) -> Iterator[Example]:
    """The first epoch as a peer wants it. It pays nothing for tokenizing, labelling or corrupting spans."""
    for row in single_rows(task):
        ids, labels = row.arrays["input_ids"][0], row.arrays["labels"][0]
        if isinstance(task, sl.MaskedLM):  # the peer's collator masks
            yield {"input_ids": np.where(labels == NO_LOSS, ids, labels).tolist()}
        elif isinstance(task, sl.CausalLM):
            # One block with no padding and no mask, as run_clm.py makes: the peer's fastest layout.
            yield {"input_ids": ids.tolist(), "labels": labels.tolist()}
        elif "position_ids" in row.arrays:  # the peer packs them again
            edges = np.flatnonzero(row.arrays["position_ids"][0] == 0)[1:]
            for own_ids, own_labels in zip(np.split(ids, edges), np.split(labels, edges), strict=True):
                yield {"input_ids": own_ids.tolist(), "labels": own_labels.tolist()}
        else:
            yield {"input_ids": ids.tolist(), "labels": labels.tolist()}
