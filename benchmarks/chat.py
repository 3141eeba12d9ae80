"""Time `sl.Chat` beside TRL's SFTTrainer on Alpaca, or time how preparing conversations grows.

The method is that of training.py. Each side runs in a fresh process from the same weights, with the same ids
and labels, for one pass over the same rows in updates of about the same size. The clock covers the whole
call, start-up and final save included. Padding is never counted.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqlab as sl
from seqlab.training.devices import hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH, BATCH_TOKENS, LR, WARMUP = 1024, 2048, 1e-4, 2
PEERS = {"trl-packed": "best-fit packing", "trl-grouped": "batches grouped by length"}


def peak_gb() -> float:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 1e9


def labelled_rows(task: sl.Chat) -> list[dict[str, list[int]]]:
    """The task's examples for the peer, which so pays nothing for tokenizing or labelling."""
    rows = []
    for batch in task.updates(batch_tokens=BATCH_TOKENS, seed=0, epoch=0):
        side = batch.sides["text"]
        edges = np.flatnonzero(side.arrays["position_ids"][side.real] == 0)[1:]
        ids, labels = (np.split(side.arrays[name][side.real], edges) for name in ("input_ids", "labels"))
        rows += [{"input_ids": a.tolist(), "labels": b.tolist()} for a, b in zip(ids, labels, strict=True)]
    return rows


def time_seqlab(task: sl.Chat, folder: str) -> tuple[int, int, float]:
    started = perf_counter()
    run = sl.train(task, folder, epochs=1, batch_tokens=BATCH_TOKENS, lr=LR, warmup=WARMUP)
    return int(run.history["tokens"].sum()), len(run.history), perf_counter() - started


def time_trl(task: sl.Chat, folder: str, packed: bool, parts: int) -> tuple[int, int, float]:
    from trl import SFTConfig, SFTTrainer

    rows = labelled_rows(task)
    tokens = sum(len(row["input_ids"]) for row in rows)
    rows_per_update = BATCH_TOKENS / (MAX_LENGTH if packed else tokens / len(rows))
    dataset, started = Dataset.from_list(rows), perf_counter()
    arguments = SFTConfig(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=round(rows_per_update / parts),
        gradient_accumulation_steps=parts,
        max_length=MAX_LENGTH,
        packing=packed,
        train_sampling_strategy="random" if packed else "group_by_length",
        gradient_checkpointing=False,
        bf16=hardware().native_bf16,
        use_cpu=not torch.cuda.is_available(),
        optim="adamw_torch_fused",
        learning_rate=LR,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        report_to="none",
    )
    trainer = SFTTrainer(task.model, arguments, train_dataset=dataset, processing_class=task.tokenizer)
    trainer.train()
    trainer.save_model()
    assert trainer._total_train_tokens >= tokens, "the peer has not seen every token"
    assert not task.model.is_gradient_checkpointing
    return tokens, trainer.state.global_step, perf_counter() - started


@torch.no_grad()
def validation_loss(task: sl.Chat) -> float:
    task.model.eval()
    total = count = 0
    for batch in task.validation_batches(batch_tokens=512):
        labels = int(task.counts(batch)["token"].sum())
        total += float(task.model(**batch.tensors(task.model.device), use_cache=False).loss) * labels
        count += labels
    return total / count


def measure(side: str, data: Path, rows: int, parts: int) -> dict[str, float]:
    alpaca = sl.read_conversations(data / "chat/alpaca.json")
    train, valid = alpaca.select(range(rows)), alpaca.select(range(len(alpaca) - 12, len(alpaca)))
    task = sl.Chat(MODEL, train, valid=valid, max_length=MAX_LENGTH, cache=False)
    task.report.valid = None  # neither side validates on the clock
    with TemporaryDirectory() as folder:
        if side == "seqlab":
            tokens, updates, seconds = time_seqlab(task, folder)
        else:
            tokens, updates, seconds = time_trl(task, folder, side == "trl-packed", parts)
    figures = {"real tokens": tokens, "updates": updates, "seconds": seconds}
    figures |= {"tokens a second": tokens / seconds, "peak GB": peak_gb()}
    return figures | {"validation loss": validation_loss(task)}


def in_fresh_process(*arguments: str) -> dict[str, float]:
    output = subprocess.check_output([sys.executable, *sys.argv, *arguments], text=True)
    return json.loads(output.splitlines()[-1])


def compare(peers: list[str], repeats: int) -> None:
    results: dict[str, list[dict[str, float]]] = {side: [] for side in ["seqlab", *peers]}
    for side in [*results] * repeats:
        results[side].append(in_fresh_process("--side", side))
    device = hardware()
    print(f"{device.name}, {'bf16' if device.native_bf16 else 'fp32'}; median of {repeats}")
    print(f"{'':18}{'seqlab':>12}" + "".join(f"{peer:>12}{'ratio':>7}" for peer in peers))
    for name in results["seqlab"][0]:
        ours, *theirs = (median(result[name] for result in runs) for runs in results.values())
        print(f"{name:18}{ours:12,.2f}" + "".join(f"{each:12,.2f}{ours / each:7.2f}" for each in theirs))
    print("\n".join(f"{peer}: {PEERS[peer]}" for peer in peers))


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
    return figures | {"peak GB": peak_gb(), "% full": 100 * task.report.fill}


def growth(sizes: list[int]) -> None:
    results = {size: in_fresh_process("--size", str(size)) for size in sizes}
    print(f"{'conversations':18}" + "".join(f"{size:12,}" for size in sizes))
    for name in results[sizes[0]]:
        print(f"{name:18}" + "".join(f"{results[size][name]:12,.2f}" for size in sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["training", "preparing"])
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--rows", type=int, default=100, help="of Alpaca to train on (default: 100)")
    parser.add_argument("--parts", type=int, default=2, help="forward passes in an update of TRL's")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--side", choices=["seqlab", *PEERS], help="time one side in this process")
    parser.add_argument("--size", type=int, help="prepare this many in this process")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options.side, options.data, options.rows, options.parts)))
    elif options.size:
        print(json.dumps(measure_preparing(options.data, options.size)))
    elif options.what == "training":
        compare(options.peers, options.repeats)
    else:
        growth(options.sizes)
