"""Translation quality in a new language after a fixed time, with t5-small on one core.

steps: each technique added in turn, for 10 minutes, scored on the validation samples of Yoruba and Bekwel.
final: subwords=2000 beside subwords="auto", for 30 minutes, scored once on four test sets.

The figures of each run are kept under --results, and a run that has them is skipped. So the same command
resumes. To measure everything again, give a new --results and a new --folder. A run's clock covers fitting
the tokenizer, tokenizing and training, but not back-translating, tuning the decoding or scoring. The learning
rate warms up for 20 updates, and falls linearly to 0 as the time runs out.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from .corpora import LANGUAGES
from .recipes import FINAL, RECIPES, STEPS
from .report import RECORD, plot, store, table


def folder_of(options: argparse.Namespace, language: str, name: str) -> Path:
    return options.folder / f"{options.minutes:g}-minutes" / f"{language}-{name}"


def figures_of(options: argparse.Namespace, language: str, name: str) -> Path:
    return options.results / f"{options.minutes:g}-minutes" / f"{language}-{name}.json"


def make_model(options: argparse.Namespace, language: str, name: str) -> Path:
    """The folder with the model of this recipe, which is trained or derived first if it is not there."""
    from .scoring import derive  # loads torch
    from .training import Budget, train

    recipe, folder = RECIPES[name], folder_of(options, language, name)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # another recipe may need the same model
        if (folder / RECORD).exists():
            return folder
        if recipe.averages or recipe.tunes_decoding or recipe.decoding:
            trained = make_model(options, language, str(recipe.builds_on))
            record = json.loads((trained / RECORD).read_text())
            record |= derive(recipe, language, options.data, trained, folder)
        else:
            budget = Budget(options.minutes)
            if recipe.shuffles:
                peer = make_model(options, language, str(recipe.builds_on)) / RECORD
                budget = budget._replace(updates=json.loads(peer.read_text())["updates"])
            record = train(recipe, language, options.data, budget, folder, curve=options.what == "final")
        (folder / ".record").write_text(json.dumps(record, indent=1))
        (folder / ".record").replace(folder / RECORD)
    return folder


def run_here(options: argparse.Namespace, split: str) -> None:
    from .scoring import score  # loads torch

    language, name = options.one
    folder = make_model(options, language, name)
    if not (folder / split / "evaluation.json").exists():
        score(RECIPES[name], language, options.data, split, folder)
    store(folder, split, figures_of(options, language, name))


def run_all(options: argparse.Namespace, split: str) -> None:
    """Make each missing run in a new process with one thread."""

    def run(language: str, name: str) -> None:
        if not figures_of(options, language, name).exists():
            command = [sys.executable, "-m", __package__, *sys.argv[1:], "--one", language, name]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(options.at_once) as pool:
        for each in [
            pool.submit(run, language, name) for name in options.recipes for language in options.languages
        ]:
            each.result()


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["steps", "final"])
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--folder", type=Path, default="runs/quality", help="for the models and the scores")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES)
    parser.add_argument("--minutes", type=float, help="of each run")
    parser.add_argument("--at-once", type=int, default=2, help="runs side by side")
    parser.add_argument("--report", action="store_true", help="only print what has been measured")
    parser.add_argument("--plot", type=Path, help="a PNG file for the curves of the final runs")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    is_final = options.what == "final"
    options.languages = options.languages or list(LANGUAGES)[: 4 if is_final else 2]
    options.recipes = options.recipes or (FINAL if is_final else STEPS)
    options.minutes = options.minutes or (30 if is_final else 10)
    return options


def main() -> None:
    options = parsed_options()
    split = "test" if options.what == "final" else "valid"
    if options.one:
        return run_here(options, split)
    if not options.report:
        run_all(options, split)
    found = {
        language: {
            name: json.loads(path.read_bytes())
            for name in options.recipes
            if (path := figures_of(options, language, name)).exists()
        }
        for language in options.languages
    }
    print(table(found, options.recipes, FINAL[0] if options.what == "final" else None))
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
