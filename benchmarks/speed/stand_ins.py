"""Corpora made of dates, in the layout of the real ones, so that the quick mode needs no data."""

import json
from pathlib import Path

import seqlab as sl


def write_stand_ins(folder: Path) -> Path:
    sample = sl.write_sample(folder / "sample")
    sides = ((sample / f"train.{code}").read_text(encoding="utf-8").splitlines() for code in ("en", "yo"))
    pairs = list(zip(*sides, strict=True))[:100]
    texts = [" ".join([f"It was {english}."] * 8) for english, _ in pairs]
    translations = [json.dumps({"translation": {"en": en, "yor": yo}}) for en, yo in pairs]
    summaries = [json.dumps({"source": text, "target": text[:30]}) for text in texts]
    files = {
        **{f"translation/mafand-en-yor/{split}.json": translations for split in ("train", "dev")},
        **{f"summarization/scitldr/{split}.jsonl": summaries for split in ("train", "dev")},
        **{f"text/wikitext-2/{split}.txt": texts for split in ("test", "valid")},
        "chat/alpaca.json": [json.dumps([{"instruction": en, "output": en} for en, _ in pairs])],
        "translation/multi30k/test2016.en": [english for english, _ in pairs],
    }
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder
