"""Time `sl.train` beside a tuned transformers Trainer, each in a fresh process.

Both sides start from the same weights, draw on the same ids and make the same number of updates, of the
same mean size. The clock covers the whole call, start-up and final save included. Padding is never counted.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from training_jobs import JOBS, Job

from seqlab.training.contract import Task
from seqlab.training.devices import hardware
from seqlab.training.loop import train

# Trainer groups rows by the length of their source, unless it is given a column of lengths.
PEERS = {"trainer": "grouped by its own rule", "trainer+": "grouped by the length of the whole row"}
WARMUP = 5


def corpus_rows(job: Job, task: Task) -> list[dict[str, Any]]:
    """The task's rows for the peer, each with its real tokens on all sides."""
    batches = task.updates(batch_tokens=4096, seed=0, epoch=0)
    singles = (batch.take(np.array([row])) for batch in batches for row in range(len(batch)))
    return [job.peer_row(single) | {"tokens": single.tokens} for single in singles]


def time_seqlab(job: Job, task: Task, folder: str, updates: int) -> tuple[int, float]:
    batches = list(task.updates(batch_tokens=4096, seed=0, epoch=0))
    tokens, rows = sum(batch.tokens for batch in batches), sum(map(len, batches))
    budget = round(tokens / rows * (job.rows_per_update + 0.5))  # an update falls half a row short of it
    del batches
    started = perf_counter()
    # The peer has one rate for all weights, so this side has too, and the losses can be compared.
    run = train(
        task, folder, steps=updates, batch_tokens=budget, lr=job.lr, warmup=WARMUP, scale_embeddings=False
    )
    return int(run.history["tokens"].sum()), perf_counter() - started


def time_trainer(job: Job, task: Task, folder: str, updates: int, by_whole_row: bool) -> tuple[int, float]:
    rows, collate, sizes = Dataset.from_list(corpus_rows(job, task)), job.peer_collator(task), []

    def counting_collator(features: list[dict[str, Any]]) -> Any:
        sizes.append(sum(row.pop("tokens") for row in features))
        return collate(features)

    started = perf_counter()
    arguments = job.arguments(
        folder,
        max_steps=updates,
        per_device_train_batch_size=job.rows_per_update,
        learning_rate=job.lr,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        train_sampling_strategy="group_by_length",
        length_column_name="tokens" if by_whole_row else "length",
        bf16=hardware().native_bf16,
        use_cpu=not torch.cuda.is_available(),
        optim="adamw_torch_fused",
        remove_unused_columns=False,
        report_to="none",
    )
    trainer = job.trainer(task.model, arguments, counting_collator, rows, processing_class=task.tokenizer)
    trainer.train()
    trainer.save_model()
    return sum(sizes[:updates]), perf_counter() - started  # the loader reads one batch ahead


@torch.no_grad()
def validation_loss(task: Task) -> float:
    task.model.eval()
    total = count = 0
    for batch in task.validation_batches(batch_tokens=1024):
        labels = int(task.counts(batch)["token"].sum())
        total += float(task.model(**batch.tensors(task.model.device)).loss) * labels
        count += labels
    return total / count


def measure(job: Job, side: str, data: Path, updates: int) -> dict[str, float]:
    task = job.task(data)
    task.report.valid = None  # neither side validates on the clock
    # Trainer sorts up to 50 batches at a time, longest first. Part of such a group would be a biased sample.
    rows = sum(map(len, task.updates(batch_tokens=4096, seed=0, epoch=0)))
    group = max(1, min(50, rows // (4 * job.rows_per_update)))
    updates = max(1, round(updates / group)) * group
    with TemporaryDirectory() as folder:
        if side == "seqlab":
            tokens, seconds = time_seqlab(job, task, folder, updates)
        else:
            tokens, seconds = time_trainer(job, task, folder, updates, by_whole_row=side == "trainer+")
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    figures = {
        "updates": updates,
        "real tokens": tokens,
        "seconds": seconds,
        "tokens a second": tokens / seconds,
    }
    return figures | {"peak GB": peak / 1e9, "validation loss": validation_loss(task)}


def compare(peers: list[str], repeats: int) -> None:
    sides = ["seqlab", *peers]
    results: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for side in sides * repeats:
        output = subprocess.check_output([sys.executable, *sys.argv, "--side", side], text=True)
        results[side].append(json.loads(output.splitlines()[-1]))
    device = hardware()
    print(f"{device.name}, {'bf16' if device.native_bf16 else 'fp32'}; median of {repeats}")
    print(f"{'':18}{'seqlab':>12}" + "".join(f"{peer:>12}{'ratio':>7}" for peer in peers))
    for name in results["seqlab"][0]:
        ours, *theirs = (median(result[name] for result in results[side]) for side in sides)
        print(
            f"{name:18}{ours:12,.2f}" + "".join(f"{figure:12,.2f}{ours / figure:7.2f}" for figure in theirs)
        )
    print("\n".join(f"{peer}: {PEERS[peer]}" for peer in peers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--updates", type=int, default=50, help="rounded to Trainer's groups (default: 50)")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--side", choices=["seqlab", *PEERS], help="time one side in this process")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(JOBS[options.job], options.side, options.data, options.updates)))
    else:
        compare(list(PEERS) if JOBS[options.job].has_two_sides else ["trainer"], options.repeats)
