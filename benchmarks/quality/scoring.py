"""Averaging and tuning a trained model, and scoring it."""

from pathlib import Path
from typing import Any

import transformers as hf

import seqlab as sl
from seqlab.text.preparation import prepare_text
from seqlab.training.validated_weights import load_average

from .corpora import direction, splits, tuning_sample
from .recipes import Recipe
from .training import AVERAGED_AT


def derive(recipe: Recipe, language: str, data: Path, trained: Path, folder: Path) -> dict[str, Any]:
    """Save in `folder` what `recipe` makes of the run in `trained`, and give the decoding that it chose."""
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(trained / "model")
    tokenizer, chosen = hf.AutoTokenizer.from_pretrained(trained / "model"), {}
    if recipe.averages:
        load_average([trained / f"weights-{share}.safetensors" for share in AVERAGED_AT], model)
    if recipe.tunes_decoding:
        options = {"tokenizer": tokenizer, "extend": False, "generation": "auto", **direction(language)}
        task = sl.Translation(
            model, splits(language, data)[0], valid=tuning_sample(language, data), **options
        )
        chosen = dict(task.tune_generation())
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return {"decoding": chosen}


def score(recipe: Recipe, language: str, data: Path, split: str, folder: Path) -> None:
    """Evaluate the model in `folder` on the sample of `split`, and save the result there."""
    examples, options = splits(language, data)[1 if split == "valid" else 2], dict(recipe.decoding)
    if not (recipe.tunes_decoding or options):  # greedy, and a little longer than the longest reference
        tokenizer = hf.AutoTokenizer.from_pretrained(folder / "model")
        targets = tokenizer([prepare_text(row[language]) for row in examples["translation"]]).input_ids
        options = {"num_beams": 1, "max_new_tokens": int(1.2 * max(map(len, targets)))}
    sl.evaluate(folder / "model", examples, output_dir=folder / split, **direction(language), **options)
