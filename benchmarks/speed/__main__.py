"""Time every job beside its peer, and write this device's table in docs/performance.md."""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from operator import eq
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from .clock import DEVICE
from .report import PAGE, RESULTS, Figures, Runs, publish
from .rows import COMPILED, CUDNN, LEAST_CPU_SECONDS, OTHER_CHECKOUT, SEQLAB, STATIC, TABLES, TRL_TRAINER, Row
from .side import measure
from .stand_ins import write_stand_ins

# Each run is forked from a process that has only imported the libraries, which no clock would count.
_PROCESSES = multiprocessing.get_context("forkserver")
_WITH_OTHER_CHECKOUT = """
import json, pathlib, sys
checkout, table, name, side, data, scale, quick = json.loads(sys.argv[1])
sys.path.insert(0, checkout)
import seqlab
del sys.path[0]
from benchmarks.speed.side import measure
print(json.dumps(measure(table, name, side, pathlib.Path(data), scale, quick)))
"""


def _in_fresh_process(table: str, name: str, side: str, scale: float, options: argparse.Namespace) -> Figures:
    call = table, name, side, options.data, scale, options.quick
    if side == OTHER_CHECKOUT:
        orders = json.dumps([options.against, *call], default=str)
        return json.loads(subprocess.check_output([sys.executable, "-c", _WITH_OTHER_CHECKOUT, orders]))
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(measure, *call).result()


def _sides(table: str, row: Row, options: argparse.Namespace) -> list[str]:
    sides = [*row.sides, *row.extra_sides * (options.all_sides or (options.quick and table == "cpu"))]
    if options.quick:  # compiling takes minutes
        sides = [side for side in sides if side not in (COMPILED, STATIC, CUDNN)]
    return sides + [OTHER_CHECKOUT] * bool(options.against)


def _is_same_work(one: Figures, other: Figures, table: str) -> bool:
    """TRL packs a thousand examples at a time, so a GPU's long run leaves a few of them over."""
    spare = 0.01 * one["tokens"] if table == "gpu" else 0
    return one["updates"] == other["updates"] and abs(one["tokens"] - other["tokens"]) <= spare


def _measure(table: str, name: str, scale: float, options: argparse.Namespace) -> Runs:
    row, runs = TABLES[table][name], dict[str, list[Figures]]()
    first: Figures = {}
    for side in _sides(table, row, options) * options.repeats:
        try:
            figures = _in_fresh_process(table, name, side, scale, options) | {"scale": scale}
        except RuntimeError as error:
            if side not in (COMPILED, STATIC, CUDNN):
                raise
            print(f"{name}: {side} cannot run here, and is left out. {str(error)[:300]}")
            continue
        print(f"{name:21}{side:26}{figures['seconds']:7.1f} s{figures['steady']:10,.0f} tokens/s", end="")
        print(f"{figures['peak'] / 1e9:6.1f} GB", *figures["fallbacks"], flush=True)
        is_timed = table == "cpu" and not (options.quick or row.peers_from)
        if is_timed and not first and figures["seconds"] < LEAST_CPU_SECONDS:
            return _measure(table, name, scale * 1.2 * LEAST_CPU_SECONDS / figures["seconds"], options)
        first = first or dict(figures)
        if "outputs" in figures:
            figures["same"] = fmean(map(eq, figures.pop("outputs"), first["outputs"]))
        elif not _is_same_work(first, figures, table):
            work = [(each["updates"], each["tokens"]) for each in (first, figures)]
            sys.exit(f"{name}: {SEQLAB} and {side} differ in their updates or tokens: {work}")
        runs.setdefault(side, []).append(figures)
    runs.pop(OTHER_CHECKOUT, None)
    return runs


def main(table: str, options: argparse.Namespace, results: Path, page: Path) -> None:
    rows, path = TABLES[table], results / f"{table}.json"
    found = json.loads(path.read_bytes()) if path.exists() else {}
    if unknown := set(options.rows or ()) - set(rows):
        sys.exit(f"This device's table has no row {min(unknown)}. Choose from: {', '.join(rows)}.")
    for name in rows if options.rows is None else options.rows:
        lender = found.get(rows[name].peers_from)
        found[name] = _measure(table, name, lender[SEQLAB][0]["scale"] if lender else 1, options)
        lines = (f"{json.dumps(key)}: {json.dumps(found[key])}" for key in rows if key in found)
        results.mkdir(exist_ok=True)
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(publish(table, found, page))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    parser.add_argument("--rows", nargs="*", help="the other rows keep their stored figures")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--all-sides", action="store_true", help="also time the peers with their defaults")
    parser.add_argument(
        "--against", type=Path, help="another checkout of seqlab, whose times are printed too"
    )
    parser.add_argument("--quick", action="store_true", help="both tables with tiny models; nothing is kept")
    chosen = parser.parse_args()
    peers = [f"{__package__}.peers", TRL_TRAINER] if chosen.quick else []
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that looking for a GPU does not spoil the forks
    _PROCESSES.set_forkserver_preload([f"{__package__}.side", *peers])
    if chosen.quick:
        with TemporaryDirectory() as scratch:
            chosen.data = write_stand_ins(Path(scratch))
            for each in TABLES:
                main(each, chosen, chosen.data / RESULTS.name, Path(shutil.copy(PAGE, scratch)))
    else:
        main("gpu" if DEVICE.type == "cuda" else "cpu", chosen, RESULTS, PAGE)
