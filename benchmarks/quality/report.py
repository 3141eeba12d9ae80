"""The stored figures of each run, the tables, and the plot of the final runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import seqlab as sl
from seqlab.display.plots import label, new_plot
from seqlab.metrics.measures import Measure
from seqlab.metrics.significance import paired_p_value

from .corpora import LANGUAGES
from .recipes import RECIPES

Figures = dict[str, Any]
Found = Mapping[str, Mapping[str, Figures]]  # by language, then by recipe
RECORD = "record.json"
_HEADER = ("Into", "Recipe", "Updates", "Bits per character", "chrF++ (95% interval)", "Change", "p", "Loops")


def store(folder: Path, split: str, path: Path) -> None:
    """Keep the figures of the run in `folder`. The n-gram counts allow paired tests, and hold no text."""
    result = sl.load_evaluation(folder / split)
    figures = json.loads((folder / RECORD).read_text()) | {
        "bits": result.scores["bits_per_character"],
        "loops": result.outputs["flags"].map(lambda flags: "loops" in flags).mean(),
        "counts": result.measures["chrf"].counts.astype(int).tolist(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, separators=(",", ":")) + "\n")


def _chrf(figures: Figures) -> Measure:
    return Measure("chrF++", "chrf", np.array(figures["counts"], dtype=float), "")


def _rows(language: str, runs: Mapping[str, Figures], against: str | None) -> Iterator[list[str]]:
    for name, figures in runs.items():
        chrf, baseline, test = _chrf(figures), against or RECIPES[name].builds_on, ["", ""]
        if baseline in runs and baseline != name:
            other = _chrf(runs[baseline])
            p = paired_p_value(other, chrf)
            test = [f"{chrf.score() - other.score():+.1f}", "< 0.001" if p < 0.001 else f"{p:.3f}"]
        low, high = chrf.interval(seed=0)
        row = [LANGUAGES[language], RECIPES[name].label, str(figures["updates"]), f"{figures['bits']:.3f}"]
        yield [*row, f"{chrf.score():.1f} ({low:.1f} to {high:.1f})", *test, f"{figures['loops']:.0%}"]


def table(found: Found, asked: Sequence[str], against: str | None = None) -> str:
    """A Markdown table. Each run is tested `against` one recipe, or else the one that it builds on."""
    rows = [row for language, runs in found.items() for row in _rows(language, runs, against)]
    lines = [f"| {' | '.join(row)} |" for row in [_HEADER, ["---"] * len(_HEADER), *rows]]
    missing = [f"{name} ({language})" for language in found for name in asked if name not in found[language]]
    return "\n".join(lines) + f"\n\nNot measured: {', '.join(missing)}." * bool(missing)


def plot(found: Found, path: Path) -> None:
    """Validation bits per character against minutes."""
    figure, panels = new_plot(len(found), width=4.5 * len(found), height=3)
    for axes, (language, runs) in zip(panels, found.items(), strict=True):
        for name, figures in runs.items():
            points = ([each[key] for each in figures["curve"]] for key in ("minutes", "bits"))
            axes.plot(*points, marker="o", markersize=3, label=RECIPES[name].label)
        label(axes, title=LANGUAGES[language], x="minutes", y="validation bits per character", legend=True)
    path.write_bytes(figure.png())
