"""Measure one side of one row in this process, and print its figures as a last line of JSON."""

import argparse
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from seqlab.training.devices import hardware

from . import training, translating
from .jobs import Setup
from .rows import ROWS

_QUICK_SIZE, _QUICK_BATCH = 12, 1

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("side")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    row = ROWS[options.row]
    if options.quick:
        row = replace(row, size=_QUICK_SIZE, batch=_QUICK_BATCH if options.row == "chat" else 4)
    setup = Setup(options.data, row.size * options.scale, options.quick)
    if options.row == "translating":
        figures = translating.measure(row, options.side, setup)
    else:
        figures = training.measure(options.row, row, options.side, setup)
    versions = [f"{name} {version(name)}" for name in ("torch", "transformers", "trl")]
    print("\n" + json.dumps(figures | {"machine": ", ".join([hardware().name, *versions])}))
