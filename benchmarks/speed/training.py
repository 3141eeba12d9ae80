"""One side of a training row: an epoch of its sample, from the call to the saved model."""

from bisect import bisect_left
from collections import Counter
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.tracking import GeneralTracker

import seqlab as sl
from seqlab.models.isolation import isolating_arguments

from .clock import Clock, has_bf16, matmul_rate, weights_by_role
from .jobs import TASKS, Setup, examples, single_rows
from .rows import LR_WARMUP, REPLAYED, SEQLAB, Row


class _Ticker(GeneralTracker):
    """Hears of each update once it is done. A `progress` function would make the host wait for it."""

    name, requires_logging_directory, tracker = "clock", False, None

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def log(self, values: dict[str, Any], step: int | None = None, **_: Any) -> None:
        self._clock.tick(values["train/tokens"], is_done=True)


def count_updates(task: sl.Task, row: Row) -> int:
    return -(-sum(1 for _ in single_rows(task)) // row.batch)


def train_seqlab(
    task: sl.Task, folder: str, *, row: Row, updates: int, unsteady: int, **options: Any
) -> Clock:
    def is_enough(budget: int) -> bool:
        return task.count_updates(batch_tokens=budget, seed=0, epoch=0) <= updates

    budget = bisect_left(range(2**20), True, lo=1, key=is_enough)
    # The peer has one rate for all weights, so this side has too, and the losses can be compared.
    options |= {"lr": row.lr, "warmup": LR_WARMUP, "scale_embeddings": False}
    train = sl.train  # imported before the clock starts, as the peers are
    clock = Clock(task.count_updates(batch_tokens=budget, seed=0, epoch=0), unsteady)
    train(task, folder, epochs=1, batch_tokens=budget, report_to=_Ticker(clock), **options)
    return clock


@torch.no_grad()
def _validation_loss(task: sl.Task) -> float:
    """By the model's own loss, in float32."""
    total = count = 0
    for batch in task.validation_batches(batch_tokens=512):
        labels = int(task.counts(batch)["token"].sum())
        inputs = batch.tensors(task.model.device)
        if "position_ids" in inputs:  # or packed examples would see each other
            inputs |= isolating_arguments(task.model, inputs["position_ids"])
        # Accelerate leaves a trainer's model with a `forward` of its own, in mixed precision.
        total += float(type(task.model).forward(task.model.eval(), **inputs).loss) * labels
        count += labels
    return total / count


def _needed_operations(task: sl.Task) -> int:
    """Of the linear layers, at real tokens: a product forward and two backward."""
    tokens: Counter[str] = Counter()
    for row in single_rows(task):
        read = row.arrays["input_ids"].size
        tokens.update(input=read, target=row.tokens - read, labels=int(task.counts(row)["token"].sum()))
    return 6 * sum(weights * tokens[role] for role, weights in weights_by_role(task.model).items())


def measure(row: Row, side: str, setup: Setup) -> dict[str, float]:
    task = TASKS[row.job](setup)
    task.report.valid = None  # neither side validates on the clock
    run: dict[str, Any] = {"row": row, "updates": count_updates(task, row), "unsteady": setup.unsteady}
    with TemporaryDirectory() as folder:
        if side in (SEQLAB, REPLAYED):
            figures = train_seqlab(
                task, folder, **run, **{"compile": True} if side == REPLAYED else {}
            ).figures()
        else:
            from .peers import train_peer  # their imports must not count in seqlab's memory

            figures = train_peer(task, list(examples(task)), folder, side=side, **run)
    rate = matmul_rate(torch.bfloat16 if has_bf16() else torch.float32, setup.quick)
    return figures | {"operations": _needed_operations(task), "matmul": rate, "loss": _validation_loss(task)}
