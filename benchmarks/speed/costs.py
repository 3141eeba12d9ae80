"""Where the time of seqlab's side of a training row goes: `python -m benchmarks.speed.costs ROW`."""

import argparse
import os
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import profile

from .jobs import TASKS, Setup
from .rows import CPU_ROWS
from .training import count_updates, train_seqlab

_KINDS = {
    "matrix multiplies": ("mm", "addmm", "bmm", "baddbmm"),
    "casts and copies": ("copy_", "_to_copy", "cat"),
    "clipping and AdamW": ("_fused_adamw_", "linalg_vector_norm", "_foreach_norm", "_foreach_mul_"),
}
_KIND_OF = {f"aten::{name}": kind for kind, names in _KINDS.items() for name in names}


def main(name: str, data: Path, operators: int) -> None:
    torch.manual_seed(0)
    row = CPU_ROWS[name]
    task = TASKS[row.job](Setup(data, row.size // 2, quick=False, offline=False, unsteady=1))
    task.report.valid = None
    with TemporaryDirectory() as folder, profile() as profiler:
        figures = train_seqlab(task, folder, row=row, updates=count_updates(task, row), unsteady=1).figures()
    print(name, *(f"{part} {figures[part]:.1f} s" for part in ("seconds", "start", "saving")), sep=", ")
    times = Counter({each.key: each.self_cpu_time_total for each in profiler.key_averages()})
    kinds: Counter[str] = Counter()
    for key, time in times.items():
        kinds[_KIND_OF.get(key, "the rest")] += time
    for key, time in [*kinds.most_common(), *times.most_common(operators)]:
        print(f"{time / times.total():6.1%} {key}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[name for name, row in CPU_ROWS.items() if row.job in TASKS])
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    parser.add_argument("--operators", type=int, default=10, help="how many of the dearest to list")
    main(**vars(parser.parse_args()))
