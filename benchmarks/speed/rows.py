"""The rows of the table: what each is called, how large it is, and what it should reach."""

from dataclasses import dataclass

SEQLAB, TUNED, DEFAULTS, BY_SOURCE = "seqlab", "tuned", "defaults", "by-source"
WARMUP = 1  # updates
TRL_TRAINER = "trl.trainer.sft_trainer"


@dataclass(frozen=True)
class Row:
    title: str
    peer: str
    target: float  # seqlab's rate over the tuned peer's
    size: int  # pairs, documents, conversations or sentences
    batch: int  # the peer's rows in an update, or sentences in a call
    lr: float = 1e-3
    memory_target: float = 1.0
    sides: tuple[str, ...] = (SEQLAB, TUNED, DEFAULTS)
    peers_from: str | None = None  # the row whose peers this one is compared with


ROWS = {
    "translation": Row(
        "Translation, t5-small", "Seq2SeqTrainer", 1.75, 64, 8, sides=(SEQLAB, TUNED, DEFAULTS, BY_SOURCE)
    ),
    "nllb": Row("Translation, NLLB-600M's shape", "Seq2SeqTrainer", 2, 24, 8, lr=1e-4, memory_target=0.6),
    "nllb-trimmed": Row(
        "The same, trimmed: other mathematics",
        "Seq2SeqTrainer",
        4,
        24,
        8,
        lr=1e-4,
        memory_target=0.6,
        sides=(SEQLAB,),
        peers_from="nllb",
    ),
    "summarisation": Row("Summarisation, t5-small", "Seq2SeqTrainer", 1.3, 48, 8),
    "small-bert": Row("Masked LM, 4 layers, 256 wide", "Trainer", 5, 300, 32),
    "bert-base": Row("Masked LM, bert-base", "Trainer", 1.5, 60, 16, lr=5e-5),
    "denoising": Row("Denoising, t5-small", "Seq2SeqTrainer", 1.3, 80, 4),
    "chat": Row("Chat, SmolLM2-135M", "TRL", 1.75, 18, 1, lr=1e-4),
    "translating": Row("Translating 1,000 sentences", "generate", 1.5, 1000, 64),
}
