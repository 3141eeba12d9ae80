"""The jobs that `training.py` times: a seqlab task, and the same rows and model set up for its peer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf

import seqlab as sl
from seqlab.batching.batch import NO_LOSS
from seqlab.training.contract import Task


@dataclass(frozen=True)
class Job:
    task: Callable[[Path], Task]  # from the data folder, with a small validation corpus
    peer_row: Callable[[Any], dict[str, list[int]]]  # from a seqlab batch of one row
    peer_collator: Callable[[Task], Callable[..., Any]]
    trainer: type[hf.Trainer]
    arguments: type[hf.TrainingArguments]
    rows_per_update: int
    lr: float
    has_two_sides: bool


def _translation(data: Path) -> Task:
    def read(split: str) -> Any:
        return sl.read_parallel(
            data / f"translation/mafand-en-yor/{split}.json", src_lang="en", tgt_lang="yor"
        )

    valid = read("dev").select(range(0, 1544, 16))
    return sl.Translation("google-t5/t5-small", read("train"), src_lang="en", tgt_lang="yor", valid=valid)


def _masked_lm(data: Path) -> Task:
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    train, valid = (sl.read_documents(data / f"text/wikitext-2/{split}.txt") for split in ("test", "valid"))
    options = {"tokenizer": "google-bert/bert-base-uncased", "max_length": 128, "extend": False}
    return sl.MaskedLM(hf.BertConfig(**sizes), train, valid=valid.select(range(150)), **options)


def _denoising(data: Path) -> Task:
    train, valid = (sl.read_documents(data / f"text/wikitext-2/{split}.txt") for split in ("test", "valid"))
    return sl.Denoising("google-t5/t5-small", train, valid=valid.select(range(100)), extend=False)


def _unmasked_row(batch: Any) -> dict[str, list[int]]:
    ids, labels = batch.arrays["input_ids"][0], batch.arrays["labels"][0]
    return {"input_ids": np.where(labels == NO_LOSS, ids, labels).tolist()}


JOBS = {
    "translation": Job(
        task=_translation,
        peer_row=lambda batch: {name: batch.arrays[name][0].tolist() for name in ("input_ids", "labels")},
        peer_collator=lambda task: hf.DataCollatorForSeq2Seq(task.tokenizer, task.model),
        trainer=hf.Seq2SeqTrainer,
        arguments=hf.Seq2SeqTrainingArguments,
        rows_per_update=8,
        lr=1e-3,
        has_two_sides=True,
    ),
    # The peer is given rows that are corrupted already, so only seqlab pays for making them.
    "denoising": Job(
        task=_denoising,
        peer_row=lambda batch: {name: batch.arrays[name][0].tolist() for name in ("input_ids", "labels")},
        peer_collator=lambda task: hf.DataCollatorForSeq2Seq(task.tokenizer, task.model),
        trainer=hf.Seq2SeqTrainer,
        arguments=hf.Seq2SeqTrainingArguments,
        rows_per_update=4,
        lr=1e-3,
        has_two_sides=False,  # every row has one length, so there is nothing to group by
    ),
    "masked-lm": Job(
        task=_masked_lm,
        peer_row=_unmasked_row,
        peer_collator=lambda task: hf.DataCollatorForLanguageModeling(task.tokenizer),
        trainer=hf.Trainer,
        arguments=hf.TrainingArguments,
        rows_per_update=32,
        lr=1e-3,
        has_two_sides=False,
    ),
}
