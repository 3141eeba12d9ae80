"""Time each control of four widgets on 100,000 sentence pairs, apart from the passes over the corpus.

A time runs from the change of a control until the kernel has the new HTML and pictures. It leaves out the
trip to the browser and the browser's drawing.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import Any
from xml.etree import ElementTree

import seqlab as sl
from seqlab.distributed.processes import hardware
from seqlab.notices import logger

CORPORA = [
    (["mafand-en-yor/train.json"], "en", "yor"),
    (["mafand-fr-ewe/train.tsv"], "fr", "ewe"),
    (["nicolingua-en-nqo/phrases.eng_Latn", "nicolingua-en-nqo/phrases.nqo_Nkoo"], "en", "nqo"),
    (["multi30k/train.en", "multi30k/train.de"], "en", "de"),
    (["ebible/engwebp.txt", "ebible/bkw.txt"], "en", "bkw"),
]


def mixed_corpus(data: Path, lines: int) -> Any:
    """Six real corpora end to end, repeated until there are `lines` pairs."""
    units = ElementTree.parse(data / "translation/tico19/en-km.tmx").iter("tu")
    pairs = [tuple(segment.text for segment in unit.iter("seg")) for unit in units]
    for files, source, target in CORPORA:
        paths = [data / "translation" / name for name in files]
        corpus = sl.read_parallel(*paths, src_lang=source, tgt_lang=target)
        rows = [(row[source], row[target]) for row in corpus["translation"]]
        pairs += [row for row in rows if row[1]]  # most verses have no Bekwel
    return sl.read_parallel(list(islice(cycle(pairs), lines)), src_lang="en", tgt_lang="mixed")


def parts(widget: Any) -> Iterator[Any]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def find(widget: Any, label: str) -> Any:
    return next(part for part in parts(widget) if getattr(part, "description", "") == label)


def once(name: str, action: Callable[[], Any]) -> Any:
    started = perf_counter()
    result = action()
    print(f"{name:<58}{perf_counter() - started:8.1f} s")
    return result


def clicks(widget: Any, label: str, values: Sequence[Any] = (), *, repeats: int) -> None:
    """Press the button called `label`, or give that control each of `values` in turn."""
    control, times = find(widget, label), []
    for _ in range(repeats):
        before = [getattr(part, "value", None) for part in parts(widget) if part is not control]
        started = perf_counter()
        if values:
            place = values.index(control.value) + 1 if control.value in values else 0
            control.value = values[place % len(values)]
        else:
            control.click()
        times.append(1000 * (perf_counter() - started))
        after = [getattr(part, "value", None) for part in parts(widget) if part is not control]
        if after == before or 'role="alert"' in str(after):
            raise SystemExit(f"{label} failed or changed nothing, so its time means nothing.")
    print(f"    {label:<24} median {median(times):5.0f} ms, slowest {max(times):5.0f} ms")


def time_coverage(model: str, pairs: Any, repeats: int) -> None:
    explorer = once("CoverageExplorer: first pass, both sides", partial(sl.CoverageExplorer, model, pairs))
    once("CoverageExplorer: Extend, and a pass to measure it", find(explorer, "Extend").click)
    time = partial(clicks, explorer, repeats=repeats)
    time("Try a text", ["Ẹ káàárọ̀, ọ̀rẹ́ mi.", "ߌ ߣߌ߫ ߗߋ߫"])
    time("Character", [value for _, value in find(explorer, "Character").options])
    time("Next characters", repeats=min(repeats, 5))
    time("Sort by", ["most frequent", "least frequent"])
    time("Script", ["Khmer", "Nko"])
    time("Compare with", ["", find(explorer, "Compare with").value], repeats=2 * (repeats // 2))
    time("Side", ["en", "mixed"])


def time_task(model: str, pairs: Any, repeats: int) -> None:
    build = partial(sl.Translation, model, pairs, src_lang="en", tgt_lang="mixed", max_length=128)
    task = once("Translation: the task that the next two show", build)
    viewer = once("BatchViewer: opening", partial(sl.BatchViewer, task))
    time = partial(clicks, viewer, repeats=repeats)
    time("Sequence", [1, 5, 9])
    time("Next update")
    time("Epoch", range(repeats + 1))
    time("Tokens per update", [str(tokens) for tokens in range(2048, 2049 + repeats)])
    find(viewer, "List").value = "truncated"
    time("Next examples")
    for name, options in {"alone": {}, "with rate groups": {"task": task}}.items():
        explorer = once(f"ScheduleExplorer {name}: opening", partial(sl.ScheduleExplorer, **options))
        find(explorer, "Pin").click()
        time = partial(clicks, explorer, repeats=repeats)
        time("Warm-up steps", [50, 200])
        time("Log axis", [False, True])
        time("Schedule", find(explorer, "Schedule").options)


def time_outputs(pairs: Any, repeats: int) -> None:
    """Two made-up systems, each of which drops and repeats some words of 10,000 references."""
    test = pairs.shuffle(seed=0).select(range(min(10_000, len(pairs))))

    def system(seed: int) -> Any:
        times = Random(seed).choices
        words = (row["mixed"].split() for row in test["translation"])
        return [" ".join(word for word in row for _ in range(*times([0, 1, 2], [2, 7, 1]))) for row in words]

    results = [once("evaluate: 10,000 outputs", partial(sl.evaluate, system(seed), test)) for seed in (0, 1)]
    explorer = once("OutputExplorer: opening", partial(sl.OutputExplorer, *results, train=pairs))
    time = partial(clicks, explorer, repeats=repeats)
    time("Next outputs")
    time("Sort by", find(explorer, "Sort by").options)
    time("Metric", ["chrf", "bleu"])
    time("System", ["first", "second"])
    time("Words in the reference", [(1, 10), (10, 60)])
    time("Flag", ["empty", "no flag"])
    time("Most often missed", [word for _, word in find(explorer, "Most often missed").options])
    time("Where it is", ["added", "anywhere"])
    time("Word", ["the", "a", "ọmọ", "ߊ߬"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA"), help="the test corpora")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    if options.data is None:
        parser.error("give --data, or set SEQLAB_DATA")
    logger.setLevel("WARNING")
    pairs = mixed_corpus(options.data, options.lines)
    print(f"{len(pairs):,} pairs, {options.model}, {hardware().name}")
    time_coverage(options.model, pairs, options.repeats)
    time_task(options.model, pairs, options.repeats)
    time_outputs(pairs, options.repeats)


if __name__ == "__main__":
    main()
