"""The formats beyond text, CSV and JSON, in every reader."""

import csv
import datetime
import gzip
import io
import json
import re
import time
import zipfile
from xml.sax.saxutils import escape

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

import seqlab as sl
from seqlab.corpora import limits
from seqlab.corpora.audit.exports import write_table
from seqlab.corpora.formats import workbooks

PAIRS = [("Good morning", "Ẹ káàárọ̀"), ("NA", "007")]
TABLE = [("en", "yo"), *PAIRS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def save(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    content = text.encode(encoding)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def save_book(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def rewrite_sheet(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, change(text) if name.endswith("sheet1.xml") else text)
    return path


def save_table(path, table):
    header, *rows = table
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if ".xlsx" in path.suffixes:
        return save_book(path, Sheet=table)
    if ".parquet" in path.suffixes:
        parquet.write_table(pa.Table.from_pylist(records), path)
        return path
    if ".jsonl" in path.suffixes:
        return save(path, "".join(json.dumps(record) + "\n" for record in records))
    csv.writer(text := io.StringIO(), delimiter="\t" if ".tsv" in path.suffixes else ";").writerows(table)
    return save(path, "\ufeff" + text.getvalue())


def tmx(*units, start=""):
    def unit(segments):
        return "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in segments)

    body = "".join(f"<tu><prop type='x'>note</prop>{unit(each)}</tu>\n" for each in units)
    return f'{start}<tmx version="1.4"><header/><body>\n{body}</body></tmx>'


def pairs_of(dataset):
    return [tuple(row.values()) for row in dataset["translation"]]


def dataset(*sources, src_lang="en", tgt_lang="yo", **options):
    return sl.read_parallel(*sources, src_lang=src_lang, tgt_lang=tgt_lang, **options)


def read(*sources, **options):
    return pairs_of(dataset(*sources, **options))


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "tsv.gz", "jsonl.gz", "xlsx", "parquet"])
@pytest.mark.parametrize("as_pattern", [False, True])
def test_every_reader_takes_every_table(tmp_path, kind, as_pattern):
    def saved(first, second):
        header, rows = (f" {second.upper()}", "id", first.title()), [(b, "1", a) for a, b in PAIRS]
        if not as_pattern:
            return save_table(tmp_path / f"{first}.{kind}", [header, *rows])
        for number, row in zip((9, 10), rows, strict=True):
            save_table(tmp_path / f"{first}-{number}.{kind}", [header, row])
        return tmp_path / f"{first}-*.{kind}"

    assert read(saved("en", "yo")) == PAIRS
    summaries = sl.read_summaries(saved("document", "summary"))
    assert [(row["document"], row["summary"]) for row in summaries] == PAIRS
    documents = sl.read_documents(saved("text", "note"))
    assert list(documents["text"]) == [en for en, _ in PAIRS]
    chats = sl.read_conversations(saved("prompt", "completion"))
    assert [tuple(turn["content"] for turn in row) for row in chats["messages"]] == PAIRS
    if as_pattern:
        for name, each in {"document": summaries, "text": documents, "prompt": chats}.items():
            assert each[1]["file"] == str(tmp_path / f"{name}-10.{kind}")


class TestDocumentTables:
    def test_commas_in_a_single_column_are_text(self, tmp_path):
        path = save(tmp_path / "a.csv", 'Stories\n\nText\nOne, two; three\n"Four,\n""five"""\n')
        assert list(sl.read_documents(path)["text"]) == ["One, two; three", 'Four,\n"five"']

    def test_a_position_where_there_is_no_header(self, tmp_path):
        path = save(tmp_path / "a.tsv", "1\tone\n2\ttwo\n")
        assert list(sl.read_documents(path, column=1)["text"]) == ["one", "two"]
        with pytest.raises(sl.InputError, match=r"line 1,.*column=0"):
            sl.read_documents(path)

    def test_a_folder_and_a_list_take_gzip_and_patterns(self, tmp_path):
        save(tmp_path / "a.txt.gz", "one\n<range>\n")
        assert list(sl.read_documents(tmp_path)["text"]) == ["one", ""]
        assert sl.read_documents([tmp_path / "*.gz"])[0]["file"] == str(tmp_path / "a.txt.gz")


class TestWorkbooks:
    def test_a_sheet_as_people_lay_it_out(self, tmp_path, capsys):
        rows = [
            ["Phrases"],
            [],
            [None, "Yoruba ", "No.", "ENGLISH"],
            [None, "Ẹ káàárọ̀", 1, "Good morning"],
            [],
        ]
        rows += [[None, "007", datetime.date(2026, 1, 1), "NA", None, "check this"], [None, " "]]
        pairs = dataset(save_book(tmp_path / "a.xlsx", About=[["By Adé"]], Blank=[], Words=rows))
        assert (pairs_of(pairs), list(pairs["line"])) == (PAIRS, [4, 6])
        said = capsys.readouterr().err
        assert "reading the sheet 'Words', and not ['About']" in said
        assert "date" not in said

    def test_one_of_several_sheets_must_be_named(self, tmp_path):
        path = save_book(tmp_path / "a.xlsx", train=TABLE, Dev=TABLE[:2])
        with pytest.raises(sl.InputError, match=r"\['train', 'Dev'\].*a\.xlsx#train"):
            read(path)
        assert read(f"{path}#dev") == read(tmp_path / "*.xlsx#Dev") == PAIRS[:1]
        with pytest.raises(sl.InputError, match="Did you mean 'train'"):
            read(f"{path}#trian")

    def test_no_header(self, tmp_path):
        path = save_book(tmp_path / "a.xlsx", Sheet=PAIRS)
        with pytest.raises(sl.InputError, match=r"a\.xlsx#Sheet, line 1,.*columns=\(0, 1\)"):
            read(path)
        assert read(path, columns=(0, 1)) == PAIRS

    def test_cells_that_are_not_text(self, tmp_path, capsys):
        rows = [
            (7, 0.1 + 0.2),
            (True, datetime.date(2026, 1, 2)),
            ("=1+1", "#NAME?"),
            ("=2+2", "a_x000D_\nb"),
        ]
        path = save_book(tmp_path / "a.xlsx", Sheet=[TABLE[0], *rows])
        rewrite_sheet(path, lambda text: re.sub(r"<f>2\+2</f><v ?(/>|></v>)", "<f>2+2</f><v>4</v>", text))
        assert read(path) == [("7", "0.3"), ("TRUE", "2026-01-02"), ("=1+1", ""), ("4", "a\nb")]
        said = capsys.readouterr().err
        for remark in ("date.*B3", "no stored result.*A4", "error.*B4"):
            assert re.search(f"1 cell held .*{remark}", said)

    def test_a_wrongly_stated_size_loses_no_row(self, tmp_path):
        path = save_book(tmp_path / "a.xlsx", Sheet=TABLE)
        assert read(rewrite_sheet(path, lambda text: text.replace("A1:B3", "A1:A1"))) == PAIRS

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (
                lambda text: '<!DOCTYPE a [<!ENTITY a "b">]>' + text[text.index("<worksheet") :],
                "XML entities",
            ),
            (lambda text: text[:-40], "as a workbook"),
            (lambda text: text.replace('<row r="3"', '<row r="2000000000"'), "limit of 1,048,576"),
        ],
    )
    def test_damage(self, tmp_path, change, message):
        with pytest.raises(sl.InputError, match=rf"a\.xlsx.*{message}"):
            read(rewrite_sheet(save_book(tmp_path / "a.xlsx", Sheet=TABLE), change))


class TestTmx:
    UNITS = tuple([("EN-US", en), ("fr", "-"), ("yo", yo)] for en, yo in PAIRS)

    @pytest.mark.parametrize(
        ("name", "start", "encoding"),
        [
            ("a.tmx", "\ufeff", "utf-8"),
            ("a.tmx.gz", '<!DOCTYPE tmx SYSTEM "tmx14.dtd">', "utf-8"),
            ("a.xml", '<?xml version="1.0" encoding="UTF-16"?>', "utf-16"),
        ],
    )
    def test_as_tools_export_it(self, tmp_path, name, start, encoding):
        pairs = dataset(save(tmp_path / name, tmx(*self.UNITS, start=start), encoding))
        assert (pairs_of(pairs), list(pairs["line"])) == (PAIRS, [2, 3])

    def test_one_language_as_documents(self, tmp_path):
        path = save(tmp_path / "a.tmx", tmx(*self.UNITS).replace("xml:lang", "lang"))
        assert list(sl.read_documents(path, column="yo")["text"]) == [yo for _, yo in PAIRS]

    def test_a_wrongly_declared_encoding(self, tmp_path):
        path = save(tmp_path / "a.tmx", tmx([("en", "é"), ("yo", "à")]), "cp1252")
        with pytest.raises(sl.InputError, match=r"line 2,.*encoding="):
            read(path)
        assert read(path, encoding="cp1252") == [("é", "à")]

    def test_codes_gaps_and_repeats(self, tmp_path, capsys):
        marked = "<bpt>&lt;b></bpt>A<ept>&lt;/b></ept> &amp; <hi>B</hi><ph>{1<sub>alt</sub>}</ph>"
        units = [("en-GB", marked), ("yo", "x"), ("yo", "y")], [("en-US", "C")]
        assert read(save(tmp_path / "a.tmx", tmx(*units))) == [("A & B", "x"), ("C", "")]
        said = capsys.readouterr().err
        for remark in ("3 formatting codes", "several 'yo' texts in 1 unit", "'yo' is missing from 1 unit"):
            assert remark in said

    def test_variants_of_a_language(self, tmp_path):
        units = (
            [("en", "bus"), ("pt-BR", "ônibus"), ("pt-PT", "autocarro")],
            [("en", "cup"), ("pt-PT", "chávena")],
        )
        path = save(tmp_path / "a.tmx", tmx(*units))
        assert read(path, tgt_lang="pt_BR") == [("bus", "ônibus"), ("cup", "")]
        assert read(path, src_lang="pt-PT", tgt_lang="pt-BR")[0] == ("autocarro", "ônibus")
        with pytest.raises(sl.InputError, match=r"line 2,.*'pt-BR', 'pt-PT'.*columns="):
            read(path, tgt_lang="pt")
        with pytest.raises(sl.InputError, match=r"'en', 'pt-BR', 'pt-PT'"):
            read(path)

    @pytest.mark.parametrize(
        ("start", "text", "message"),
        [
            (
                '<!DOCTYPE tmx [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>',
                "&b;",
                "line 1, has the XML entity 'a'",
            ),
            ('<!DOCTYPE tmx [<!ENTITY a SYSTEM "other.txt">]>', "&a;", "line 1, has the XML entity 'a'"),
            ('<!DOCTYPE tmx SYSTEM "tmx14.dtd">', "&nbsp;", "line 2, has the XML entity 'nbsp'"),
            ("", "R&D", "line 2, is not valid XML"),
            ("<other>", "a", "not <tmx>"),
            ("", "<hi>" * 100_000, "line 2, .*limit of 100 levels"),
        ],
        ids=range(6),
    )
    def test_refusals(self, tmp_path, start, text, message):
        with pytest.raises(sl.InputError, match=rf"a\.tmx.*{message}"):
            read(save(tmp_path / "a.tmx", tmx([("en", text), ("yo", "b")], start=start)))


class TestTwoFiles:
    def two(self, folder, source, target):
        return save(folder / "a.en", source), save(folder / "a.yo.gz", target)

    def test_ranges_of_verses(self, tmp_path):
        files = self.two(tmp_path, "a\nb\nc\n\n", "X\r\n<range>\r\nZ\r\nW\r\n")
        assert read(*files) == [("a b", "X"), ("c", "Z"), ("", "W")]
        assert "ref" not in dataset(*files).column_names
        save(tmp_path / "vref.txt", "".join(f"GEN 1:{verse}\n" for verse in range(1, 5)))
        assert [(row["line"], row["ref"]) for row in dataset(*files)] == [
            (1, "GEN 1:1"),
            (3, "GEN 1:3"),
            (4, "GEN 1:4"),
        ]
        save(tmp_path / "vref.txt", "GEN 1:1\n")
        assert "ref" not in dataset(*files).column_names

    def test_keys_pair_whatever_their_order_and_spelling(self, tmp_path, capsys):
        source = "\ufeffRef\tText\r\n1-9\tnine\tss\r\n\r\n1-10\tten\r\n1-11\televen\r\n1-12\ttwelve\r\n"
        target = "01_12\tD\n01_09\tA\tss, RS\n01_10\t\tin_range\n2_1\tE\n"
        pairs = dataset(*self.two(tmp_path, source, target))
        assert pairs_of(pairs) == [("nine ten", "A"), ("eleven", ""), ("twelve", "D"), ("", "E")]
        assert (list(pairs["ref"]), list(pairs["line"])) == (["1-9", "1-11", "1-12", "2_1"], [2, 5, 6, 4])
        assert "2 references that only one of them has" in capsys.readouterr().err

    def test_tabs_are_text_when_asked(self, tmp_path):
        files = self.two(tmp_path, "1\ta\n", "1\tb\n")
        assert (read(*files), read(*files, paired_by="line")) == ([("a", "b")], [("1\ta", "1\tb")])

    @pytest.mark.parametrize(
        ("target", "message"),
        [
            ("1\tx\n2\ty\n01\tz\n", r"a\.yo\.gz, line 3, repeats the reference '01' of line 1"),
            ("1\tx\n2\ty\tand more\n", "line 2, has 'and more' after a second tab"),
            ("1\tx\n2\ty\nthe rest of it\n", "line 3, .* is not a reference"),
            ("7\tx\n8\ty\n9\tz\n", 'paired_by="key" or'),
        ],
    )
    def test_doubtful_keys(self, tmp_path, target, message):
        with pytest.raises(sl.InputError, match=message):
            read(*self.two(tmp_path, "1\ta\n2\tb\n3\tc\n", target))

    def test_patterns_pair_by_name(self, tmp_path, capsys):
        for name in ["en [1]/b10.txt", "en [1]/b2.txt", "en [1]/b3.txt", "yo/2-y", "yo/10-y", "yo/1-y"]:
            save(tmp_path / name, name)
        patterns = tmp_path / "en [1]/b*.txt", f"{tmp_path}/**/*-y"
        with pytest.raises(sl.InputError, match="wildcards must match the same"):
            read(*patterns)
        pairs = dataset(patterns[0], tmp_path / "yo/*-y")
        assert pairs_of(pairs) == [("en [1]/b2.txt", "yo/2-y"), ("en [1]/b10.txt", "yo/10-y")]
        assert pairs[1]["file"].endswith("b10.txt")
        assert "Skipped 2 files" in capsys.readouterr().err
        with pytest.raises(sl.InputError, match="both sides"):
            read(patterns[0], tmp_path / "yo/2-y")
        with pytest.raises(sl.InputError, match="No file matches"):
            read(tmp_path / "*.csv")


class TestLimits:
    @pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.tmx"])
    def test_missing_empty_and_damaged_files(self, tmp_path, name):
        with pytest.raises(sl.InputError, match="There is no file"):
            read(tmp_path / name)
        whole = save_table(tmp_path / name, TABLE).read_bytes()
        for content in (b"", whole[: len(whole) // 2]):
            (tmp_path / name).write_bytes(content)
            with pytest.raises(sl.InputError, match=name):
                read(tmp_path / name)

    def test_gzip_is_refused_before_any_row_is_read(self, tmp_path):
        (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"\n" * 10**7) * 2000)
        start = time.process_time()
        with pytest.raises(sl.InputError, match=r"a\.txt\.gz unpacks past the limit"):
            sl.read_documents(path)
        assert time.process_time() - start < 10

    def test_workbooks_and_parquet_have_the_same_limit(self, tmp_path, monkeypatch):
        book = save_book(tmp_path / "a.xlsx", Sheet=TABLE)
        rewrite_sheet(book, lambda text: text + " " * 10**7)
        repeats = save_table(tmp_path / "a.parquet", [TABLE[0], *[("a" * 1000, "b")] * 5000])
        assert (len(read(book)), len(read(repeats))) == (2, 5000)
        monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 10**6)
        with pytest.raises(sl.InputError, match="limit of 2 GB"):
            read(book)
        monkeypatch.setattr(limits, "ANY_GROWTH_BYTES", 10**6)
        for path in (book, repeats):
            with pytest.raises(sl.InputError, match="unpacks past the limit: "):
                read(path)

    def test_long_texts(self, tmp_path):
        long = "x" * (limits.MAX_CHARACTERS + 1)
        book = save_book(tmp_path / "a.xlsx", Sheet=[TABLE[0], ("a", "b")])
        for path in [
            save(tmp_path / "a.tmx", tmx([("en", long)])),
            save(tmp_path / "b.tmx", f"<tmx><!--{long * 5}"),
            save_table(tmp_path / "a.parquet", [TABLE[0], ("a", long)]),
            rewrite_sheet(
                book, lambda text: re.sub('<c r="B2".*?</c>', f'<c r="B2" t="str"><v>{long}</v></c>', text)
            ),
        ]:
            with pytest.raises(sl.InputError, match=f"{path.name}.*limit of 10,000,000"):
                read(path)


TEXT = st.text("aẹ\u0301𞤀 \t\n<>&\"'=+-@#_x0", max_size=8).map(str.strip)
WORDS = st.text("abẹ=", min_size=1, max_size=3)


@given(
    rows=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_memory_comes_back(folder, rows, encoding):
    units = ([("yo", escape(yo)), ("en", escape(en))] for en, yo in rows)
    assert read(save(folder / "any.tmx", tmx(*units), encoding)) == rows


@given(
    rows=st.lists(st.tuples(TEXT | st.sampled_from(["=1+1", "#N/A", "a\0b"]), WORDS), min_size=1, max_size=4)
)
def test_any_exported_sheet_comes_back(folder, rows):
    write_table(TABLE[0], rows, len(rows), folder / "any.xlsx")
    assert read(folder / "any.xlsx") == rows


@given(joins=st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8), order=st.randoms())
def test_ranges_join_the_same_verses_in_both_formats(joins, order):
    joins = [(False, False), *joins]
    groups = []
    for verse, pair in enumerate(joins):
        groups += [] if any(pair) else [[]]
        groups[-1].append(verse)
    expected = [
        tuple(" ".join(f"{side}.{verse}" for verse in group if not joins[verse][side]) for side in (0, 1))
        for group in groups
    ]
    verses = [
        ["<range>" if pair[side] else f"{side}.{verse}" for verse, pair in enumerate(joins)]
        for side in (0, 1)
    ]
    assert read(*verses) == expected

    def keyed(lines):
        spell = order.choice(["C-{}", "C_{:03}"]).format
        return [
            f"{spell(verse)}\t\tir"
            if text == "<range>"
            else f"{spell(verse)}\t{text}\t{'rs,ir' * (after == '<range>')}"
            for verse, (text, after) in enumerate(zip(lines, [*lines[1:], ""], strict=True))
        ]

    assert read(*map(keyed, verses), paired_by="key") == expected


@given(sides=st.tuples(*[st.dictionaries(st.integers(1, 12), WORDS)] * 2))
def test_keyed_text_loses_nothing(sides):
    sides = [{0: "first"} | side for side in sides]
    pairs = dataset(*([f"{key}\t{text}" for key, text in side.items()] for side in sides), paired_by="key")
    found = dict(zip(map(int, pairs["ref"]), pairs_of(pairs), strict=True))
    assert found == {key: (sides[0].get(key, ""), sides[1].get(key, "")) for key in sides[0] | sides[1]}


@pytest.mark.parametrize(
    "name", ["fuzz.tmx", "fuzz.xlsx", "fuzz.parquet", "fuzz.csv.gz", "fuzz.csv", "fuzz.jsonl"]
)
def test_any_damage_gives_rows_or_a_message(folder, name):
    path = folder / name
    whole = (
        save(path, tmx(*TestTmx.UNITS)) if name.endswith("tmx") else save_table(path, TABLE)
    ).read_bytes()

    @given(at=st.integers(0, len(whole) - 1), patch=st.binary(max_size=3))
    def check(at, patch):
        path.write_bytes(whole[:at] + patch + whole[at + max(1, len(patch)) :])
        try:
            assert len(read(path)) <= 4
        except sl.InputError as error:
            assert name in str(error)

    check()
