"""One side of a training row: an epoch of its sample, from the call to the saved model."""

from bisect import bisect_left
from collections import Counter
from tempfile import TemporaryDirectory

import torch

import seqlab as sl
from seqlab.distributed.processes import hardware
from seqlab.training.loop import train

from .clock import Clock, matmul_rate, weights_by_role
from .jobs import TASKS, Setup, examples, single_rows
from .rows import SEQLAB, WARMUP, Row


def count_updates(task: sl.Task, row: Row) -> int:
    return -(-sum(1 for _ in single_rows(task)) // row.batch)


def train_seqlab(task: sl.Task, folder: str, *, row: Row, updates: int) -> Clock:
    def is_enough(budget: int) -> bool:
        return task.count_updates(batch_tokens=budget, seed=0, epoch=0) <= updates

    budget, clock = bisect_left(range(2**20), True, lo=1, key=is_enough), Clock()
    # The peer has one rate for all weights, so this side has too, and the losses can be compared.
    rates = {"lr": row.lr, "warmup": WARMUP, "scale_embeddings": False}
    train(
        task, folder, epochs=1, batch_tokens=budget, progress=lambda each: clock.tick(each["tokens"]), **rates
    )
    return clock


@torch.no_grad()
def _validation_loss(task: sl.Task) -> float:
    """By the model's own loss, in float32."""
    total = count = 0
    for batch in task.validation_batches(batch_tokens=512):
        labels = int(task.counts(batch)["token"].sum())
        inputs = batch.tensors(task.model.device)
        if isinstance(task, sl.Chat):  # or packed conversations would see each other
            inputs = task._isolated(inputs)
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


def measure(name: str, row: Row, side: str, setup: Setup) -> dict[str, float]:
    torch.manual_seed(0)
    task = TASKS[name](setup)
    task.report.valid = None  # neither side validates on the clock
    updates = count_updates(task, row)
    with TemporaryDirectory() as folder:
        if side == SEQLAB:
            figures = train_seqlab(task, folder, row=row, updates=updates).figures()
        else:
            from .peers import train_peer  # their imports must not count in seqlab's memory

            figures = train_peer(task, list(examples(task)), folder, row=row, side=side, updates=updates)
    rate = matmul_rate(torch.bfloat16 if hardware().native_bf16 else torch.float32, setup.quick)
    return figures | {"operations": _needed_operations(task), "matmul": rate, "loss": _validation_loss(task)}
