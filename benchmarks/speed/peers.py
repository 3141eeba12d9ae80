"""transformers' trainers and TRL's, with their defaults or tuned, on the rows of a seqlab task."""

from importlib import import_module
from typing import Any

import torch
import transformers as hf
from datasets import Dataset
from transformers import Seq2SeqTrainer  # now, as transformers would import it on the clock
from transformers.trainer_pt_utils import get_length_grouped_indices

import seqlab as sl
from seqlab.models import attention

from .clock import DEVICE, Clock, has_bf16
from .jobs import NO_LOSS, Example
from .rows import BY_SOURCE, COMPILED, CUDNN, DEFAULTS, LR_WARMUP, TRL_TRAINER, Row

_BATCHES_SORTED_TOGETHER = 50
_TRL_WIDTH = 1024  # its default, and the width to which seqlab packs pairs


def _real_tokens(inputs: Any, has_target: bool) -> Any:
    read = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()
    return read + (inputs["labels"] != NO_LOSS).sum() if has_target else read


def _watch(trainer: hf.Trainer, clock: Clock) -> None:
    step, seen = trainer.training_step, []

    def counted_step(model: Any, inputs: Any, *rest: Any) -> Any:
        seen.append(_real_tokens(inputs, trainer.model.config.is_encoder_decoder))
        return step(model, inputs, *rest)

    class Ticker(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick(sum(seen))
            seen.clear()

    trainer.training_step = counted_step
    trainer.add_callback(Ticker())


def _trainer(task: sl.Task, dataset: Dataset, row: Row, side: str, options: dict[str, Any]) -> hf.Trainer:
    options |= {"per_device_train_batch_size": row.batch}
    if isinstance(task, sl.MaskedLM):
        kind, arguments = hf.Trainer, hf.TrainingArguments(**options)
        collator = hf.DataCollatorForLanguageModeling(task.tokenizer)
    elif isinstance(task, sl.CausalLM):
        kind, arguments = hf.Trainer, hf.TrainingArguments(**options)
        collator = hf.default_data_collator
    else:
        kind, arguments = Seq2SeqTrainer, hf.Seq2SeqTrainingArguments(**options)
        collator = hf.DataCollatorForSeq2Seq(task.tokenizer, task.model)
    trainer = kind(task.model, arguments, collator, dataset, processing_class=task.tokenizer)
    if side != DEFAULTS:
        # This is `group_by_length` as it works on a real corpus. On one so small it would sort less.
        lengths = [
            len(each["input_ids"]) + len(each.get("labels", ())) * (side != BY_SOURCE) for each in dataset
        ]
        order = get_length_grouped_indices(lengths, row.batch, _BATCHES_SORTED_TOGETHER)
        trainer._get_train_sampler = lambda _=None: order
    return trainer


def use_flash_attention(model: Any, longest: int) -> None:
    """What the FlashAttention package does for TRL's packed rows, with the copy of it that torch has."""

    def add_edges(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if model.config._attn_implementation != attention.VARLEN:
            return None
        positions = options["position_ids"].flatten()
        edges = torch.nn.functional.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions)).int()
        return arguments, options | {"edges": attention.Edges(edges, edges, longest)}

    model.config._attn_implementation = attention.VARLEN
    model.base_model.register_forward_pre_hook(add_edges, with_kwargs=True)


def _trl(task: sl.Task, dataset: Dataset, row: Row, side: str, options: dict[str, Any]) -> hf.Trainer:
    from trl import SFTConfig, SFTTrainer

    width = task.report.limits["text"] if isinstance(task, sl.Chat) else _TRL_WIDTH
    if side == DEFAULTS:
        options |= {"per_device_train_batch_size": -(-len(dataset) // options["max_steps"])}
    else:
        # A CPU has no FlashAttention, so packed rows that share a pass would attend over each other's length.
        passes = 1 if torch.cuda.is_available() else row.batch
        options |= {"per_device_train_batch_size": row.batch // passes, "gradient_accumulation_steps": passes}
        options |= {"packing": True, "max_length": width, "gradient_checkpointing": False}
    options["bf16"] = has_bf16()  # TRL's default, which other hardware refuses or emulates
    trainer = SFTTrainer(
        task.model, SFTConfig(**options), train_dataset=dataset, processing_class=task.tokenizer
    )
    if side not in (DEFAULTS, CUDNN) and attention.has_flash(DEVICE, "bf16"):
        use_flash_attention(task.model, width)
    return trainer


def train_peer(
    task: sl.Task, examples: list[Example], folder: str, *, row: Row, side: str, updates: int, unsteady: int
) -> dict[str, float]:
    build = _trl if row.peer == "TRL" else _trainer
    if build is _trl:  # before the clock starts, and in no other peer's memory
        import_module(TRL_TRAINER)
    options = {"output_dir": folder, "max_steps": updates, "use_cpu": not torch.cuda.is_available()}
    options |= {"learning_rate": row.lr, "lr_scheduler_type": "cosine", "warmup_steps": LR_WARMUP}
    options |= {"report_to": "none", "disable_tqdm": True}
    if side != DEFAULTS:
        options |= {"bf16": has_bf16(), "optim": "adamw_torch_fused"}
    if side != DEFAULTS and DEVICE.type == "cuda":
        options |= {"tf32": has_bf16(), "dataloader_num_workers": 4, "torch_compile": side == COMPILED}
        options |= {"logging_nan_inf_filter": False}  # it would wait for the loss of every update
    dataset, clock = Dataset.from_list(examples), Clock(updates, unsteady)
    own_attention = task.model.config._attn_implementation
    trainer = build(task, dataset, row, side, options)
    _watch(trainer, clock)
    trainer.train()
    trainer.save_model()
    figures = clock.figures()
    task.model.config._attn_implementation = own_attention  # for the validation loss
    return figures
