"""What the tests of file formats share."""

from hypothesis import strategies as st

import seqlab as sl

PAIRS = [
    ("The well is deep.", "Kisima ni kirefu."),
    ('"Come in," she said.', '"Karibu," alisema.'),
    ("Tea & bread.", "Chai na mkate."),
]
WORDS = st.text("abcŋẹ́߀語&<>\"',;.=#", min_size=1, max_size=6)
SENTENCES = st.lists(WORDS, min_size=1, max_size=5).map(" ".join)
CORPORA = st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=5)


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read(*sources, src_lang="en", tgt_lang="sw", **options):
    dataset = sl.read_parallel(*sources, src_lang=src_lang, tgt_lang=tgt_lang, **options)
    return [(row[src_lang], row[tgt_lang]) for row in dataset.to_dict()["translation"]]
