"""Time how reading and preparing conversations grows with their number, each size in a fresh process."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from speed.clock import peak_host_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqlab as sl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 1024


def in_fresh_process(*arguments: str) -> dict[str, float]:
    output = subprocess.check_output([sys.executable, *sys.argv, *arguments], text=True)
    return json.loads(output.splitlines()[-1])


def measure_preparing(data: Path, size: int) -> dict[str, float]:
    """Read and prepare Alpaca's rows, numbered so that no two are alike, and then do so again."""
    alpaca = json.loads((data / "chat/alpaca.json").read_bytes())
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    with TemporaryDirectory() as folder:
        os.environ["SEQLAB_CACHE"], path = folder, Path(folder, "rows.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for number in range(size):
                row = alpaca[number % len(alpaca)]
                print(json.dumps(row | {"instruction": f"{number}. {row['instruction']}"}), file=file)
        clock = [perf_counter()]
        conversations = sl.read_conversations(path)
        for _ in range(2):
            clock.append(perf_counter())
            task = sl.Chat(model, conversations, tokenizer=tokenizer, max_length=MAX_LENGTH)
        reading, preparing, again = np.diff([*clock, perf_counter()]).tolist()
    figures = {"reading s": reading, "preparing s": preparing, "from cache s": again}
    return figures | {"peak GB": peak_host_bytes() / 1e9, "% full": 100 * task.report.fill}


def growth(sizes: list[int]) -> None:
    results = {size: in_fresh_process("--size", str(size)) for size in sizes}
    print(f"{'conversations':18}" + "".join(f"{size:12,}" for size in sizes))
    for name in results[sizes[0]]:
        print(f"{name:18}" + "".join(f"{results[size][name]:12,.2f}" for size in sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--size", type=int, help="prepare this many in this process")
    options = parser.parse_args()
    if options.size:
        print(json.dumps(measure_preparing(options.data, options.size)))
    else:
        growth(options.sizes)
