"""Time `sl.audit` on two large files of Multi30k's pairs, with one line gone from the middle of one."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import numpy as np
from speed.clock import peak_host_bytes

from seqlab import audit


def write_pairs(data: Path, folder: Path, size: int) -> list[Path]:
    """Pairs drawn at random, and numbered so that no two are alike."""
    paths = [folder / "pairs.en", folder / "pairs.de"]
    for path in paths:
        lines = (data / f"translation/multi30k/train{path.suffix}").read_text(encoding="utf-8").splitlines()
        with path.open("w", encoding="utf-8") as file:
            for number, row in enumerate(np.random.default_rng(0).integers(len(lines), size=size)):
                if (path.suffix, number) != (".de", size // 2):
                    print(number, lines[row], file=file)
    return paths


def main(data: Path, pairs: int) -> None:
    with TemporaryDirectory() as scratch:
        paths = write_pairs(data, Path(scratch), pairs)
        before, started, cpu = peak_host_bytes(), perf_counter(), process_time()
        report = audit(*paths)
        seconds, added = perf_counter() - started, peak_host_bytes() - before
        print(f"{pairs:,} pairs: {seconds:.0f} s, of which {process_time() - cpu:.0f} s on the CPU")
        print(f"{added / 1e6:,.0f} MB above the imports\n{report.slips}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--pairs", type=int, default=1_000_000)
    main(**vars(parser.parse_args()))
