"""Time the shard loaders beside transformers' collator, and show how time and memory grow with the corpus.

Everything runs on one core. Each size has a fresh process, whose clock starts after the imports.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from seqlab.compat import get_bert_pretrain_data_loader
from seqlab.shards.loader import ShardLoader
from seqlab.shards.writing import write_shards

TOKENIZER, BATCH, PASSES, REPEATS, PEER_ROWS = "google-bert/bert-base-uncased", 64, 5, 3, 12_800
LDDL_COLUMNS = ["A", "B", "is_random_next", "num_tokens"]


def articles(data: Path) -> str:
    """WikiText-2's validation and test articles and the Wikipedia sample, one on each line."""
    wikitext = "".join(
        (data / f"text/wikitext-2/{split}.txt").read_text("utf-8") for split in ("valid", "test")
    )
    texts = re.split(r"\n = [^=].* = \n \n", wikitext)
    texts += (data / "text/wikipedia/articles.txt").read_text("utf-8").splitlines()
    return "".join(" ".join(text.split()) + "\n" for text in texts if text.strip())


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def count_rows(batches) -> int:
    return sum(len(torch.as_tensor(batch["labels"])) for batch in batches)


def one_step(step: str, folder: Path) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    before, started = peak_megabytes(), perf_counter()
    if step == "prepare":
        write_shards(
            folder / "text.txt", folder / "ids", tokenizer=tokenizer, passes=PASSES, shards=4, workers=1
        )
    else:
        count_rows(ShardLoader(folder / "ids", tokenizer=tokenizer, batch_size=BATCH))
    return {"seconds": perf_counter() - started, "before": before, "peak": peak_megabytes()}


def growth(scratch: Path, text: str) -> None:
    print("| Step | Corpus | Seconds | Peak MB | MB after imports |\n|---|---|---|---|---|")
    for step in ("prepare", "load"):
        for times in (1, 10):
            (folder := scratch / str(times)).mkdir(exist_ok=True)
            with (folder / "text.txt").open("w", encoding="utf-8") as file:
                file.writelines([text] * times)
            command = [sys.executable, __file__, "--step", step, "--folder", str(folder)]
            took = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            size = (folder / "text.txt").stat().st_size / 1e6
            print("| {} | {:.1f} MB | {seconds:.2f} | {peak:.0f} | {before:.0f} |".format(step, size, **took))


def speed(scratch: Path) -> None:
    tokenizer, by_ids, by_text = (
        AutoTokenizer.from_pretrained(TOKENIZER),
        scratch / "10/ids",
        scratch / "text",
    )
    by_text.mkdir()
    for path in sorted(by_ids.glob("*.parquet"))[:2]:
        pq.write_table(pq.read_table(path, columns=LDDL_COLUMNS), by_text / path.name)
    stored = next(pq.ParquetFile(by_ids / "shard-0.parquet").iter_batches(PEER_ROWS)).to_pylist()
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    ids = [[cls, *row["A_ids"], sep, *row["B_ids"], sep] for row in stored]
    forms = {
        "lists of ids": [{"input_ids": row} for row in ids],
        "with special_tokens_mask": [
            {"input_ids": row, "special_tokens_mask": [int(each in (cls, sep)) for each in row]}
            for row in ids
        ],
        "bare tensors, giving no attention mask": [torch.tensor(row) for row in ids],
    }
    collate = DataCollatorForLanguageModeling(tokenizer)

    def collated(rows):
        return (collate(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))

    native = partial(ShardLoader, tokenizer=tokenizer, batch_size=BATCH)
    compat = get_bert_pretrain_data_loader(
        by_text, vocab_file=TOKENIZER, data_loader_kwargs={"batch_size": BATCH}
    )
    loaders = {f"transformers' collator, {name}": partial(collated, rows) for name, rows in forms.items()} | {
        "ShardLoader, LDDL's text columns": partial(native, by_text),
        "ShardLoader, stored ids": lambda: islice(native(by_ids), len(compat)),
        "compat loader, LDDL's text columns": lambda: compat,
    }
    rates = {name: [] for name in loaders}
    for _ in range(REPEATS):
        for name, batches in loaders.items():
            started = perf_counter()
            rates[name].append(count_rows(batches()) / (perf_counter() - started))
    print(
        f"\nBatches of {BATCH} rows of {np.mean(list(map(len, ids))):.0f} tokens; median of {REPEATS} runs.\n"
    )
    print("| Loader | Rows a second | Ratio |\n|---|---|---|")
    peer = median(next(iter(rates.values())))
    for name, each in rates.items():
        print(f"| {name} | {median(each):,.0f} | {median(each) / peer:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("SEQLAB_DATA"), help="the folder of corpora"
    )
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    if arguments.step:
        print(json.dumps(one_step(arguments.step, arguments.folder)))
    elif arguments.data is None:
        parser.error("give --data, or set SEQLAB_DATA")
    else:
        with TemporaryDirectory() as scratch:
            growth(Path(scratch), articles(arguments.data))
            speed(Path(scratch))


if __name__ == "__main__":
    main()
