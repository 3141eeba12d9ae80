"""The four language pairs, and the fixed samples on which they are scored."""

from pathlib import Path

from datasets import Dataset

import seqlab as sl

LANGUAGES = {"yor": "Yoruba", "bkw": "Bekwel", "ewe": "Ewe", "nqo": "N'Ko"}
SAMPLE, LONGEST = 128, 200  # the examples of a split that are scored, and the characters in their targets


def direction(language: str) -> dict[str, str]:
    return {"src_lang": "fr" if language == "ewe" else "en", "tgt_lang": language}


def _whole_splits(language: str, data: Path) -> list[Dataset]:
    sides, folder = direction(language), data / "translation"
    if language in ("yor", "ewe"):
        pattern = "mafand-en-yor/{}.json" if language == "yor" else "mafand-fr-ewe/{}.tsv"
        return [sl.read_parallel(folder / pattern.format(name), **sides) for name in ("train", "dev", "test")]
    files = {
        "bkw": ("ebible/engwebp.txt", "ebible/bkw.txt"),
        "nqo": ("nicolingua-en-nqo/phrases.eng_Latn", "nicolingua-en-nqo/phrases.nqo_Nkoo"),
    }
    pairs = sl.read_parallel(*(folder / name for name in files[language]), **sides)
    return list(
        sl.split(pairs.filter(lambda row: all(row["translation"].values())), valid=400, test=400).values()
    )


def _short(corpus: Dataset, language: str) -> Dataset:
    return corpus.filter(lambda row: 0 < len(row["translation"][language]) <= LONGEST).shuffle(seed=0)


def splits(language: str, data: Path) -> list[Dataset]:
    """The training corpus, and samples of the validation and test splits."""
    train, *held = _whole_splits(language, data)
    return [train, *(_short(each, language).select(range(SAMPLE)) for each in held)]


def tuning_sample(language: str, data: Path) -> Dataset:
    """Other validation examples, on which decoding is tuned. The validation sample then judges it fairly."""
    return _short(_whole_splits(language, data)[1], language).select(range(SAMPLE, 2 * SAMPLE))
