"""The seqlab task of each training row. Its peers are given the same model and the same ids."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf
from datasets import Dataset
from tokenizers import SentencePieceBPETokenizer

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.batching.batch import Batch

T5, BERT, SMOL = "google-t5/t5-small", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
NLLB_PIECES, NLLB_LEARNED, NLLB_SPARE_ROWS = 256_206, 13_000, 2
VALIDATION_ROWS = 24

Example = dict[str, list[int]]


@dataclass(frozen=True)
class Setup:
    data: Path
    size: int
    quick: bool  # tiny models of the same classes, which show only that everything runs

    def sample(self, corpus: Dataset, size: int | None = None) -> Dataset:
        return corpus.select(np.random.default_rng(0).permutation(len(corpus))[: size or self.size])

    def valid(self, corpus: Dataset) -> Dataset:
        return self.sample(corpus, 4 if self.quick else VALIDATION_ROWS)

    def model(self, name: str, kind: Any, **tiny: int) -> Any:
        if self.quick:
            return kind.from_config(hf.AutoConfig.from_pretrained(name, **tiny))
        return kind.from_pretrained(name, dtype="float32")

    def t5(self) -> Any:
        sizes = {"d_model": 16, "d_ff": 32, "num_heads": 1, "num_layers": 1, "num_decoder_layers": 1}
        return self.model(T5, hf.AutoModelForSeq2SeqLM, **sizes)


def _mafand(setup: Setup, split: str) -> Dataset:
    path = setup.data / f"translation/mafand-en-yor/{split}.json"
    return sl.read_parallel(path, src_lang="en", tgt_lang="yor")


def _translation(setup: Setup) -> sl.Task:
    train, valid = setup.sample(_mafand(setup, "train")), setup.valid(_mafand(setup, "dev"))
    return sl.Translation(setup.t5(), train, src_lang="en", tgt_lang="yor", valid=valid, tokenizer=T5)


def _nllb_tokenizer(texts: list[str], pieces: int) -> Any:
    """About as many pieces as the real one uses on this corpus, and unused ones up to its size."""
    learner = SentencePieceBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    learner.train_from_iterator(texts, NLLB_LEARNED, special_tokens=specials, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    vocab, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    codes = len(hf.NllbTokenizer(vocab=dict(vocab), merges=merges)) - len(vocab)
    vocab |= {f"▁unused{index}": index for index in range(len(vocab), pieces - codes - NLLB_SPARE_ROWS)}
    return hf.NllbTokenizer(vocab=vocab, merges=merges)


def _nllb(setup: Setup, trim: bool = False) -> sl.Task:
    corpus, valid = _mafand(setup, "train"), setup.valid(_mafand(setup, "dev"))
    texts = [text for pair in (*corpus["translation"], *valid["translation"]) for text in pair.values()]
    pieces, width, layers = (20_000, 32, 1) if setup.quick else (NLLB_PIECES, 1024, 12)
    tokenizer = _nllb_tokenizer(texts, pieces)
    stack = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": 16, "layerdrop": 0.0}
    shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    model = hf.M2M100ForConditionalGeneration(hf.M2M100Config(vocab_size=pieces, d_model=width, **shape))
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
    return sl.Summarization(setup.t5(), setup.sample(train), valid=setup.valid(valid), tokenizer=T5)


def _wikitext(setup: Setup) -> tuple[Dataset, Dataset]:
    train, valid = (
        sl.read_documents(setup.data / f"text/wikitext-2/{split}.txt") for split in ("test", "valid")
    )
    return setup.sample(train), setup.valid(valid)


def _masked_lm(setup: Setup, pretrained: bool) -> sl.Task:
    width, layers = (16, 1) if setup.quick else (256, 4)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes["intermediate_size"] = 4 * width
    model = setup.model(BERT, hf.AutoModelForMaskedLM, **sizes) if pretrained else hf.BertConfig(**sizes)
    train, valid = _wikitext(setup)
    return sl.MaskedLM(model, train, valid=valid, tokenizer=BERT, max_length=128, extend=False)


def _denoising(setup: Setup) -> sl.Task:
    train, valid = _wikitext(setup)
    length = 64 if setup.quick else 512
    return sl.Denoising(setup.t5(), train, valid=valid, tokenizer=T5, max_length=length, extend=False)


def _chat(setup: Setup) -> sl.Task:
    alpaca = sl.read_conversations(setup.data / "chat/alpaca.json")
    held_out = len(alpaca) - VALIDATION_ROWS
    train, valid = alpaca.select(range(held_out)), alpaca.select(range(held_out, len(alpaca)))
    sizes = {"hidden_size": 18, "intermediate_size": 32, "num_hidden_layers": 1}
    model = setup.model(SMOL, hf.AutoModelForCausalLM, **sizes)
    options = {"tokenizer": SMOL, "max_length": 256 if setup.quick else 1024, "cache": False}
    return sl.Chat(model, setup.sample(train), valid=setup.valid(valid), **options)


TASKS: dict[str, Callable[[Setup], sl.Task]] = {
    "translation": _translation,
    "nllb": _nllb,
    "nllb-trimmed": partial(_nllb, trim=True),
    "summarisation": _summarisation,
    "small-bert": partial(_masked_lm, pretrained=False),
    "bert-base": partial(_masked_lm, pretrained=True),
    "denoising": _denoising,
    "chat": _chat,
}


def single_rows(task: sl.Task) -> Iterator[Batch]:
    for batch in task.updates(batch_tokens=4096, seed=0, epoch=0):
        yield from (batch.take(np.array([row])) for row in range(len(batch)))


def examples(task: sl.Task) -> Iterator[Example]:
    """The first epoch as a peer wants it. It pays nothing for tokenizing, labelling or corrupting spans."""
    for row in single_rows(task):
        ids, labels = row.arrays["input_ids"][0], row.arrays["labels"][0]
        if isinstance(task, sl.MaskedLM):  # the peer's collator masks
            yield {"input_ids": np.where(labels == NO_LOSS, ids, labels).tolist()}
        elif isinstance(task, sl.Chat):
            edges = np.flatnonzero(row.arrays["position_ids"][0] == 0)[1:]
            for own_ids, own_labels in zip(np.split(ids, edges), np.split(labels, edges), strict=True):
                yield {"input_ids": own_ids.tolist(), "labels": own_labels.tolist()}
        else:
            yield {"input_ids": ids.tolist(), "labels": labels.tolist()}
