"""Time every job beside its peer, and write the table and the chart of docs/performance.md."""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from operator import eq
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from .report import PAGE, RESULTS, Figures, Runs, publish
from .rows import ROWS, SEQLAB, TRL_TRAINER, Row
from .side import measure
from .stand_ins import write_stand_ins

# Each run is forked from a process that has only imported the libraries, which no clock would count.
_PROCESSES = multiprocessing.get_context("forkserver")


def _in_fresh_process(name: str, side: str, options: argparse.Namespace) -> Figures:
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(measure, name, side, options.data, options.scale, options.quick).result()


def _measure(name: str, row: Row, options: argparse.Namespace) -> Runs:
    runs: Runs = {side: [] for side in row.sides}
    first: Figures = {}
    for side in row.sides * (1 if options.quick else options.repeats):
        figures = _in_fresh_process(name, side, options)
        first = first or dict(figures)
        if "outputs" in figures:
            figures["same"] = fmean(map(eq, figures.pop("outputs"), first["outputs"]))
        elif len(work := {(each["updates"], each["tokens"]) for each in (first, figures)}) > 1:
            sys.exit(f"{name}: {side} and {row.sides[0]} differ in their updates or tokens: {work}")
        runs[side].append(figures)
        print(f"{name:14}{side:10}{figures['seconds']:7.1f} s{figures['peak'] / 1e9:6.1f} GB", flush=True)
    return runs


def main(options: argparse.Namespace, results: Path, page: Path) -> None:
    table = json.loads(results.read_bytes()) if results.exists() else {}
    for name in options.rows:
        runs = _measure(name, ROWS[name], options)
        machine = runs[ROWS[name].sides[0]][0]["machine"]
        if stale := [key for key, row in table.items() if row[SEQLAB][0]["machine"] != machine]:
            print(f"Dropping the rows of another machine or other versions: {', '.join(stale)}")
        table = {key: row for key, row in table.items() if key not in stale} | {name: runs}
        lines = (f"{json.dumps(key)}: {json.dumps(table[key])}" for key in ROWS if key in table)
        results.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(publish(table, page))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    parser.add_argument(
        "--rows",
        nargs="*",
        choices=ROWS,
        default=list(ROWS),
        help="the rest stay, if they are this machine's",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="times as much data, as a GPU wants")
    parser.add_argument("--quick", action="store_true", help="tiny models, and nothing is kept")
    chosen = parser.parse_args()
    peers = [f"{__package__}.peers", TRL_TRAINER] if chosen.quick else []
    _PROCESSES.set_forkserver_preload([f"{__package__}.side", *peers])
    if chosen.quick:
        with TemporaryDirectory() as scratch:
            chosen.data = write_stand_ins(Path(scratch))
            main(chosen, chosen.data / RESULTS.name, Path(shutil.copy(PAGE, scratch)))
    else:
        main(chosen, RESULTS, PAGE)
