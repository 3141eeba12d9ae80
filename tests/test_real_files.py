"""Every file of the test corpora reads, with the number of rows that their README gives."""

import re

import pytest

import seqlab as sl


def pairs(source, target):
    return lambda *paths: sl.read_parallel(*paths, src_lang=source, tgt_lang=target)


def papers(path):
    return sl.read_summaries(path, document="source", summary="target")


def each(template, read, **counts):
    return {template.replace("*", name): (read, count) for name, count in counts.items()}


FILES = {
    **each(
        "translation/multi30k/*.en translation/multi30k/*.de",
        pairs("en", "de"),
        train=29_000,
        val=1014,
        test2016=1000,
    ),
    **each("translation/mafand-en-yor/*.json", pairs("en", "yo"), train=6644, dev=1544, test=1558),
    **each("translation/mafand-fr-ewe/*.tsv", pairs("fr", "ewe"), train=2026, dev=1414, test=1563),
    **each(
        "translation/nicolingua-en-nqo/*.eng_Latn translation/nicolingua-en-nqo/*.nqo_Nkoo",
        pairs("en", "nqo"),
        phrases=7001,
    ),
    **each("translation/ebible/*.txt", sl.read_documents, engwebp=41_899, bkw=41_899, vref=41_899),
    "translation/tico19/en-km.tmx": (pairs("en", "km"), 500),
    "scripts/extra/nqo.txt": (sl.read_documents, 120),
    **each("summarization/scitldr/*.jsonl", papers, train=1992, dev=619, test=618),
    **each("text/wikitext-2/*.txt", sl.read_documents, valid=3760, test=4358),
    "text/wikipedia/articles.txt": (sl.read_documents, 30),
    # Of the 191 trees of messages, three have lost their root.
    **each("chat/oasst1_*.jsonl", sl.read_conversations, messages=188, as_guanaco=188, as_sharegpt=188),
    **each("chat/*.jsonl", sl.read_conversations, dolly=100, messages_gsm8k=200, messages_tools=86),
    **each("chat/*.json", sl.read_conversations, alpaca=999, sharegpt_tools=150, messages_image=6),
    **each("chat/llava_*_image.json", sl.read_conversations, single=4, multi=2),
}


@pytest.mark.parametrize("names", FILES)
def test_counts(data, names):
    read, count = FILES[names]
    assert len(read(*(data / name for name in names.split()))) == count


def test_the_declarations(data):
    listed = re.findall(
        r"^\| `(\w+\.txt)` \| .* \| (\d+) \|$", (data / "README.md").read_text("utf-8"), re.MULTILINE
    )
    files = list(sl.read_documents(data / "scripts/udhr")["file"])
    assert len(listed) == 42
    assert {name: files.count(name) for name in set(files)} == {name: int(count) for name, count in listed}


def test_no_file_is_left_out(data):
    files = {path.relative_to(data).as_posix() for path in data.glob("*/**/*") if path.is_file()}
    corpora = {name for name in files if not name.startswith(("licenses/", "scripts/udhr/"))}
    assert corpora == {name for names in FILES for name in names.split()}


def test_verses(data):
    verses = pairs("en", "bkw")(data / "translation/ebible/engwebp.txt", data / "translation/ebible/bkw.txt")
    rows = verses.to_list()
    assert len(rows) == 41_899 - 8
    assert sum(all(row["translation"].values()) for row in rows) == 7941
    assert not any("<range>" in row["translation"]["bkw"] for row in rows)
    [joined] = [row for row in rows if row["line"] == 24_366]
    english = (data / "translation/ebible/engwebp.txt").read_text("utf-8").split("\n")
    assert (joined["ref"], joined["translation"]["en"]) == ("MRK 3:9", " ".join(english[24_365:24_367]))
