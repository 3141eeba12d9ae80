"""Write eBible's English and Bekwel New Testaments as Paratext projects, read them back, and draft a book."""

import argparse
import os
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import Dataset

import seqlab as sl
from seqlab.cli.main import main as seqlab

LANGUAGES = {"src_lang": "en", "tgt_lang": "bkw"}
FILES = {"en": "engwebp.txt", "bkw": "bkw.txt"}


def marked_up(number: str, text: str, place: int) -> str:
    """A verse. Some get a heading, a footnote, a word with attributes or a line of poetry."""
    words = text.split(" ")
    if place % 3 == 0:
        words[0] = f'\\w {words[0]}|strong="G{place}"\\w*'
    if place % 7 == 0:
        words[-1] += f"\\f + \\fr {number} \\ft {text[:30]}\\f*"
    if place % 5 == 0:
        words.insert(len(words) // 2, "\n\\q1")
    heading = f"\\s1 {' '.join(text.split()[:4])}\n\\p\n" if number.endswith("1") else ""
    return f"{heading}\\v {number} {' '.join(words)}\n"


def write_project(ebible: Path, language: str, folder: Path) -> Path:
    """The New Testament of one language, in eBible's own versification."""
    refs, texts = ((ebible / name).read_text("utf-8").split("\n") for name in ("vref.txt", FILES[language]))
    verses: list[list] = []
    for row in range(refs.index("MAT 1:1"), refs.index("REV 22:21") + 1):
        book, chapter, verse = refs[row].replace(":", " ").split()
        if texts[row] == "<range>":
            verses[-1][2] = f"{verses[-1][2].partition('-')[0]}-{verse}"
        elif texts[row].strip():
            verses.append([book, chapter, verse, texts[row].strip(), row])
    folder.mkdir()
    (folder / "Settings.xml").write_text("<ScriptureText><Versification>1</Versification></ScriptureText>")
    for number, (book, own) in enumerate(groupby(verses, lambda each: each[0]), 41):
        chapters = (
            f"\\c {chapter}\n\\p\n" + "".join(marked_up(*each[2:]) for each in part)
            for chapter, part in groupby(own, lambda each: each[1])
        )
        (folder / f"{number}{book}{language}.SFM").write_text(f"\\id {book}\n{''.join(chapters)}", "utf-8")
    return folder


def full_pairs(pairs: Dataset) -> list[tuple[str, ...]]:
    rows = pairs.to_list()
    return [(row["ref"], *row["translation"].values()) for row in rows if all(row["translation"].values())]


def main(data: Path, book: str, steps: int, model: str) -> None:
    ebible = data / "translation/ebible"
    with TemporaryDirectory() as scratch:
        projects = [write_project(ebible, language, Path(scratch, language)) for language in FILES]
        expected = full_pairs(sl.read_parallel(*(ebible / name for name in FILES.values()), **LANGUAGES))
        found = full_pairs(sl.read_parallel(*projects, **LANGUAGES))
        print(f"{len(found):,} pairs from USFM, {len(expected):,} from eBible; the same: {found == expected}")
        pairs = sl.read_parallel(*projects, **LANGUAGES, books=f"NT, -{book}")
        task = sl.Translation(model, pairs, **LANGUAGES, subwords=1000, trim=True)
        run = sl.train(task, Path(scratch, "run"), steps=steps, batch_tokens=1024, lr=2e-3)
        [source], [reference] = (list(project.glob(f"*{book}*")) for project in projects)
        draft = Path(scratch, "draft.SFM")
        options = ["--output", str(draft), "--max-new-tokens", "80", "--no-repeat-ngram-size", "2"]
        seqlab(["translate", str(run.model_dir), str(source), *options])
        print(draft.read_text("utf-8")[:900])
        for name, path in {"The draft": draft, "The English source": source}.items():
            _, outputs, references = zip(
                *full_pairs(sl.read_parallel(path, reference, **LANGUAGES)), strict=True
            )
            score = sl.translation_scores(outputs, references)["chrf"]
            print(f"{name}: chrF++ {score:.1f} on {len(outputs)} verses")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--book", default="PHM", help="the book to hold out")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--model", default="google-t5/t5-small")
    main(**vars(parser.parse_args()))
