"""One side of one row, measured in this process."""

from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from . import training, translating
from .clock import DEVICE, has_bf16
from .jobs import Setup
from .rows import CUDNN, DEFAULTS, OTHER_CHECKOUT, REPLAYED, SEQLAB, TABLES, UNSTEADY_UPDATES

_QUICK_SIZE, _QUICK_BATCH = 12, 4


def machine() -> str:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else cpu
    versions = [f"{package} {version(package)}" for package in ("torch", "transformers", "trl")]
    return ", ".join([name, "bf16" if has_bf16() else "fp32", *versions])


def measure(table: str, name: str, side: str, data: Path, scale: float, quick: bool) -> dict[str, Any]:
    row, side = TABLES[table][name], SEQLAB if side == OTHER_CHECKOUT else side
    if quick:
        row = replace(
            row, size=_QUICK_SIZE, batch=1 if row.peer == "TRL" or row.job == "causal" else _QUICK_BATCH
        )
    if side not in (SEQLAB, REPLAYED, DEFAULTS):
        torch.backends.cuda.enable_cudnn_sdp(side == CUDNN)
    unsteady = 1 if quick else UNSTEADY_UPDATES[table]
    setup = Setup(data, round(row.size * scale), quick, offline=table == "gpu", unsteady=unsteady)
    torch.manual_seed(0)
    with redirect_stdout(StringIO()), redirect_stderr(said := StringIO()):  # both sides draw progress bars
        figures = (translating if row.peer == "generate" else training).measure(row, side, setup)
    fallbacks = [
        line for line in said.getvalue().splitlines() if " not used" in line or "Going on with" in line
    ]
    return figures | {"machine": machine(), "fallbacks": fallbacks}
