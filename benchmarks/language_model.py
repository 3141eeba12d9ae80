"""Teaching Bekwel to SmolLM2-135M-Instruct in three steps, beside t5-small at the same cost.

Each model is made once, saved under `--models`, and then measured. Name some to make only those.
`report` prints the tables of docs/performance.md from the stored results.

Time is the processor time of this process, so run it with OMP_NUM_THREADS=1. The clock covers loading,
extending the tokenizer, tokenizing and training. The learning rate warms up, and falls in a line to 0 as
the time runs out.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import transformers as hf
from datasets import Dataset, concatenate_datasets
from quality.corpora import splits

import seqlab as sl
from seqlab.text.preparation import prepare_text

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
SUBWORDS, PRETRAINING_MINUTES, TUNING_MINUTES = 2000, 4, 6
LANGUAGES = {"src_lang": "en", "tgt_lang": "bkw"}
RESULTS = Path(__file__).with_name("results") / "language_model.json"


def side(pairs: Dataset, language: str) -> list[str]:
    return [pair[language] for pair in pairs["translation"]]


def train_for(
    minutes: float, build: Callable[[], sl.Task], folder: Path, *, lr: float, warmup: int = 10, **options: Any
) -> dict[str, int]:
    """Build a task and train it until `minutes` have passed, and save its last weights in `folder`."""
    started, done = process_time(), {"updates": 0, "tokens": 0}
    task = build()
    task.report.valid = None  # nothing is validated on the clock

    def left() -> float:
        return max(0, 1 - (process_time() - started) / 60 / minutes)

    def progress(row: dict[str, Any]) -> None:
        done.update(updates=row["step"], tokens=done["tokens"] + row["tokens"])
        if not left():
            raise KeyboardInterrupt

    def schedule(step: int) -> float:
        return lr * min(1, (step + 1) / warmup) * left()

    with TemporaryDirectory() as run, suppress(KeyboardInterrupt):
        sl.train(task, run, steps=100_000, schedule=schedule, progress=progress, **options)
    task.model.save_pretrained(folder)
    task.tokenizer.save_pretrained(folder)
    return done


class Study:
    """The corpora, and a way to make each model."""

    def __init__(self, data: Path, models: Path) -> None:
        self.data, self.models = data, models
        self.train, self.valid, self.test = splits("bkw", data)

    @cached_property
    def english(self) -> list[str]:
        """News, which is unlike the English verses in the blend."""
        return side(splits("yor", self.data)[2], "en")

    def untrained(self, folder: Path, subwords: int) -> dict[str, int]:
        model, tokenizer = (
            each.from_pretrained(SMOL) for each in (hf.AutoModelForCausalLM, hf.AutoTokenizer)
        )
        if subwords:
            texts = side(self.train, "bkw") + side(self.train, "en")
            tokenizer = sl.extend_tokenizer(tokenizer, texts, model, subwords=subwords)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return {}

    def pretrained(self, folder: Path, subwords: int, lora: int | None) -> dict[str, int]:
        def build() -> sl.Task:
            blend = [9, side(self.train, "bkw"), 1, side(self.train, "en")]
            return sl.CausalLM(SMOL, blend, subwords=subwords, max_length=512)

        lr = 2e-3 if lora else 5e-4  # the task's defaults for this model
        return train_for(PRETRAINING_MINUTES, build, folder, lr=lr, batch_tokens=512, lora=lora)

    def tuned(self, folder: Path) -> dict[str, int]:
        def build() -> sl.Task:
            return sl.Translation(self.models / "subwords-full", self.train, **LANGUAGES)

        return train_for(TUNING_MINUTES, build, folder, lr=5e-4, batch_tokens=768)

    def t5(self, folder: Path) -> dict[str, int]:
        def build() -> sl.Task:
            held_out = concatenate_datasets([self.valid, self.test])  # for their characters alone
            return sl.Translation(T5, self.train, valid=held_out, subwords=SUBWORDS, trim=True, **LANGUAGES)

        minutes = PRETRAINING_MINUTES + TUNING_MINUTES
        return train_for(minutes, build, folder, lr=2e-3, warmup=20, batch_tokens=768)

    def as_language_model(self, folder: Path) -> dict[str, float]:
        tokenizer, figures = hf.AutoTokenizer.from_pretrained(folder), {}
        for name, texts in {"Bekwel": side(self.test, "bkw"), "English": self.english}.items():
            result = sl.evaluate(folder, texts, job="causal-lm")
            figures[f"{name} bits"] = result.scores["bits_per_character"]
            figures[f"{name} tokens"] = sum(map(len, tokenizer(list(map(prepare_text, texts))).input_ids))
        return figures

    def as_translator(self, folder: Path) -> dict[str, Any]:
        references = hf.AutoTokenizer.from_pretrained(folder)(side(self.test, "bkw")).input_ids
        longest = int(1.2 * max(map(len, references)))
        result = sl.evaluate(folder, self.test, job="translation", max_new_tokens=longest, **LANGUAGES)
        scores = {"chrF++": result.scores["chrf"], "chrF++ interval": result.intervals["chrf"]}
        return scores | {"translation bits": result.scores["bits_per_character"]}


RECIPES: dict[str, Callable[[Study, Path], dict[str, int]]] = {
    "stock": lambda study, folder: study.untrained(folder, 0),
    "subwords": lambda study, folder: study.untrained(folder, SUBWORDS),
    "subwords-full": lambda study, folder: study.pretrained(folder, SUBWORDS, None),
    "stock-full": lambda study, folder: study.pretrained(folder, 0, None),
    "subwords-lora": lambda study, folder: study.pretrained(folder, SUBWORDS, 16),
    "stock-lora": lambda study, folder: study.pretrained(folder, 0, 16),
    "tuned": Study.tuned,
    "t5": Study.t5,
}
STEPS = {
    "stock": "SmolLM2-135M-Instruct as published",
    "subwords": "1. With 2,000 subwords",
    "subwords-full": "2. Pretrained for 4 minutes",
    "tuned": "3. Fine-tuned on pairs for 6 minutes",
    "t5": "t5-small, fine-tuned for 10 minutes",
}


def measure(study: Study, name: str, scores: list[str]) -> dict[str, Any]:
    folder = study.models / name
    figures: dict[str, Any] = {} if folder.exists() else RECIPES[name](study, folder)
    if name != "t5" and "text" in scores:
        figures |= study.as_language_model(folder)
    if name in STEPS and "translation" in scores:
        figures |= study.as_translator(folder)
    return figures


def report(results: dict[str, dict[str, Any]]) -> None:
    def table(titles: dict[str, str], columns: dict[str, str]) -> None:
        print("\n| Model |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
        for name, title in titles.items():
            found = results.get(name, {})
            cells = (format(found[key], style) if key in found else "" for key, style in columns.items())
            print(f"| {title} |", " | ".join(cells), "|")

    table(STEPS, {"Bekwel bits": ".2f", "translation bits": ".2f", "chrF++": ".1f", "English bits": ".2f"})
    pretraining = {name: name for name in RECIPES if name not in ("tuned", "t5")}
    table(pretraining, {"updates": ",", "Bekwel tokens": ",", "Bekwel bits": ".2f", "English bits": ".2f"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(RECIPES), help=f"report, or of: {', '.join(RECIPES)}"
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    parser.add_argument("--models", type=Path, default=Path("runs/language-model"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument(
        "--scores", nargs="*", choices=["text", "translation"], default=["text", "translation"]
    )
    chosen = parser.parse_args()

    def stored() -> dict[str, dict[str, Any]]:
        return json.loads(chosen.results.read_bytes()) if chosen.results.exists() else {}

    for each in [name for name in chosen.names if name != "report"]:
        found = measure(Study(chosen.data, chosen.models), each, chosen.scores)
        results = stored() | {each: stored().get(each, {}) | found}
        chosen.results.parent.mkdir(exist_ok=True)
        chosen.results.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    report(stored())
