"""The tables, and the plot of the final runs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import seqlab as sl
from seqlab.display.plots import label, new_plot

from .corpora import LANGUAGES
from .recipes import RECIPES

RECORD = "record.json"
_HEADER = ("Into", "Recipe", "Updates", "Bits per character", "chrF++ (95% interval)", "Change", "p", "Loops")


def _rows(language: str, folders: Mapping[str, Path], split: str, against: str | None) -> Iterator[list[str]]:
    done = {name: folder for name, folder in folders.items() if (folder / split / "evaluation.json").exists()}
    results = {name: sl.load_evaluation(folder / split) for name, folder in done.items()}
    for name, folder in folders.items():
        row = [LANGUAGES[language], RECIPES[name].label]
        if not (result := results.get(name)):
            yield [*row, "not measured", *[""] * 5]
            continue
        (low, high), baseline = result.intervals["chrf"], against or RECIPES[name].builds_on
        row += [str(json.loads((folder / RECORD).read_text())["updates"])]
        row += [
            f"{result.scores['bits_per_character']:.3f}",
            f"{result.scores['chrf']:.1f} ({low:.1f} to {high:.1f})",
        ]
        test = ["", ""]
        if baseline in results and baseline != name:
            tests = sl.compare({baseline: results[baseline], name: result}, baseline=baseline).significance
            [found] = tests[tests["metric"] == "chrf"].to_dict("records")
            test = [f"{found['difference']:+.1f}", f"{found['p_value']:.3f}"]
        yield [*row, *test, f"{result.outputs['flags'].map(lambda flags: 'loops' in flags).mean():.0%}"]


def table(folders: Mapping[str, Mapping[str, Path]], split: str, against: str | None = None) -> str:
    """A Markdown table of the runs in `folders[language][recipe]`.

    Each is tested `against` one recipe, or else against the one that it builds on.
    """
    rows = [row for language, own in folders.items() for row in _rows(language, own, split, against)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [_HEADER, ["---"] * len(_HEADER), *rows])


def plot(folders: Mapping[str, Mapping[str, Path]], path: Path) -> None:
    """Validation bits per character against minutes."""
    figure, panels = new_plot(len(folders), width=4.5 * len(folders), height=3)
    for axes, (language, own) in zip(panels, folders.items(), strict=True):
        for name, folder in own.items():
            curve = json.loads((folder / RECORD).read_text())["curve"] if (folder / RECORD).exists() else []
            points = ([each[key] for each in curve] for key in ("minutes", "bits"))
            axes.plot(*points, marker="o", markersize=3, label=RECIPES[name].label)
        label(axes, title=LANGUAGES[language], x="minutes", y="validation bits per character", legend=True)
    path.write_bytes(figure.png())
