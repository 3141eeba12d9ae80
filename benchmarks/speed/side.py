"""One side of one row, measured in this process."""

from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from seqlab.distributed.processes import hardware

from . import training, translating
from .jobs import Setup
from .rows import ROWS

_QUICK_SIZE, _QUICK_BATCH = 12, 4


def measure(name: str, side: str, data: Path, scale: int = 1, quick: bool = False) -> dict[str, Any]:
    row = ROWS[name]
    if quick:
        row = replace(row, size=_QUICK_SIZE, batch=min(row.batch, _QUICK_BATCH))
    setup = Setup(data, row.size * scale, quick)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # both sides draw their progress bars
        if name == "translating":
            figures = translating.measure(row, side, setup)
        else:
            figures = training.measure(name, row, side, setup)
    device = hardware()
    versions = [f"{package} {version(package)}" for package in ("torch", "transformers", "trl")]
    name = device.name.replace("CPU", torch.cpu.get_capabilities()["cpu_name"])
    return figures | {"machine": ", ".join([name, "bf16" if device.native_bf16 else "fp32", *versions])}
