"""One run against the clock, with seqlab or with transformers' `Seq2SeqTrainer`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from datasets import Dataset, concatenate_datasets
from safetensors.torch import save_file

import seqlab as sl
from seqlab.batching.sampler import budget_edges
from seqlab.distributed.processes import hardware
from seqlab.models.weights import changing_tensors
from seqlab.text.preparation import prepare_text

from .corpora import direction, splits
from .recipes import Recipe

MODEL, WARMUP = "google-t5/t5-small", 20
CURVE_AT = (1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 1 / 2, 3 / 4, 1)  # shares of the time
AVERAGED_AT = (0.8, 0.9, 1)


class Clock:
    """The share of its `minutes` that a run has used. On a CPU, other programs do not count against it."""

    def __init__(self, minutes: float) -> None:
        self._now = perf_counter if torch.cuda.is_available() else process_time
        self._started, self.minutes = self._now(), minutes

    @property
    def share(self) -> float:
        return (self._now() - self._started) / 60 / self.minutes

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self._now()
        yield
        self._started += self._now() - before


@torch.no_grad()
def bits_per_character(task: sl.Translation, language: str, examples: Dataset) -> float:
    source_language = direction(language)["src_lang"]
    pairs = sorted(
        (
            (prepare_text(row[source_language]), prepare_text(row[language]))
            for row in examples["translation"]
        ),
        key=lambda pair: len(pair[1]),
    )
    model, nats = task.model.eval(), 0.0
    with torch.autocast(model.device.type, torch.bfloat16, enabled=hardware().native_bf16):
        for start in range(0, len(pairs), 8):
            sources, targets = zip(*pairs[start : start + 8], strict=True)
            texts = [f"translate {source_language} to {language}: {source}" for source in sources]
            batch = task.tokenizer(texts, text_target=list(targets), padding=True, return_tensors="pt")
            batch["labels"][batch["labels"] == task.tokenizer.pad_token_id] = -100
            nats += float(model(**batch.to(model.device)).loss) * int((batch["labels"] >= 0).sum())
    return nats / math.log(2) / sum(len(target) for _, target in pairs)


class Shuffled(sl.Translation):
    """Draws the examples of an update at random, whatever their lengths."""

    def _plan(self, batch_tokens: int, seed: int, epoch: int) -> tuple[Any, list[Any]]:
        tokens = self._train.pairs.lengths.sum(axis=1)
        order = np.random.default_rng([seed, epoch]).permutation(len(tokens))
        edges = pairwise(budget_edges(tokens[order], batch_tokens))
        return self._batches_of(self._train), [order[start:end, None] for start, end in edges]


class Budget(NamedTuple):
    """How long a run lasts: `updates` if they are given, or else `minutes`."""

    minutes: float
    updates: int | None = None


class Trial:
    """One recipe's run into `folder`. With `curve`, it measures validation bits along the way."""

    def __init__(self, recipe: Recipe, language: str, data: Path, budget: Budget, folder: Path, curve: bool):
        self.recipe, self._language, self._folder, self._budget = recipe, language, folder, budget
        self._to_measure, self._to_keep = list(CURVE_AT if curve else ()), list(AVERAGED_AT)
        self._train, self._valid, test = splits(language, data)
        if recipe.pairs:
            rows = self._train.shuffle(seed=0)
            self._train = rows.select(range(recipe.pairs))
            self._untranslated = [row[language] for row in rows["translation"][recipe.pairs :]]
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
        self._clock = Clock(budget.minutes)
        held_out = concatenate_datasets([self._valid, test])  # for their characters alone
        job = Shuffled if recipe.shuffles else sl.Translation
        if recipe.monolingual:
            forward = (direction(language)["src_lang"], language)
            both = {forward: self._train, forward[::-1]: self._train}
            self.task = job(model, both, valid={forward: held_out}, **recipe.task)
        else:
            self.task = job(model, self._train, valid=held_out, **direction(language), **recipe.task)
        self.task.report.valid = None
        self.record: dict[str, Any] = {"updates": 0, "curve": []}

    @property
    def share(self) -> float:
        """How much of its budget the run has used."""
        return self.record["updates"] / self._budget.updates if self._budget.updates else self._clock.share

    def start_next_phase(self) -> None:
        """Make a task that goes on from the current weights, and trains them all."""
        model, options = self.task.model.requires_grad_(), {"tokenizer": self.task.tokenizer, "extend": False}
        self.task = sl.Translation(model, self._train, **direction(self._language), **options)

    def add_back_translations(self, folder: Path) -> None:
        """Go on in one direction, with pairs that the current model makes while the clock is paused."""
        sides = direction(self._language)
        with self._clock.paused():
            self.save(folder / "reverse")
            synthetic = sl.back_translate(
                folder / "reverse",
                self._untranslated[: self.recipe.monolingual],
                src_lang=sides["tgt_lang"],
                tgt_lang=sides["src_lang"],
                output_dir=folder / "synthetic",
            )
        self.record["back_translated"] = len(synthetic)
        corpora = [self._train, synthetic]
        self.task = sl.Translation(self.task.model, corpora, tokenizer=self.task.tokenizer, **sides)

    def save(self, folder: Path) -> None:
        self.task.model.save_pretrained(folder)
        self.task.tokenizer.save_pretrained(folder)

    def learning_rate(self, step: int) -> float:
        return self.recipe.lr * min(1, (step + 1) / WARMUP) * max(0, 1 - self.share)

    def is_over_after_update(self) -> bool:
        self.record["updates"] += 1
        share = self.share
        with self._clock.paused():
            while self._to_measure and share >= self._to_measure[0]:
                self._to_measure.pop(0)
                bits = bits_per_character(self.task, self._language, self._valid)
                self.record["curve"].append({"minutes": share * self._clock.minutes, "bits": bits})
            while self._to_keep and share >= self._to_keep[0]:
                name = f"weights-{self._to_keep.pop(0)}.safetensors"
                save_file(changing_tensors(self.task.model), self._folder / name)
        return share >= 1


def _train_seqlab(trial: Trial, folder: str) -> None:
    def train_until(share: float, name: str, seed: int) -> None:
        def progress(_: dict[str, Any]) -> None:
            if trial.is_over_after_update() or trial.share >= share:
                raise KeyboardInterrupt

        options = {"steps": 100_000, "batch_tokens": 768, "seed": seed} | trial.recipe.training
        sl.train(trial.task, Path(folder, name), schedule=trial.learning_rate, progress=progress, **options)

    if trial.recipe.embeddings_first:
        trial.task.model.requires_grad_(False).get_input_embeddings().requires_grad_()
        train_until(trial.recipe.embeddings_first, "embeddings", seed=1)
        trial.start_next_phase()
    if trial.recipe.monolingual:
        train_until(0.5, "both", seed=1)
        trial.add_back_translations(Path(folder))
    train_until(1, "all", seed=0)


def _train_usual(trial: Trial, folder: str) -> None:
    class StopOnTime(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = trial.is_over_after_update()

    task, rows = trial.task, []
    for batch in task.batches():
        for ids, mask, labels in zip(
            batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True
        ):
            row = {"input_ids": ids[mask == 1].tolist(), "labels": labels[labels >= 0].tolist()}
            rows.append(row | {"length": sum(map(len, row.values()))})
    collate = hf.DataCollatorForSeq2Seq(task.tokenizer, task.model)
    arguments = hf.Seq2SeqTrainingArguments(
        folder,
        max_steps=100_000,
        per_device_train_batch_size=4,  # about as many tokens as in an update of seqlab
        train_sampling_strategy="group_by_length",
        remove_unused_columns=False,  # or the lengths are lost before the examples are grouped by them
        bf16=hardware().native_bf16,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    optimizer = torch.optim.AdamW(task.model.parameters(), lr=1, weight_decay=0, fused=True)
    hf.Seq2SeqTrainer(
        task.model,
        arguments,
        lambda features: collate([{name: row[name] for name in ("input_ids", "labels")} for row in features]),
        Dataset.from_list(rows),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, trial.learning_rate)),
        callbacks=[StopOnTime()],
    ).train()


def train(
    recipe: Recipe, language: str, data: Path, budget: Budget, folder: Path, *, curve: bool
) -> dict[str, Any]:
    """Train within `budget`, save the last weights in `folder / "model"`, and give the run's record."""
    trial = Trial(recipe, language, data, budget, folder, curve)
    with TemporaryDirectory() as scratch:
        (_train_usual if recipe.uses_trainer else _train_seqlab)(trial, scratch)
    trial.save(folder / "model")
    return trial.record
