"""Time denoising batches beside a plain per-row implementation, and the opening of a large token file.

Both sides read the same ids and give finished tensors, with masks, labels and decoder inputs. seqlab's clock
also covers the planning of each epoch. All of it runs on one core.
"""

import argparse
import os
import random
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoTokenizer, T5Config

import seqlab as sl
from seqlab.shards.token_files import MAGIC, TokenFile
from seqlab.shards.token_writing import write_tokens

TOKENIZER = "google-t5/t5-small"
CONFIG = T5Config(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)  # no model is run
BATCH_TOKENS, WINDOW, ROW_TOKENS = 4096, 568, 512 + 114
CASES: dict[str, dict[str, Any]] = {
    "t5": {},
    "t5, within documents": {"across_documents": False},
    "t5, geometric whole words": {"sampling": "geometric", "whole_words": True},
    "t5_prefix_lm": {"objective": "t5_prefix_lm"},
    "ul2": {"objective": "ul2"},
    "ul2, NeMo's mixture": {"objective": "ul2", "denoisers": "nemo"},
}


def plain_row(ids: list[int], sentinels: list[int], eos: int) -> tuple[list[int], list[int]]:
    noise = min(max(round(0.15 * len(ids)), 1), len(ids) - 1)
    spans = max(round(noise / 3), 1)

    def runs(total: int) -> list[int]:
        cuts = [0, *sorted(random.sample(range(1, total), spans - 1)), total]
        return [end - start for start, end in pairwise(cuts)]

    source, target, at = [], [], 0
    for sentinel, kept, hidden in zip(sentinels, runs(len(ids) - noise), runs(noise), strict=False):
        source += [*ids[at : at + kept], sentinel]
        target += [sentinel, *ids[at + kept : at + kept + hidden]]
        at += kept + hidden
    return [*source, eos], [*target, eos]


def plain_batches(file: TokenFile, tokenizer: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Google's sampling a row at a time. All its rows are full, so it is spared any padding."""
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(100)])
    starts, size = list(range(0, len(file.ids) - WINDOW, WINDOW)), BATCH_TOKENS // ROW_TOKENS
    eos, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    random.shuffle(starts)
    for first in range(0, len(starts), size):
        rows = [
            plain_row(file.ids[at : at + WINDOW].tolist(), sentinels, eos) for at in starts[first:][:size]
        ]
        yield {
            "input_ids": torch.tensor([source for source, _ in rows]),
            "attention_mask": torch.tensor([[1] * len(source) for source, _ in rows]),
            "labels": torch.tensor([target for _, target in rows]),
            "decoder_input_ids": torch.tensor([[pad, *target[:-1]] for _, target in rows]),
        }


def speed(batches: Callable[[], Iterator[dict[str, torch.Tensor]]], repeats: int) -> float:
    """Real tokens, of both sides, in a second of this process's time."""
    tokens = sum(int(each["attention_mask"].sum() + (each["labels"] >= 0).sum()) for each in batches())
    seconds = []
    for _ in range(repeats):
        started = process_time()
        for _ in batches():
            pass
        seconds.append(process_time() - started)
    return tokens / median(seconds)


def time_batches(data: Path, folder: Path, repeats: int) -> None:
    lines = [data / f"text/wikitext-2/{split}.txt" for split in ("test", "valid")]
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    file = write_tokens(lines * 2, folder / "wikitext", tokenizer=tokenizer)
    plain = speed(lambda: plain_batches(file, tokenizer), repeats)
    print(f"{'':28}{'million tokens a second':>24}{'ratio':>7}\n{'t5, plain per row':28}{plain / 1e6:24.1f}")
    for name, options in CASES.items():
        task = sl.Denoising(CONFIG, file, tokenizer=tokenizer, **options)
        ours = speed(lambda task=task: task.batches(batch_tokens=BATCH_TOKENS), repeats)
        print(f"{name:28}{ours / 1e6:24.1f}" + (f"{ours / plain:7.1f}" if name == "t5" else ""))


def write_gigabyte(prefix: Path) -> None:
    """500 million random ids, as sentences of 25 tokens in documents of 40 sentences."""
    sentences, ids = 20_000_000, np.random.default_rng(0).integers(3, 32000, 5_000_000, dtype=np.uint16)
    with prefix.with_suffix(".bin").open("wb") as file:
        for _ in range(100):
            file.write(ids.data)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(MAGIC + struct.pack("<QBQQ", 1, 8, sentences, sentences // 40 + 1))
        for array in (
            np.full(sentences, 25, "<i4"),
            np.arange(sentences) * 50,
            np.arange(0, sentences + 1, 40),
        ):
            file.write(array.data)


def time_opening(prefix: Path) -> None:
    tokenizer, process = AutoTokenizer.from_pretrained(TOKENIZER), psutil.Process()
    next(sl.Denoising(CONFIG, ["Load the code first."], tokenizer=tokenizer).batches())

    def timed(name: str, action: Callable[[], Any]) -> Any:
        before, started = process.memory_info(), perf_counter()
        result = action()
        seconds, after = perf_counter() - started, process.memory_info()
        mapped = getattr(after, "shared", 0) - getattr(before, "shared", 0)  # only Linux tells these apart
        own = after.rss - before.rss - mapped
        print(f"{name:28}{seconds:8.2f} s{own / 1e6:8.0f} MB allocated{mapped / 1e6:8.0f} MB mapped in")
        return result

    file = timed("open 1 GB", lambda: TokenFile(prefix))
    task = timed("build the task", lambda: sl.Denoising(CONFIG, file, tokenizer=tokenizer))
    batches = task.batches()
    timed("plan an epoch, first batch", lambda: next(batches))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["batches", "opening"])
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--prefix", type=Path, help="open these token files, and write none")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        if options.what == "batches":
            time_batches(options.data, Path(scratch), options.repeats)
        elif options.prefix:
            time_opening(options.prefix)
        else:
            write_gigabyte(large := Path(scratch, "large"))
            subprocess.run([sys.executable, *sys.argv, "--prefix", large], check=True)  # with a fresh heap
