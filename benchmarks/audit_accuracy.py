"""Count the misalignments that `sl.audit` invents in real corpora, and the planted ones that it finds."""

import argparse
import logging
import os
import random
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import regex

import seqlab as sl
from seqlab.corpora.audit.report import AuditReport

Pairs = list[tuple[str, str]]
CORPORA = {
    "Multi30k": (["multi30k/train.en", "multi30k/train.de"], "en", "de"),
    "MAFAND en-yor": (["mafand-en-yor/train.json"], "en", "yor"),
    "MAFAND fr-ewe": (["mafand-fr-ewe/train.tsv"], "fr", "ewe"),
    "eBible": (["ebible/engwebp.txt", "ebible/bkw.txt"], "en", "bkw"),
    "N'Ko phrases": (
        ["nicolingua-en-nqo/phrases.eng_Latn", "nicolingua-en-nqo/phrases.nqo_Nkoo"],
        "en",
        "nqo",
    ),
}
# The first rows of stretches that are misaligned as published. The audit found them, and they are
# model-labelled: in each, the names and numbers of a row stand in its neighbour's translation.
PUBLISHED = {"MAFAND en-yor": [2923, 4113, 4245, 4727, 4733, 4857, 5427, 5451]}
# Here the two sides are different texts as published, so there is no alignment to break.
UNRELATED = {"MAFAND fr-ewe": range(1779, 1980)}
DURATIONS = (5, 10, 20, 100)
_APART, _NEAR = 300, 5


def read(data: Path, name: str) -> Pairs:
    files, source, target = CORPORA[name]
    pairs = sl.read_parallel(
        *(data / "translation" / each for each in files), src_lang=source, tgt_lang=target
    )
    return [(row[source], row[target]) for row in pairs.to_dict()["translation"]]


def word_list(pairs: Pairs, size: int = 500) -> Pairs:
    """The corpus's own entries of a word or two, or else words that go together, in alphabetical order."""
    if (
        len(own := sorted({pair for pair in pairs if all(0 < len(text.split()) < 3 for text in pair)}))
        >= size
    ):
        return own[:size]
    words = [[set(regex.findall(r"[\p{L}\p{M}]+", text)) for text in pair] for pair in pairs[:3000]]
    left, right = (Counter(word for row in words for word in row[side]) for side in (0, 1))
    both = Counter(pair for one, other in words for pair in product(one, other))
    dice = {(a, b): count / (left[a] + right[b]) for (a, b), count in both.items() if count > 1}
    best = dict(sorted(dice, key=lambda pair: (dice[pair], pair)))
    return sorted(sorted(best.items(), key=lambda pair: (-dice[pair], pair))[:size])


def audited(pairs: Pairs) -> AuditReport:
    return sl.audit(*map(list, zip(*pairs, strict=True)))


def invented(pairs: Pairs, published: set[str]) -> tuple[int, int]:
    """How many misalignments are reported outside the `published` rows, and how many within them."""
    report = audited(pairs)
    known = sum(pairs[slip.line - 1][0] in published for slip in report.slips if slip.offset)
    doubts = sum("possible misalignment" in note for note in report.notes)
    return sum(slip.offset != 0 for slip in report.slips) - known + doubts, known


def planted(
    pairs: Pairs, duration: int, avoided: set[str], published: set[str], chance: random.Random
) -> Counter[str]:
    """Delete lines from either side, and insert others `duration` lines later."""
    sides, truth = [list(side) for side in zip(*pairs, strict=True)], []
    for block in range(0, len(pairs) - _APART, _APART):
        at, side = block + 50 + chance.randrange(100), chance.randrange(2)
        if not avoided.intersection(sides[0][at - 20 : at + duration + 20]):
            del sides[side][at]
            sides[side].insert(at + duration, chance.choice(pairs)[side])
            truth.append((at + 1, -1 if side else 1))
    slips = [slip for slip in sl.audit(*sides).slips if slip.offset]
    found = sum(
        any(slip.offset == offset and slip.earliest - _NEAR <= line <= slip.latest + _NEAR for slip in slips)
        for line, offset in truth
    )
    elsewhere = [
        slip for slip in slips if not any(-20 < slip.line - line < duration + 20 for line, _ in truth)
    ]
    false = [sides[0][slip.line - 1] for slip in elsewhere if sides[0][slip.line - 1] not in published]
    for text in false:
        print("Reported, and not planted:", text, file=sys.stderr)
    return Counter(planted=len(truth), found=found, invented=len(false))


def main(data: Path, corpora: list[str], trials: int, seed: int) -> None:
    logging.getLogger("seqlab").setLevel(logging.WARNING)
    columns = ["untouched", "sorted", "shuffled", "word list", "beside planted ones"]
    print(
        "| Corpus | Invented:", ", ".join(columns), "|", *(f"{each} lines |" for each in DURATIONS), "Real |"
    )
    for name in corpora:
        chance, whole = random.Random(seed), read(data, name)
        published = {
            whole[row][0] for first in PUBLISHED.get(name, ()) for row in range(first - 3, first + 8)
        }
        pairs = [pair for pair in whole if all(pair)]
        avoided = published | {whole[row][0] for row in UNRELATED.get(name, ())}
        middle = len(pairs) // 2
        forms = [
            whole,
            sorted(pairs, key=lambda pair: len(pair[0])),
            chance.sample(pairs, len(pairs)),
            pairs[:middle] + word_list(pairs) + pairs[middle:],
        ]
        counts = [invented(form, published) for form in forms]
        rounds = -(-trials // (len(pairs) // _APART))
        sums = [
            sum((planted(pairs, duration, avoided, published, chance) for _ in range(rounds)), Counter())
            for duration in DURATIONS
        ]
        false = [*(count for count, _ in counts), sum(each["invented"] for each in sums)]
        shares = (f"{each['found']} of {each['planted']} |" for each in sums)
        print(f"| {name} | {', '.join(map(str, false))} |", *shares, f"{counts[0][1]} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--trials", type=int, default=60, help="misalignments to plant of each length, about")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
