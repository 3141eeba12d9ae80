"""The recipes that are compared. Each changes one thing in the recipe that it builds on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """Options of `sl.Translation` and `sl.train`. One that only averages or decodes reuses a run."""

    label: str
    task: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    lr: float = 2e-3
    builds_on: str | None = None
    uses_trainer: bool = False
    embeddings_first: float = 0.0  # the share of the time in which only the embeddings are trained
    pairs: int | None = None  # train on only so many pairs of the corpus
    monolingual: int = 0  # how many other targets are back-translated, by the model itself at half time
    shuffles: bool = False  # such a run gets the updates of the one that it builds on, as padding slows it
    averages: bool = False
    tunes_decoding: bool = False
    decoding: Mapping[str, Any] = field(default_factory=dict)  # in place of greedy search


RECIPES = {
    "usual": Recipe("Characters only, `Seq2SeqTrainer`", lr=1e-2, uses_trainer=True),
    "today": Recipe("`subwords=2000, trim=True`", {"subwords": 2000, "trim": True}),
}


def _add(name: str, base: str, label: str, **changes: Any) -> None:
    old = RECIPES[base]
    options = {each: {**getattr(old, each), **changes.pop(each, {})} for each in ("task", "training")}
    RECIPES[name] = replace(old, label=label, builds_on=base, **options, **changes)


# `subwords="auto"` would turn the later steps on too, so they are set by hand. t5-small's own dropout is 0.1.
_ALIGNED = {"task": {"subwords": "auto", "generation": {}}, "training": {"dropout": 0.1}}
_add("aligned", "today", '+ `subwords="auto"`, with aligned embeddings', **_ALIGNED)
_add("unaligned", "aligned", "The same without alignment", task={"align_embeddings": False})
_add("nodrop", "aligned", "+ `dropout=0`", training={"dropout": 0})
_add("smoothed", "nodrop", "+ `label_smoothing=0.1`", training={"label_smoothing": 0.1})
_add("sampled", "nodrop", "+ `subword_sampling=0.1`", task={"subword_sampling": 0.1})
_add("embeddings", "nodrop", "+ a tenth of the time on the embeddings alone", embeddings_first=0.1)
_add("shuffled", "nodrop", "+ shuffled batches, for as many updates", shuffles=True)
_add("averaged", "nodrop", "+ averaged weights", averages=True)
_BEAMS = {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3, "max_length_ratio": 2.0}
_add("beams", "nodrop", "+ 4 beams, length penalty 2, no repeated trigrams", decoding=_BEAMS)
_add("mbr", "nodrop", "+ `mbr=32`", decoding={"mbr": 32, "max_length_ratio": 2.0})
_add("tuned", "nodrop", '+ `generation="auto"`: the recipe', tunes_decoding=True)
_add("scarce", "nodrop", "With only 1,000 pairs", pairs=1000)
_add("dropout", "scarce", "+ `dropout=0.1`", training={"dropout": 0.1})
_add("backtranslated", "scarce", "+ back-translation of 1,000 other targets", monolingual=1000)

STEPS = [name for name in RECIPES if name != "usual"]
FINAL = ["today", "tuned"]
