"""`sl.estimate` beside measured peaks on a CPU, or with --sizes the manual's table for a GPU."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers as hf
from large import SHAPES, SMOL, in_fresh_process, watching_memory

import seqlab as sl
from seqlab.models.precision import Hardware
from seqlab.training.config import TrainConfig
from seqlab.training.needs import needs
from seqlab.training.settings import resolve

_BF16, _FP32 = {"precision": "bf16"}, {"precision": "fp32"}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("t5-small", _FP32),
    ("t5-small", _BF16),
    ("t5-small", _BF16 | {"lora": 16}),
    ("bert-base", _FP32),
    ("bert-base", _BF16 | {"optimizer": "adamw-8bit"}),
    ("SmolLM2", _BF16),
    ("SmolLM2", _FP32 | {"gradient_checkpointing": True}),
    ("SmolLM2", _BF16 | {"lora": 16}),
    ("SmolLM2", _BF16 | {"lora": 16, "quantize": "4bit"}),
]


def _task(model: str, data: Path) -> sl.Task:
    if model == "t5-small":
        pairs = sl.read_parallel(data / "translation/mafand-en-yor/dev.json", src_lang="en", tgt_lang="yor")
        return sl.Translation("google-t5/t5-small", pairs, src_lang="en", tgt_lang="yor")
    if model == "bert-base":
        return sl.MaskedLM(
            "google-bert/bert-base-uncased", data / "text/wikitext-2/valid.txt", max_length=256
        )
    return sl.Chat(SMOL, data / "chat/alpaca.json", max_length=1024)


def _compared(model: str, options: dict[str, Any], data: Path) -> str:
    task, call = _task(model, data), options | {"steps": 3, "batch_tokens": 1024}
    expected = sl.estimate(task, **call).host
    with TemporaryDirectory() as folder, watching_memory() as peaks:
        sl.train(task, folder, **call)
    sizes = f"{expected / 1e9:.2f} GB for {peaks['private'] / 1e9:.2f}"
    return f"{model}, {options}: {sizes}, {expected / peaks['private'] - 1:+.0%}"


_NLLB = {"vocab_size": 256206, "d_model": 1024}
_DEEP = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 24), ("ffn_dim", 8192))
}
_LLAMA_3B = SHAPES["1.2B"] | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24}
MODELS = {
    "NLLB, 600M": hf.M2M100Config(**_NLLB),
    "Llama, 1.2B": hf.LlamaConfig(**SHAPES["1.2B"]),
    "NLLB, 1.3B": hf.M2M100Config(**_NLLB | _DEEP),
    "Llama, 3B": hf.LlamaConfig(**_LLAMA_3B),
    "Llama, 8B": hf.LlamaConfig(**SHAPES["8B"]),
}
WAYS: dict[str, dict[str, Any]] = {
    "Full": {},
    "8-bit AdamW": {"optimizer": "adamw-8bit"},
    "LoRA": {"lora": 16},
    "QLoRA": {"lora": 16, "quantize": "4bit"},
}


def print_sizes(data: Path) -> None:
    tasks, gpu = {True: _task("t5-small", data), False: _task("SmolLM2", data)}, Hardware("cuda", "", 0, True)
    print("| GB on the GPU / on the disk |", " | ".join(WAYS), "|\n" + "|---" * (1 + len(WAYS)) + "|")
    call = {
        "steps": 10_000,
        "batch_tokens": 4096,
        "micro_batch_tokens": 4096,
        "lr": 1.0,
        "scale_embeddings": False,
    }
    for name, config in MODELS.items():
        task, cells = tasks[config.is_encoder_decoder], []
        with torch.device("meta"):
            kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
            task.model = kind.from_config(
                config, dtype=torch.float32 if config.is_encoder_decoder else torch.bfloat16
            )
        task.report.valid = task.report
        for options in WAYS.values():
            need = needs(task, resolve(task, TrainConfig(**call, **_BF16, **options)), gpu)
            cells.append(f"{need.device / 1e9:.0f} / {need.disk / 1e9:.0f}")
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    parser.add_argument("--sizes", action="store_true")
    chosen = parser.parse_args()
    if chosen.sizes:
        print_sizes(chosen.data)
    for case in [] if chosen.sizes else CASES:
        print(in_fresh_process(_compared, *case, chosen.data), flush=True)
