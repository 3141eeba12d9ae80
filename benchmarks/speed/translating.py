"""One side of a translating row: Multi30k's sentences, to the last text."""

from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import seqlab as sl

from .clock import DEVICE, has_bf16, matmul_rate, now, peak_bytes, weights_by_role
from .jobs import T5, Setup, nllb_model
from .rows import DEFAULTS, SEQLAB, STATIC, WIDE, Row

_T5_PREFIX, _T5_LIMIT = "translate English to German: ", {"max_new_tokens": 100}
_BATCHES = {DEFAULTS: 8, WIDE: 512}  # the first is that of `Seq2SeqTrainer.predict`
_NLLB_LANGUAGES = {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}


class _Plain:
    def __init__(
        self, model: Any, tokenizer: Any, *, prefix: str, batch: int, sort: bool, **options: Any
    ) -> None:
        self.model, self.tokenizer, self.prefix = model.to(DEVICE), tokenizer, prefix
        self.batch, self.sort, self.options = batch, sort, options

    def translate(self, texts: list[str], **options: Any) -> list[str]:
        rows = self.tokenizer([self.prefix + text for text in texts]).input_ids
        order, written = sorted(range(len(rows)), key=lambda row: -len(rows[row]) * self.sort), {}
        for start in range(0, len(order), self.batch):
            chosen = order[start : start + self.batch]
            inputs = self.tokenizer.pad({"input_ids": [rows[row] for row in chosen]}, return_tensors="pt")
            ids = self.model.generate(**inputs.to(DEVICE), **self.options, **options)
            plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            written.update(zip(chosen, self.tokenizer.batch_decode(ids, **plainly), strict=True))
        return [written[row].strip() for row in range(len(rows))]


def _with_t5(side: str, batch: int) -> Any:
    if side == SEQLAB:
        return sl.Translator(T5, src_lang="en", tgt_lang="de")
    model, tokenizer = (each.from_pretrained(T5) for each in (AutoModelForSeq2SeqLM, AutoTokenizer))
    return _Plain(model, tokenizer, prefix=_T5_PREFIX, batch=batch, sort=False)


def _with_nllb(side: str, batch: int, model: Any, tokenizer: Any) -> Any:
    if side == SEQLAB:
        return sl.Translator(model, tokenizer=tokenizer, device=DEVICE, moses=False, **_NLLB_LANGUAGES)
    options = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(_NLLB_LANGUAGES["tgt_lang"])}
    options |= {"cache_implementation": "static"} if side == STATIC else {}
    return _Plain(model, tokenizer, prefix="", batch=batch, sort=side != DEFAULTS, **options)


def measure(row: Row, side: str, setup: Setup) -> dict[str, Any]:
    lines = (setup.data / "translation/multi30k/test2016.en").read_text(encoding="utf-8").splitlines()
    texts, batch = [lines[number % len(lines)] for number in range(setup.size)], _BATCHES.get(side, row.batch)
    if setup.offline:
        model, tokenizer = nllb_model(setup, lines)
        model.to(torch.bfloat16 if has_bf16() else torch.float32)
        started, translator = now(), _with_nllb(side, batch, model, tokenizer)
        translator.translate(texts[:batch], **row.generation)  # start-up, with any compiling
    else:
        started, translator = now(), _with_t5(side, batch)
    loaded = now()
    written = translator.translate(texts, **row.generation or _T5_LIMIT)
    ended, peak = now(), peak_bytes()
    if setup.offline:
        read, wrote = sum(map(len, tokenizer(texts).input_ids)), len(texts) * row.generation["max_new_tokens"]
    else:
        model, tokenizer = (each.from_pretrained(T5) for each in (AutoModelForSeq2SeqLM, AutoTokenizer))
        sides = [_T5_PREFIX + text for text in texts], written
        read, wrote = (sum(map(len, tokenizer(each).input_ids)) for each in sides)
    weights = weights_by_role(model)
    return {
        "updates": 0,
        "tokens": read + wrote,
        "seconds": ended - started,
        "start": loaded - started,
        "steady": (read + wrote) / (ended - loaded),
        "saving": 0.0,
        "peak": peak,
        "operations": 2 * (weights["input"] * read + (weights["target"] + weights["labels"]) * wrote),
        "matmul": matmul_rate(model.dtype, setup.quick),
        "outputs": written,
    }
