"""Peak private memory of LoRA on large checkpoints, from the files to the saved model, and QLoRA's loss."""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from time import perf_counter
from typing import Any

import peft
import torch
import transformers as hf
import trl
from datasets import Dataset

import seqlab as sl
from seqlab.models.shard_saving import save_in_shards

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256}
SHAPES = {
    "1.2B": _LLAMA
    | {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192, "tie_word_embeddings": True},
    "8B": _LLAMA | {"intermediate_size": 14336},
}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def write_checkpoint(shape: str, folder: Path) -> int:
    """Save random bf16 weights with SmolLM2's tokenizer, and give their size."""
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SHAPES[shape]), dtype=torch.bfloat16)
    drawn = (0.02 * torch.randn(2**24 + 1)).bfloat16()  # repeated, as drawing billions takes minutes

    def values(like: torch.Tensor) -> torch.Tensor:
        repeated = drawn.roll(int(torch.randint(len(drawn), ()))).repeat(like.numel() // len(drawn) + 1)
        return repeated[: like.numel()].view(like.shape) if like.ndim > 1 else drawn.new_ones(like.shape)

    folder.mkdir()
    save_in_shards(
        model, ((name, values(each)) for name, each in model.named_parameters()), folder, torch.bfloat16
    )
    hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return 2 * model.num_parameters()


def _memory() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    sizes = {words[0]: 1024 * int(words[1]) for words in lines if words[-1] == "kB"}
    return {"private": sizes["RssAnon:"], "resident": sizes["VmRSS:"]}


@contextmanager
def watching_memory() -> Iterator[dict[str, int]]:
    """The peaks within the block, above its start, sampled every 2 ms. "resident" counts mapped files too."""
    start, peaks, done = _memory(), {"private": 0, "resident": 0}, Event()

    def watch() -> None:
        while not done.wait(0.002):
            peaks.update({name: max(peaks[name], size - start[name]) for name, size in _memory().items()})

    (watcher := Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def in_fresh_process(work: Callable[..., Any], *given: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *given).result()


def _trl(model: str, task: sl.Chat, folder: str, quantize: bool, steps: int, tokens: int, lr: float) -> Any:
    """TRL with peft on the very updates of `task`, with seqlab's adapters, schedule and clipping."""
    updates = [each.sides["text"] for each in task.updates(batch_tokens=tokens, seed=0, epoch=0)][:steps]
    groups = [_examples(side) for side in updates]
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cpu"}
    if quantize:
        options["quantization_config"] = hf.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.bfloat16)
    config = trl.SFTConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=lr,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 10,
        train_sampling_strategy="sequential",
        gradient_checkpointing=quantize,
        bf16=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
    )
    collate = hf.DataCollatorWithFlattening()
    return trl.SFTTrainer(
        hf.AutoModelForCausalLM.from_pretrained(model, **options),
        config,
        data_collator=lambda rows: collate(rows[0]["examples"]),
        train_dataset=Dataset.from_dict({"examples": groups}),
        processing_class=task.tokenizer,
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )


def _examples(side: sl.Side) -> list[dict[str, list[int]]]:
    lines = side.notes["lines"]
    own = ((lines == line) & side.real for line in dict.fromkeys(lines[side.real].tolist()))
    return [
        {"input_ids": side.ids[each].tolist(), "labels": side.arrays["labels"][each].tolist()} for each in own
    ]


def _stop(row: dict[str, Any]) -> None:
    raise KeyboardInterrupt


def _memory_of(side: str, model: Path, data: Path, quantize: bool, tokens: int, stops: bool = False) -> str:
    conversations, call = (
        sl.read_conversations(data / "chat/alpaca.json").select(range(200)),
        {"steps": 2, "lora": 16},
    )
    _ = sl.Chat, sl.train, trl.SFTTrainer, hf.LlamaForCausalLM, __import__("bitsandbytes")
    started, folder = perf_counter(), model.with_name(f"{side}-{quantize}")
    with watching_memory() as peaks:
        task = sl.Chat(model, conversations, max_length=tokens, cache=False)
        if side == "seqlab":
            call |= {"batch_tokens": tokens, "precision": "bf16", "quantize": "4bit" if quantize else None}
            expected = f", estimated at {sl.estimate(task, **call).host / 1e9:.2f}"
            sl.train(task, folder, **call, progress=_stop if stops else None, merge=not stops)
        else:
            trainer, expected = _trl(str(model), task, str(folder), quantize, 2, tokens, 2e-4), ""
            trainer.train()
            adapted = trainer.model
            if quantize:  # as peft advises, the merge is into the weights from before quantization
                trainer.save_model()
                del trainer, adapted
                adapted = peft.PeftModel.from_pretrained(
                    hf.AutoModelForCausalLM.from_pretrained(model), folder
                )
            adapted.merge_and_unload().save_pretrained(folder / "merged")
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    return (
        f"{side}, {'4' if quantize else '16'} bits: {peaks['private'] / 1e9:.2f} GB private{expected}; "
        f"{peaks['private'] / size:.2f} times the checkpoint; {peaks['resident'] / 1e9:.2f} GB resident; "
        f"{perf_counter() - started:.0f} s"
    )


def memory(data: Path, scratch: Path) -> None:
    """Two updates of 128 tokens at Llama-3.2-1B's shape, beside TRL."""
    write_checkpoint("1.2B", model := scratch / "model")
    for quantize in (False, True):
        for side in ("seqlab", "TRL"):
            print(in_fresh_process(_memory_of, side, model, data, quantize, 128), flush=True)


def eight(data: Path, scratch: Path) -> None:
    """QLoRA at Llama-3-8B's shape: one update of 512 tokens and a stop, and then the second and the merge."""
    write_checkpoint("8B", model := scratch / "model")
    for stops in (True, False):
        print(in_fresh_process(_memory_of, "seqlab", model, data, True, 512, stops), flush=True)
    print(sl.load_run(scratch / "seqlab-True"))


@torch.no_grad()
def _loss(model: Any, task: sl.Chat) -> float:
    examples = [
        each
        for batch in task.validation_batches(batch_tokens=4096)
        for each in _examples(batch.sides["text"])
    ]
    counts = [sum(label != -100 for label in each["labels"]) for each in examples]
    losses = (model(**{name: torch.tensor([ids]) for name, ids in each.items()}).loss for each in examples)
    return sum(float(loss) * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def quality(data: Path, scratch: Path) -> None:
    """SmolLM2 on Alpaca in 4 bits: 40 updates of 512 tokens, and the loss of each merged model in fp32."""
    conversations = sl.read_conversations(data / "chat/alpaca.json")
    valid, train = conversations.select(range(32)), conversations.select(range(32, len(conversations)))
    task = sl.Chat(SMOL, train, valid=valid, max_length=512, scored_rows=0)
    call = {"steps": 40, "batch_tokens": 512, "lr": 5e-4, "eval_every": 40, "precision": "bf16"}
    run = sl.train(task, scratch / "seqlab", lora=16, quantize="4bit", **call)
    (trainer := _trl(SMOL, task, str(scratch / "trl"), True, 40, 512, 5e-4)).train()
    trainer.save_model()
    print("In 4 bits: before {:.3f}, seqlab {:.3f}".format(*run.validation.loss), end=", ")
    print(f"TRL {_loss(trainer.model.train(False), task):.3f}")
    stock, ours = (
        hf.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (SMOL, run.model_dir)
    )
    print(f"Merged: before {_loss(stock, task):.3f}, seqlab {_loss(ours, task):.3f}", end=", ")
    print(f"TRL {_loss(peft.PeftModel.from_pretrained(stock, scratch / 'trl').merge_and_unload(), task):.3f}")
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model_dir)
    for question in ("What is the capital of France?", "Name three fruits."):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        print(repr(tokenizer.decode(ours.generate(**prompt)[0, prompt["input_ids"].shape[1] :])))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, eight, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=parts, help="; ".join(f"{name}: {part.__doc__}" for name, part in parts.items())
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA") or "../shared/data")
    chosen = parser.parse_args()
    with TemporaryDirectory() as scratch:
        parts[chosen.part](chosen.data, Path(scratch))
