import re
import runpy
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import SENTENCES, read, save

import seqlab as sl
from seqlab.cli.main import main
from seqlab.corpora.drafts import Draft
from seqlab.corpora.formats import usfm

ENGLISH = r"""\id MAT Test
\h Matthew
\c 1
\s The well
\r (Mark 1)
\p
\v 1 The \w well|lemma="phrear"\w* is \nd deep\nd*.
\v 2 Rain fell\f + \fr 1:2 \ft Or: \+nd evening\+nd*.\f*
\q1 all night.
\s Trade
\p
\v 3 We sell maize.\x - \xt Gen 42:2\x*
\v 4 The goat \fig Goat|src="a.jpg"\fig* ran off.
\c 2
\p
\v 1a It came
\v 1b back.
"""
SWAHILI = "\\id MAT\n\\c 1\n\\s1 Kisima\n\\p\n\\v 1 Ni kirefu.\n\\v 2 Mvua |\n"
SWAHILI += "\\v 3-4 Mahindi, mbuzi.\n\\c 2\n\\p\n\\v 1 Alirudi.\n"
PAIRS = [
    ("The well is deep.", "Ni kirefu."),
    ("Rain fell all night.", "Mvua |"),
    ("We sell maize. The goat ran off.", "Mahindi, mbuzi."),
    ("It came back.", "Alirudi."),
]
LANGUAGES = {"src_lang": "en", "tgt_lang": "sw"}


@pytest.fixture
def books(tmp_path):
    return save(tmp_path / "en/41MAT.SFM", ENGLISH), save(tmp_path / "sw/MAT.usfm", SWAHILI)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scripture")


def markers(text):
    return re.findall(r"(?m)^\\(?:[cv] \S+|\w+)", text)


def test_verses_are_paired_by_reference_without_markup(books):
    assert read(*books) == read(*(book.parent for book in books)) == PAIRS
    assert read(*(book.with_name(f"*{book.suffix}") for book in books)) == PAIRS
    pairs = sl.read_parallel(*books, **LANGUAGES)
    assert list(zip(pairs["ref"], pairs["line"], strict=True)) == [
        ("MAT 1:1", 7),
        ("MAT 1:2", 8),
        ("MAT 1:3", 12),
        ("MAT 2:1", 16),
    ]
    for source in (books[1], books[1].parent):
        assert list(sl.read_documents(source)["text"]) == [pair[1] for pair in PAIRS]


def test_headings_are_an_option(books):
    assert [pair for pair in read(*books, headings=True) if pair not in PAIRS] == [
        ("The well", "Kisima"),
        ("Trade", ""),
    ]


def test_books_and_chapters_can_be_held_out(books):
    assert read(*books, books="mat 2") == PAIRS[3:]
    assert read(*books, books="NT, -MAT 2") == read(*books, books=["-MAT 2-28"]) == PAIRS[:3]
    for choice, message in {
        "MRK": "no verse of",
        "MATT": "Did you mean 'MAT'",
        "MAT 3-1": "backwards",
    }.items():
        with pytest.raises(sl.InputError, match=message):
            read(*books, books=choice)
    with pytest.raises(sl.InputError, match="no reference"):
        read([("a", "b")], books="MAT")


VERSES = st.lists(st.tuples(st.integers(1, 3), SENTENCES, st.booleans()), min_size=1, max_size=6)


def numbered(verses):
    first = 1
    for size, text, has_note in verses:
        yield f"{first}-{first + size - 1}" if size > 1 else str(first), text, has_note
        first += size


def as_usfm(verses):
    note = "\\f + \\ft Note.\\f*\n\\s Heading\n\\q1"
    return "\\id GEN\n\\c 1\n\\p\n" + "".join(
        f"\\v {n} {text}{note * has}\n" for n, text, has in numbered(verses)
    )


def as_usx(verses):
    note = '<note style="f" caller="+">Note.</note></para><para style="s">Heading</para><para style="q1">'
    body = "".join(
        f'<verse number="{n}"/>{escape(text)}{note * has}<verse eid="x"/>'
        for n, text, has in numbered(verses)
    )
    return f'<usx><book code="GEN"/><chapter number="1"/><para style="p">{body}</para></usx>'


@settings(max_examples=30)
@given(one=VERSES, other=VERSES)
def test_any_ranges_keep_all_the_text_in_order(folder, one, other):
    pairs = read(save(folder / "a.txt", as_usfm(one)), save(folder / "b.xml", as_usx(other)))
    for side, verses in enumerate((one, other)):
        assert " ".join(pair[side] for pair in pairs if pair[side]) == " ".join(text for _, text, _ in verses)


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([*re.findall(r"\\\+?\w+\*?", ENGLISH), "|", "1", "a", "\n", "\\", "\\*", "\\esb"]),
        max_size=10,
    )
)
def test_broken_markup_gives_verses_or_a_message(folder, tokens):
    try:
        texts = sl.read_documents(
            save(folder / "c.sfm", "\\id MAT\n\\c 1\n\\p\n\\v 9 First.\n\\v 10 " + " ".join(tokens))
        )["text"]
    except sl.InputError as error:
        assert "line" in str(error)
    else:
        assert texts[0] == "First."


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\c 2\n", "", "line 15, repeats MAT 1:1 of line 7|line 15, repeats"),
        ("\\v 3", "\\v3", r"line 12, has the unknown marker \\v3"),
        ("\\v 3", "\\v 3-99999999", "line 12, has the verse number"),
        (".\\f*\n\\q1 all night.\n\\s Trade\n\\p", "", r"line 8, opens \\f"),
        ("maize", "\\nd a " * 500, "limit of 100 levels"),
        ("maize", "a" * 300_000, "Start each verse on a new line"),
    ],
    ids=range(6),
)
def test_mistakes_are_named(books, old, new, message):
    save(books[0], ENGLISH.replace("1a", "1").replace(old, new))
    with pytest.raises(sl.InputError, match=message):
        read(*books)


def test_a_long_book_is_parsed_in_stretches(books, monkeypatch):
    monkeypatch.setattr(usfm, "_USUAL", 1)
    assert read(*books) == PAIRS


class TestVersification:
    def projects(self, tmp_path, numbers):
        texts = [
            "\\id PSA\n\\c 3\n\\d Of David.\n\\q1\n\\v 1 Many foes.\n\\id MAL\n\\c 4\n\\p\n\\v 1 The day.",
            "\\id PSA\n\\c 3\n\\p\n\\v 1 Ya Daudi.\n\\v 2 Maadui.\n\\id MAL\n\\c 3\n\\p\n\\v 19 Siku.",
        ]
        for name, text, number in zip("ab", texts, numbers, strict=True):
            save(tmp_path / name / "books.SFM", text)
            if number:
                save(
                    tmp_path / name / "Settings.xml",
                    f"<ScriptureText><Versification>{number}</Versification></ScriptureText>",
                )
        return tmp_path / "a", tmp_path / "b"

    MAPPED = (("Of David.", "Ya Daudi."), ("Many foes.", "Maadui."), ("The day.", "Siku."))

    def test_the_projects_own_are_mapped(self, tmp_path):
        assert tuple(read(*self.projects(tmp_path, (4, 1)))) == self.MAPPED

    def test_unknown_ones_are_reported_and_can_be_given(self, tmp_path, said):
        projects = self.projects(tmp_path, (None, None))
        read(*projects)
        assert "different verses in 1 chapter: ['PSA 3']" in said()
        assert tuple(read(*projects, versification=("eng", "org"))) == self.MAPPED

    def test_others_need_their_file(self, tmp_path):
        projects = self.projects(tmp_path, (5, 1))
        with pytest.raises(sl.InputError, match=r"rsc\.vrs"):
            read(*projects)
        rules = save(tmp_path / "own.vrs", "PSA 3:0-1 = PSA 3:1-2\nMAL 4:1 = MAL 3:19")
        assert tuple(read(*projects, versification=(rules, None))) == self.MAPPED

    def test_custom_changes_apply(self, tmp_path):
        projects = self.projects(tmp_path, (1, 1))
        save(projects[0] / "custom.vrs", "PSA 3:0-1 = PSA 3:1-2\nMAL 4:1 = MAL 3:19")
        assert tuple(read(*projects)) == self.MAPPED


def test_notices_are_about_the_chosen_books(books, capsys):
    books[0].write_text(ENGLISH + "\\c 3\n\\p\n\\v 1 Untranslated.\n", "utf-8")
    read(*books)
    assert "merged 1 row" in (notices := capsys.readouterr().err) and "MAT 3:1" in notices
    assert read(*books, books="MAT 2") == PAIRS[3:]
    assert "merged" not in (notices := capsys.readouterr().err) and "MAT 3:1" not in notices


@pytest.mark.parametrize("flag", ["--valid-books", "--valid-split"])
def test_a_part_of_the_validation_data_needs_that_data(flag, books, tmp_path, capsys):
    command = ["train", "translation", "--model", "none", "--src-lang", "en", "--tgt-lang", "sw", flag, "MAT"]
    assert main([*command, "--train", *map(str, books), "--output-dir", str(tmp_path / "run")]) == 2
    assert f"{flag} chooses a part of --valid" in capsys.readouterr().err


def test_a_book_pairs_with_ebible(books, tmp_path):
    save(tmp_path / "vref.txt", "MAT 1:1\nMAT 1:2\nMAT 1:3\nMAT 1:4\nMAT 2:1\n")
    assert (
        read(books[0], save(tmp_path / "sw.txt", "Ni kirefu.\nMvua |\nMahindi, mbuzi.\n<range>\nAlirudi.\n"))
        == PAIRS
    )
    with pytest.raises(sl.InputError, match="no verse numbers"):
        read(books[0], ["a"])


def test_the_new_testaments_come_back_as_ebible_gives_them(data, tmp_path):
    drafting = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/drafting.py"))
    ebible, full_pairs = data / "translation/ebible", drafting["full_pairs"]
    projects = [
        drafting["write_project"](ebible, language, tmp_path / language) for language in ("en", "bkw")
    ]
    expected = full_pairs(
        sl.read_parallel(ebible / "engwebp.txt", ebible / "bkw.txt", **LANGUAGES, books="NT")
    )
    assert full_pairs(sl.read_parallel(*projects, **LANGUAGES)) == expected and len(expected) == 7941


class TestDrafts:
    @settings(max_examples=30)
    @given(
        st.lists(st.one_of(SENTENCES, st.sampled_from(["\\v 9 a", "a~b | c", ""])), min_size=9, max_size=9)
    )
    def test_any_translation_keeps_the_structure(self, folder, texts):
        draft = Draft(str(save(folder / "source.SFM", ENGLISH)), usfm.USFM, "utf-8")
        text = "\n".join(draft.lines(texts))
        assert (
            markers(text) == markers(ENGLISH) and "\\f + \\fr 1:2 \\ft Or: \\+nd evening\\+nd*.\\f*" in text
        )
        assert list(sl.read_documents(save(folder / "draft.SFM", text))["text"]) == [
            texts[i] for i in (2, 3, 5, 6, 7, 8)
        ]

    def test_each_text_has_a_place_that_a_reader_can_find(self, books):
        english, swahili = (Draft(str(book), usfm.USFM, "utf-8") for book in books)
        assert english.places[:3] == ["MAT \\h", "MAT \\s before 1:1", "MAT 1:1"] and english.asides == 4
        assert "MAT 1:3-4" in swahili.places

    def test_the_command_writes_a_book(self, books, tiny_folder, tmp_path, said):
        model, options = (
            str(tiny_folder("t5")),
            ["--src-lang", "en", "--tgt-lang", "de", "--max-new-tokens", "4"],
        )
        assert (
            main(["translate", model, str(books[0]), "--output", str(tmp_path / "draft.SFM"), *options]) == 0
        )
        assert markers(text := (tmp_path / "draft.SFM").read_text("utf-8")) == markers(ENGLISH)
        assert "texts (MAT \\h, " in said() and "(number" not in said()
        expected = sl.Translator(model, src_lang="en", tgt_lang="de").translate(
            [PAIRS[0][0]], max_new_tokens=4
        )
        assert sl.read_documents(tmp_path / "draft.SFM")["text"][0] == " ".join(expected[0].split())
        assert "maize" not in text and "\\r (Mark 1)" in text
