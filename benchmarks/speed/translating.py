"""One side of the last row: t5-small on Multi30k's test sentences, from loading to the last text."""

from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from seqlab.distributed.processes import processes
from seqlab.inference.translator import Translator

from .clock import matmul_rate, now, peak_bytes, weights_by_role
from .jobs import T5, Setup
from .rows import DEFAULTS, SEQLAB, Row

PREFIX, LIMIT = "translate English to German: ", 100
_DEFAULT_BATCH = 8  # that of `Seq2SeqTrainer.predict`


class _Plain:
    def __init__(self, batch: int) -> None:
        self.model = AutoModelForSeq2SeqLM.from_pretrained(T5).to(processes().device)
        self.tokenizer, self.batch = AutoTokenizer.from_pretrained(T5), batch

    def translate(self, texts: list[str], max_new_tokens: int) -> list[str]:
        written = []
        for start in range(0, len(texts), self.batch):
            sources = [PREFIX + text for text in texts[start : start + self.batch]]
            inputs = self.tokenizer(sources, padding=True, return_tensors="pt").to(self.model.device)
            ids = self.model.generate(**inputs, max_new_tokens=max_new_tokens)
            written += self.tokenizer.batch_decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        return [text.strip() for text in written]


def measure(row: Row, side: str, setup: Setup) -> dict[str, Any]:
    path = setup.data / "translation/multi30k/test2016.en"
    texts, started = path.read_text(encoding="utf-8").splitlines()[: setup.size], now()
    if side == SEQLAB:
        translator = Translator(T5, src_lang="en", tgt_lang="de")
    else:
        translator = _Plain(_DEFAULT_BATCH if side == DEFAULTS else row.batch)
    loaded = now()
    written = translator.translate(texts, max_new_tokens=LIMIT)
    ended, peak = now(), peak_bytes()
    plain = _Plain(row.batch)
    read, wrote = (
        sum(map(len, plain.tokenizer(each).input_ids))
        for each in ([PREFIX + text for text in texts], written)
    )
    weights = weights_by_role(plain.model)
    return {
        "updates": 0,
        "tokens": read + wrote,
        "steady": (read + wrote) / (ended - loaded),
        "seconds": ended - started,
        "peak": peak,
        "operations": 2 * (weights["input"] * read + (weights["target"] + weights["labels"]) * wrote),
        "matmul": matmul_rate(torch.float32, setup.quick),
        "outputs": written,
    }
