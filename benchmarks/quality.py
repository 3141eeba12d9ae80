"""Quality against wall time in a new language: the usual recipe beside seqlab's, with t5-small.

choose: short runs that pick the usual recipe's rate and seqlab's vocabulary, on the validation split.
compare: both recipes for the same time, side by side on a core each. report: the table and the plot.

A run's clock covers mending the tokenizer, tokenizing and training, and stops while the model is measured.
On both sides the rate warms up for 20 updates, and falls in a line to 0 as the time runs out.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import pandas as pd
import torch
import transformers as hf
from datasets import Dataset, concatenate_datasets

import seqlab as sl
from seqlab.display.plots import label, new_plot
from seqlab.distributed.processes import hardware
from seqlab.text.preparation import prepare_text

MODEL, WARMUP = "google-t5/t5-small", 20
LANGUAGES = {"yor": "Yoruba", "bkw": "Bekwel"}
RATES, SUBWORDS = (1e-3, 3e-3, 1e-2), (0, 500, 2000)
MEASURED_AT = (1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 1 / 2, 3 / 4, 1)  # shares of the time
SAMPLE, LONGEST = 128, 200  # the rows of a split that are measured, and the characters in their targets


def splits(language: str, data: Path) -> list[Dataset]:
    """The training corpus, and samples of the validation and test splits."""
    sides, folder = {"src_lang": "en", "tgt_lang": language}, data / "translation"
    if language == "yor":
        files = (folder / f"mafand-en-yor/{name}.json" for name in ("train", "dev", "test"))
        train, *held = (sl.read_parallel(path, **sides) for path in files)
    else:
        verses = sl.read_parallel(folder / "ebible/engwebp.txt", folder / "ebible/bkw.txt", **sides)
        verses = verses.filter(lambda row: all(row["translation"].values()))
        train, *held = sl.split(verses, valid=400, test=400).values()
    short = (each.filter(lambda row: 0 < len(row["translation"][language]) <= LONGEST) for each in held)
    return [train, *(each.shuffle(seed=0).select(range(SAMPLE)) for each in short)]


@torch.no_grad()
def measure(task: sl.Translation, language: str, rows: Dataset, translate: bool) -> dict[str, float]:
    pairs = sorted(
        ((prepare_text(row["en"]), prepare_text(row[language])) for row in rows["translation"]),
        key=lambda pair: len(pair[1]),
    )
    model, nats, longest = task.model.eval(), 0.0, 0
    with torch.autocast(model.device.type, torch.bfloat16, enabled=hardware().native_bf16):
        for start in range(0, len(pairs), 8):
            sources, targets = zip(*pairs[start : start + 8], strict=True)
            texts = [f"translate en to {language}: {source}" for source in sources]
            batch = task.tokenizer(texts, text_target=list(targets), padding=True, return_tensors="pt")
            batch["labels"][batch["labels"] == task.tokenizer.pad_token_id] = -100
            nats += float(model(**batch.to(model.device)).loss) * int((batch["labels"] >= 0).sum())
            longest = max(longest, batch["labels"].shape[1])
        sources, targets = zip(*pairs, strict=True)
        figures = {"bits": nats / math.log(2) / sum(map(len, targets))}
        if translate:
            translator = sl.Translator(model, tokenizer=task.tokenizer)
            written = translator.translate(sources, max_new_tokens=int(1.2 * longest))
            figures["chrf"] = sl.translation_scores(written, list(targets))["chrf"]
    return figures


class Trial:
    """One recipe's run. It keeps the clock, gives the rate, and prints each measurement as JSON."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.due = options, list(MEASURED_AT if options.final else [1])
        train, self.valid, self.test = splits(options.language, options.data)
        self.model = hf.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
        self.started = perf_counter()
        self.task = sl.Translation(
            self.model,
            train,
            src_lang="en",
            tgt_lang=options.language,
            valid=concatenate_datasets([self.valid, self.test]),  # for their characters alone
            subwords=options.subwords,
            trim=options.side == "seqlab",
        )
        self.task.report.valid = None

    @property
    def minutes(self) -> float:
        return (perf_counter() - self.started) / 60

    def rate(self, step: int) -> float:
        return self.options.lr * min(1, (step + 1) / WARMUP) * max(0, 1 - self.minutes / self.options.minutes)

    def is_over_after(self, updates: int) -> bool:
        options, paused = self.options, perf_counter()
        if self.minutes >= self.due[0] * options.minutes:
            share = self.due.pop(0)
            row = {name: getattr(options, name) for name in ("language", "side", "lr", "subwords", "final")}
            row |= {"share": share, "minutes": self.minutes, "updates": updates}
            measured = {"valid": measure(self.task, options.language, self.valid, translate=share == 1)}
            if options.final and share in (1 / 4, 1):
                measured["test"] = measure(self.task, options.language, self.test, translate=True)
            row |= {
                f"{split} {name}": value for split, each in measured.items() for name, value in each.items()
            }
            print(json.dumps(row), flush=True)
            self.started += perf_counter() - paused
        return not self.due


def train_seqlab(trial: Trial, folder: str) -> None:
    def progress(row: dict[str, Any]) -> None:
        if trial.is_over_after(row["step"]):
            raise KeyboardInterrupt

    sl.train(trial.task, folder, steps=100_000, batch_tokens=768, schedule=trial.rate, progress=progress)


def train_usual(trial: Trial, folder: str) -> None:
    class Clock(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = trial.is_over_after(state.global_step)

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
        remove_unused_columns=False,  # or the lengths of whole rows are lost before they are grouped by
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
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, trial.rate)),
        callbacks=[Clock()],
    ).train()


def launch(options: argparse.Namespace, trials: list[dict[str, Any]]) -> None:
    """Run each trial in a fresh process with one thread, and add its lines to the results."""

    def run(trial: dict[str, Any]) -> None:
        flags = [f"--{name}={value}" for name, value in (trial | {"data": options.data}).items()]
        command = [sys.executable, __file__, "trial", *flags, *["--final"] * (options.what == "compare")]
        output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        with options.results.open("a") as file:
            file.writelines(line + "\n" for line in output.splitlines() if line.startswith('{"language"'))

    with ThreadPoolExecutor(options.at_once) as pool:
        list(pool.map(run, trials))


def choose(options: argparse.Namespace) -> None:
    recipes = [{"side": "seqlab", "subwords": number} for number in SUBWORDS]
    recipes += [{"side": "usual", "lr": rate} for rate in RATES]
    common = [{"language": each, "minutes": options.minutes or 2.5} for each in options.languages]
    launch(options, [each | recipe for each in common for recipe in recipes])


def compare(options: argparse.Namespace) -> None:
    tried = pd.read_json(options.results, lines=True).query("not final and side == 'usual'")
    for language in options.languages:
        best = tried[tried["language"] == language].nsmallest(1, "valid bits")["lr"].item()
        recipes = [{"side": "usual", "lr": best}, {"side": "seqlab", "subwords": options.subwords}]
        launch(options, [{"language": language, "minutes": options.minutes or 30} | each for each in recipes])


def report(options: argparse.Namespace) -> None:
    results = pd.read_json(options.results, lines=True)
    print(results.round(3).to_string(index=False, na_rep=""))
    by_language = results.query("final").groupby("language", sort=False)
    plot, panels = new_plot(len(by_language), width=4.5 * len(by_language), height=3)
    for axes, (language, rows) in zip(panels, by_language, strict=True):
        usual, ours = (rows[rows["side"] == side] for side in ("usual", "seqlab"))
        goal = usual["valid bits"].iloc[-1]
        reached = ours.loc[ours["valid bits"] <= goal, "minutes"].min()
        print(f"{LANGUAGES[language]}: seqlab beats the usual {goal:.3f} bits by minute {reached:.1f}")
        for name, each in (("seqlab", ours), ("usual", usual)):
            shown = f"{name}: test chrF++ {each['test chrf'].iloc[-1]:.1f} at the end"
            axes.plot(each["minutes"], each["valid bits"], marker="o", markersize=3, label=shown)
        axes.axhline(goal, color="grey", linewidth=0.7)
        label(
            axes,
            title=f"English to {LANGUAGES[language]}",
            x="minutes",
            y="validation bits a character",
            legend=True,
        )
    options.plot.write_bytes(plot.png())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["choose", "compare", "report", "trial"])
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--results", type=Path, default="quality.jsonl")
    parser.add_argument("--plot", type=Path, default="docs/images/quality.png")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=list(LANGUAGES))
    parser.add_argument("--minutes", type=float, help="of a run (default: 2.5 to choose, 30 to compare)")
    parser.add_argument("--at-once", type=int, default=2, help="runs side by side")
    parser.add_argument("--subwords", type=int, default=0)
    one = parser.add_argument_group("one trial")
    one.add_argument("--side", choices=["seqlab", "usual"])
    one.add_argument("--language", choices=LANGUAGES)
    one.add_argument("--lr", type=float, default=2e-3, help="default: seqlab's own for t5-small")
    one.add_argument("--final", action="store_true", help="measure along the way, and on the test split")
    arguments = parser.parse_args()
    if arguments.what == "trial":
        with TemporaryDirectory() as scratch:
            (train_seqlab if arguments.side == "seqlab" else train_usual)(Trial(arguments), scratch)
    else:
        {"choose": choose, "compare": compare, "report": report}[arguments.what](arguments)
