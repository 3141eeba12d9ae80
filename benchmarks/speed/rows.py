"""The rows of the two tables: what each is called, how large it is, and what it should reach."""

from dataclasses import dataclass, field, replace
from typing import Any

SEQLAB, REPLAYED, OTHER_CHECKOUT = "seqlab", "seqlab, compile=True", "the other checkout"
TUNED, DEFAULTS, BY_SOURCE = "tuned", "defaults", "tuned, by source length"
CUDNN, COMPILED = "tuned, cuDNN attention", "tuned, torch.compile"
WIDE, STATIC = "tuned, 512 at a time", "tuned, static cache"
LR_WARMUP = 1  # updates
TRL_TRAINER = "trl.trainer.sft_trainer"

LEAST_CPU_SECONDS = 60
UNSTEADY_UPDATES = {"cpu": 1, "gpu": 50}  # they pay for new memory, compiling and the first captures
_GPU_UPDATES = UNSTEADY_UPDATES["gpu"] + 200


@dataclass(frozen=True)
class Row:
    title: str
    peer: str
    target: float  # seqlab's rate over that of the fastest tuned peer
    size: int  # pairs, documents, conversations or sentences
    batch: int  # the peer's rows in an update, or sentences in a call
    job: str
    lr: float = 1e-3
    memory_target: float = 1.0
    sides: tuple[str, ...] = (SEQLAB, TUNED)
    extra_sides: tuple[str, ...] = (DEFAULTS,)  # slower peers, for `--all-sides`
    peers_from: str | None = None  # the row whose peers this one is compared with
    generation: dict[str, Any] = field(default_factory=dict)


def _trimmed(row: Row, target: float, sides: tuple[str, ...]) -> Row:
    title = "The same, with a trimmed vocabulary"
    return replace(
        row, title=title, target=target, job="nllb-trimmed", sides=sides, extra_sides=(), peers_from="nllb"
    )


_SEQ2SEQ = "Seq2SeqTrainer"
_NLLB = Row("Translation, NLLB-600M's shape", _SEQ2SEQ, 2, 56, 8, "nllb", lr=1e-4, memory_target=0.6)
CPU_ROWS = {
    "translation": Row(
        "Translation, t5-small", _SEQ2SEQ, 1.75, 224, 8, "translation", extra_sides=(DEFAULTS, BY_SOURCE)
    ),
    "nllb": _NLLB,
    "nllb-trimmed": _trimmed(_NLLB, 4, (SEQLAB,)),
    "summarisation": Row("Summarisation, t5-small", _SEQ2SEQ, 1.3, 160, 8, "summarisation"),
    "small-bert": Row("Masked LM, 4 layers, 256 wide", "Trainer", 5, 4400, 32, "small-bert"),
    "bert-base": Row("Masked LM, bert-base", "Trainer", 1.5, 224, 16, "bert-base", lr=5e-5),
    "denoising": Row("Denoising, t5-small", _SEQ2SEQ, 1.3, 460, 4, "denoising"),
    "chat": Row("Chat, SmolLM2-135M", "TRL", 1.75, 54, 1, "chat", lr=1e-4),
    "causal": Row("Causal pretraining, SmolLM2-135M", "Trainer", 1.5, 350, 1, "causal", lr=1e-4),
    "decoder-translation": Row(
        "Translation, SmolLM2-135M", "TRL", 1.5, 146, 1, "decoder-translation", lr=1e-4
    ),
    "translating": Row("Translating with t5-small", "generate", 1.5, 1600, 64, "translating"),
}


def _on_gpu(title: str, peer: str, target: float, batch: int, job: str, *, examples_a_row: float = 1) -> Row:
    size = int(_GPU_UPDATES * batch * examples_a_row)
    return Row(
        title, peer, target, size, batch, job, lr=1e-4, sides=(SEQLAB, REPLAYED, TUNED, CUDNN, COMPILED)
    )


def _translating_on_gpu(title: str, beams: int) -> Row:
    # Random weights never end a text, so every output has this length.
    generation = {"num_beams": beams, "max_new_tokens": 40}
    sides = (SEQLAB, TUNED, CUDNN, WIDE, STATIC)
    return Row(title, "generate", 1.5, 2000, 64, "translating-nllb", sides=sides, generation=generation)


_GPU_NLLB = _on_gpu(_NLLB.title, _SEQ2SEQ, 2.5, 64, "nllb")
GPU_ROWS = {
    "nllb": _GPU_NLLB,
    "nllb-trimmed": _trimmed(_GPU_NLLB, 4, (SEQLAB, REPLAYED)),
    "translation": _on_gpu("Translation, t5-small's shape", _SEQ2SEQ, 4, 64, "translation"),
    "bert-base": _on_gpu("Masked LM, bert-base's shape", "Trainer", 2, 128, "bert-base", examples_a_row=1.1),
    "denoising": _on_gpu(
        "Denoising, T5-base's shape", _SEQ2SEQ, 1.5, 16, "denoising-base", examples_a_row=10
    ),
    "chat": _on_gpu("Chat, SmolLM2-135M's shape", "TRL", 2, 8, "chat", examples_a_row=6),
    "llama": _on_gpu("Chat, Llama-3.2-1B's shape", "TRL", 1.2, 8, "llama", examples_a_row=6),
    "translating": _translating_on_gpu("Translating with NLLB's shape, greedy", 1),
    "translating-beams": _translating_on_gpu("The same, 4 beams", 4),
}
TABLES = {"cpu": CPU_ROWS, "gpu": GPU_ROWS}
