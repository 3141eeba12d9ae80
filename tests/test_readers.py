import csv
import io
import json
import logging
import os
import tracemalloc

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import assume, given
from hypothesis import strategies as st

from seqlab.corpora import storage
from seqlab.corpora.formats import json_files
from seqlab.corpora.formats.lines import MAX_CHARACTERS, read_lines
from seqlab.corpora.parallel import read_parallel
from seqlab.corpora.summaries import read_summaries
from seqlab.errors import InputError
from seqlab.notices import logger

PAIRS = [("Good morning", "Ẹ káàárọ̀"), ("NA", "007")]
CSV = "en,yo\nGood morning,Ẹ káàárọ̀\nNA,007\n"
RECORDS = [{"en": en, "yo": yo} for en, yo in PAIRS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")

    def save(name, text, encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return folder / name

    return save


@pytest.fixture
def notices():
    handler = logging.StreamHandler(said := io.StringIO())
    logger.addHandler(handler)
    yield said.getvalue
    logger.removeHandler(handler)


def read(*sources, src_lang="en", tgt_lang="yo", **options):
    dataset = read_parallel(*sources, src_lang=src_lang, tgt_lang=tgt_lang, **options)
    return [(row[src_lang], row[tgt_lang]) for row in dataset["translation"]]


def line_numbers(*sources):
    return list(read_parallel(*sources, src_lang="en", tgt_lang="yo")["line"])


def json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


class TestLines:
    @pytest.mark.parametrize("text", ["a\n\nb\n", "a\n\nb", "\ufeffa\r\n\r\nb\r\n", "a\r\rb\r", "a\n\r\nb\n"])
    def test_line_ends(self, saved, text):
        assert list(read_lines(saved("a.txt", text))) == ["a", "", "b"]

    @pytest.mark.parametrize("mark", "\u2028\u2029\x85\x0b\x0c\x1c\r\t")
    def test_other_breaks_are_text(self, saved, mark):
        assert read(saved("a.en", f"a{mark}b\nc\n"), saved("a.yo", "x\ny\n")) == [
            (f"a{mark}b", "x"),
            ("c", "y"),
        ]

    def test_empty_rows_are_kept(self, saved):
        files = saved("a.en", " a \n\n\nnull"), saved("a.yo", "w\nx\n\nz\n")
        assert read(*files) == [("a", "w"), ("", "x"), ("", ""), ("null", "z")]
        assert line_numbers(*files) == [1, 2, 3, 4]

    @pytest.mark.parametrize(
        ("source", "target", "message"),
        [
            ("a\nb\nc\n", "x\n", r"a\.en has 3 lines, but .*a\.yo has 1\."),
            ("a\n", "x\n\n", "ends in blank lines"),
        ],
    )
    def test_unequal_files(self, saved, source, target, message):
        with pytest.raises(ValueError, match=message):
            read(saved("a.en", source), saved("a.yo", target))

    @pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
    @pytest.mark.parametrize(
        ("name", "text"), [("a.csv", "en,yo\r\né,à\r\n"), ("a.json", '\n{"en":"é","yo":"à"}')]
    )
    def test_other_encodings_must_be_named(self, saved, name, text, encoding):
        path = saved(name, text, encoding)
        assert read(path, encoding=encoding) == [("é", "à")]
        with pytest.raises(InputError, match=("line 2.*" if encoding == "cp1252" else "") + "encoding="):
            read(path)

    def test_files_that_cannot_be_read(self, saved):
        path = saved("train.tsv", "en\tyo\n")
        with pytest.raises(InputError, match=r"Did you mean 'train\.tsv'"):
            read(path.with_name("trian.tsv"))
        with pytest.raises(InputError, match="Cannot read"):
            read(path / "within")
        os.mkfifo(pipe := path.with_name("pipe"))
        with pytest.raises(InputError, match="is a pipe"):
            read(pipe)
        with pytest.raises(InputError, match="Unknown encoding"):
            read(path, encoding="utf-9")


CLEAN = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": CSV.replace(",", ";"),
    "declared.csv": "sep=;\n" + CSV.replace(",", ";"),
    "tabs.txt": CSV.replace(",", "\t"),
    "commas.TSV": CSV,
    "spaces.csv": CSV.replace("en,yo", " EN , Yo "),
    "names.csv": CSV.replace("en,yo", "English,Yoruba"),
    "codes.csv": CSV.replace("en,yo", "eng_Latn,yor"),
    "roles.csv": CSV.replace("en,yo", "Source,Target"),
    "title.csv": "Phrases,\nExported,today\n,\n\n" + CSV,
    "blank.csv": CSV.replace("\n", "\n\n"),
    "padded.csv": CSV + ",\n,\n",
    "joined.csv": CSV.replace("NA", "\ufeffen,yo\nNA"),
    "reordered.csv": ",yo,notes,en,\n1,Ẹ káàárọ̀,,Good morning,\n2,007,x,NA\n",
    "quoted.tsv": '"en"\t"yo"\n"Good morning"\t"Ẹ káàárọ̀"\n"NA"\t"007"\n',
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.json": json_lines({"id": 1, "translation": record} for record in RECORDS),
    "windows.jsonl": "\ufeff" + json_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "pairs.json": json.dumps(PAIRS),
    "pairs.jsonl": json_lines(PAIRS),
    "header.json": json.dumps([("yo", "en"), *(pair[::-1] for pair in PAIRS)]),
    "case.jsonl": json_lines([RECORDS[0], {"YO": "007", "En": "NA"}]),
}

REFUSED = {
    "empty.csv": ("\n", "is empty"),
    "header.csv": ("en,yo\n", "has no rows"),
    "empty.json": ("[]", "has no rows"),
    "one.txt": ("Hello, friend.\nYes, please.\n", "one text file for each language"),
    "words.tsv": ("dog\tajá\ncat\tológbò\n", r"line 1,.*columns=\(0, 1\)"),
    "first-word.tsv": ("en\ton\nde\tof\n", r"columns=\(0, 1\)"),
    "labels.csv": ("Original text,Checked text\na,b\n", r"'Original text', 'Checked text'.*columns="),
    "french.csv": ("en,fr\na,b\n", r"\['en', 'fr'\]"),
    "three.jsonl": ('{"en": "a", "x": "b", "y": "c"}', "columns="),
    "twice.csv": ("en,yo,yo\na,b,c\n", "several columns"),
    "comma.csv": ("en,yo\na,b\nWell, yes,c\n", "line 3, has 3 cells"),
    "tab.tsv": ("en\tyo\na\tb\tc\n", "line 2, has 3 cells"),
    "unclosed.csv": ('en,yo\na,b\n"c,d\ne,f\n', "line 3, is not valid CSV"),
    "broken.jsonl": (json_lines(RECORDS) + "{'en': 1}\n", "line 3, is not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], "cut short"),
    "comma.json": (json.dumps(RECORDS).replace("},", "}"), "comma"),
    "twice.jsonl": ('{"en": "a", "yo": "b", "yo": "c"}', "'yo' twice"),
    "list.jsonl": ('{"en": "a", "yo": ["b", "c"]}', "line 1, holds"),
    "surrogate.jsonl": ('{"en": "a", "yo": "\\ud800"}', "surrogate"),
    "strings.jsonl": ('"a"\n', "must be a dict"),
    "sheet.xlsx": ("PK", "as CSV"),
    "deep.json": ("[" * 100_000, "limit of 100 levels"),
    "nested.jsonl": ('{"en": "a", "yo": "b", "x": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
}


class TestFiles:
    @pytest.mark.parametrize("name", CLEAN)
    def test_files_as_people_save_them(self, saved, name):
        assert read(saved(name, CLEAN[name])) == PAIRS

    @pytest.mark.parametrize("name", REFUSED)
    def test_refusals_name_the_file_and_the_cause(self, saved, name):
        text, message = REFUSED[name]
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read(saved(name, text))

    @pytest.mark.parametrize(("name", "start"), [("long.tsv", "en\tyo\na\t"), ("long.json", '\n{"en": "')])
    def test_length_limit(self, saved, name, start):
        with pytest.raises(InputError, match=r"line 2,.*limit of 10,000,000"):
            read(saved(name, start + "x" * (MAX_CHARACTERS + 1)))

    def test_long_cells_are_read(self, saved):
        assert read(saved("a.csv", "en,yo\na," + "x" * 200_000)) == [("a", "x" * 200_000)]

    def test_line_numbers_are_the_files(self, saved, notices):
        path = saved("a.csv", 'Title\nen,yo\n"a\nb",c\n\n,\nd\n')
        assert read(path) == [("a\nb", "c"), ("", ""), ("d", "")]
        assert line_numbers(path) == [3, 6, 7]
        assert "too few cells in 1 row" in notices()
        assert "skipped 1 line above the header: ['Title']" in notices()
        assert line_numbers(saved("a.jsonl", CLEAN["windows.jsonl"])) == [1, 3]
        assert line_numbers(saved("a.json", CLEAN["array.json"])) == [2, 6]

    def test_json_numbers_and_gaps(self, saved, notices):
        path = saved("a.jsonl", '{"en": 1.50}\n{"en": null, "yo": "null"}\n{"en": NaN, "yo": 1e3}')
        assert read(path) == [("1.50", ""), ("", "null"), ("", "1e3")]
        assert "missing from 1 row" in notices()

    @pytest.mark.parametrize(
        "rows",
        [
            [('"Come', "a"), ("b", "c"), ('here," she said.', "d")],
            [('"Come', "a"), ('here"', "b")],
            [("a", '"Come'), ("b", 'here"')],
            [('"Yes."', '"Oui."'), ('a 5" nail', "b")],
            [('"Yes" or "no"', "a")],
        ],
    )
    def test_quotes_in_raw_tsv_are_text(self, saved, rows):
        assert read(saved("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("en", "yo"), *rows]))) == rows

    def test_quotes_that_could_be_either_are_kept_with_a_notice(self, saved, notices):
        assert read(saved("a.tsv", 'en\tyo\n"Yes."\tb\n')) == [('"Yes."', "b")]
        assert "kept the quotation marks around 1 cell" in notices()

    def test_a_changed_file_is_read_anew(self, saved):
        path = saved("a.csv", "en,yo\na,b\n")
        before, stat = read_parallel(path, src_lang="en", tgt_lang="yo"), path.stat()
        os.utime(saved("a.csv", "en,yo\na,c\n"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
        after = read_parallel(path, src_lang="en", tgt_lang="yo")
        assert after[0]["translation"]["yo"] == "c"
        assert before._fingerprint != after._fingerprint

    @pytest.mark.parametrize("name", ["large.json", "large.tsv"])
    def test_large_files_are_streamed_to_disk(self, saved, monkeypatch, name):
        monkeypatch.setattr(storage, "_IN_MEMORY_BYTES", 1 << 20)
        rows = [("en", "yo"), *((str(number), "x" * 1000) for number in range(20_000))]
        path = saved(name, json.dumps(rows) if name.endswith("json") else "\n".join(map("\t".join, rows)))
        tracemalloc.start()
        dataset = read_parallel(path, src_lang="en", tgt_lang="yo")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < path.stat().st_size / 2
        assert dataset.cache_files
        assert (len(dataset), dataset[-1]["translation"]["en"]) == (20_000, "19999")


class TestColumns:
    def test_the_one_other_column_is_taken_aloud(self, saved, notices):
        assert read(saved("a.csv", "id,bkw,en\n1,b,a\n"), tgt_lang="Bekwel") == [("a", "b")]
        assert "'bkw' as Bekwel" in notices()

    def test_direction_follows_the_names(self, saved, notices):
        assert read(saved("a.csv", CSV), src_lang="yo", tgt_lang="en") == [pair[::-1] for pair in PAIRS]
        assert notices() == ""

    def test_two_scripts_of_one_language(self):
        records = [{"zho_Hant": "貓", "zho_Hans": "猫", "en": "cat"}]
        assert read(records, src_lang="zho_Hans", tgt_lang="zho_Hant") == [("猫", "貓")]
        with pytest.raises(InputError, match="several columns"):
            read(records, tgt_lang="zh")
        with pytest.raises(InputError, match="columns="):
            read([{"zh": "猫", "chinese": "貓"}], src_lang="zho_Hans", tgt_lang="zho_Hant")

    def test_named_columns_are_never_guessed(self, saved):
        path = saved("a.csv", "Checked text,Original\nb,a\n")
        assert read(path, columns=("original", "checked_text")) == [("a", "b")]
        with pytest.raises(InputError, match="Checked text"):
            read(path, columns=("original", "chk"))

    def test_sentences_without_a_header_are_read_in_order(self, saved, notices):
        assert read(saved("a.tsv", "Hello, you.\tBáwo ni?\nNo\tRárá\n")) == [
            ("Hello, you.", "Báwo ni?"),
            ("No", "Rárá"),
        ]
        assert "no header" in notices()

    def test_positions(self, saved):
        assert read(saved("a.csv", "1;ajá;dog\n2;ẹja;fish\n"), columns=(2, 1)) == [
            ("dog", "ajá"),
            ("fish", "ẹja"),
        ]
        assert read(saved("a.csv", CSV), columns=(0, 1)) == PAIRS
        assert read(saved("a.csv", "de,ti\nen,yo\n"), columns=(0, 1)) == [("de", "ti"), ("en", "yo")]
        with pytest.raises(InputError, match="from 0 to 1"):
            read(saved("a.csv", CSV), columns=(1, 2))

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"tgt_lang": "en"}, "en_new"),
            ({"tgt_lang": None}, "language code"),
            ({"columns": "ab"}, "must be a pair"),
            ({"columns": ("en", "en")}, "two different"),
            ({"columns": ("en", 1)}, "two different"),
        ],
    )
    def test_bad_options(self, options, message):
        with pytest.raises(InputError, match=message):
            read(RECORDS, **options)


class TestInMemory:
    @pytest.mark.parametrize(
        "source",
        [
            PAIRS,
            RECORDS,
            pd.DataFrame(RECORDS),
            pd.DataFrame(PAIRS),
            pd.DataFrame(PAIRS).to_numpy(),
            Dataset.from_list(RECORDS).with_format("pandas"),
            Dataset.from_dict({"translation": RECORDS[::-1]}).select([1, 0]),
        ],
    )
    def test_objects(self, source):
        assert read(source) == PAIRS
        assert line_numbers(source) == [1, 2]

    def test_two_lists_or_an_iterator(self):
        assert read(*zip(*PAIRS, strict=True)) == read(iter(PAIRS)) == PAIRS

    def test_missing_values_are_empty(self):
        frame = pd.DataFrame({"en": ["a", None], "yo": pd.array([None, 7], "Int64")})
        assert read(frame) == [("a", ""), ("", "7")]

    def test_reading_again_keeps_line_numbers(self, saved):
        pairs = read_parallel(saved("a.csv", CSV), src_lang="en", tgt_lang="yo")
        assert line_numbers(pairs.select([1])) == [3]

    @pytest.mark.parametrize(
        ("source", "message"),
        [
            (DatasetDict(train=Dataset.from_list(RECORDS)), "pass one of them"),
            ([("a", "b"), ("c", "d", "e")], "row 2"),
            (["ab", "cd"], "row 1"),
            ([], "no rows"),
            (None, "must be a path"),
        ],
    )
    def test_mistakes_are_named(self, source, message):
        with pytest.raises(InputError, match=message):
            read(source)


TEXT = st.text("aé \t\n,;|\"'\\{}[]\u2028", max_size=8).map(str.strip)
ROWS = st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=6)


@given(
    rows=ROWS, separator=st.sampled_from(",;\t"), quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
)
def test_any_written_table_comes_back(saved, rows, separator, quoting):
    assume(any(rows[-1]))  # empty rows below a table are padding
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows([("en", "yo"), *rows])
    assert read(saved("any.csv", text.getvalue())) == rows


@given(rows=ROWS, indent=st.sampled_from([None, 1]), array=st.booleans(), window=st.integers(1, 40))
def test_any_json_comes_back_wherever_the_window_falls(saved, rows, indent, array, window):
    records = [{"en": en, "extra": [True, None, -1.5e-7, "𞤀"], "yo": yo} for en, yo in rows]
    text = "\n".join(json.dumps(value, indent=indent) for value in ([records] if array else records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_WINDOW", window)
        assert read(saved("any.json", text)) == rows


@pytest.mark.parametrize("window", range(1, 16))
def test_a_number_cut_by_the_window_stays_whole(saved, monkeypatch, window):
    monkeypatch.setattr(json_files, "_WINDOW", window)
    assert read(saved("a.jsonl", '["a", 123.5e-10]')) == [("a", "123.5e-10")]


class TestSummaries:
    def test_sentences_are_joined_and_references_kept(self):
        records = [{"source": ["One.\n", " Two."], "target": ["A", "", "B"]}, {"source": None, "target": []}]
        assert read_summaries(records, document="source", summary="target").to_list() == [
            {"document": "One. Two.", "summary": "A", "references": ["A", "B"], "line": 1},
            {"document": "", "summary": "", "references": [""], "line": 2},
        ]

    def test_tables_and_pairs(self, saved):
        expected = {"document": "One.\n\nTwo.", "summary": "NA", "references": ["NA"]}
        assert read_summaries(saved("a.csv", 'Summary;Document\nNA;"One.\n\nTwo."\n'))[0] == {
            **expected,
            "line": 2,
        }
        assert read_summaries([("One.\n\nTwo.", "NA")])[0] == {**expected, "line": 1}

    def test_arrays_in_a_frame_are_lists(self):
        once = read_summaries([("One.", ["A", "B"])])
        assert read_summaries(once.to_pandas(), summary="references").to_list() == once.to_list()

    def test_other_names_are_listed(self):
        with pytest.raises(InputError, match=r"\['article', 'highlights'\].*document="):
            read_summaries([{"article": "a", "highlights": "b"}])


class TestRealCorpora:
    @pytest.mark.parametrize(
        ("files", "languages", "count"),
        [
            (["multi30k/train.en", "multi30k/train.de"], ("en", "de"), 29_000),
            (["mafand-en-yor/train.json"], ("en", "yo"), 6644),
            (["mafand-en-yor/dev.json"], ("yor_Latn", "eng_Latn"), 1544),
            (
                ["nicolingua-en-nqo/phrases.eng_Latn", "nicolingua-en-nqo/phrases.nqo_Nkoo"],
                ("en", "nqo"),
                7001,
            ),
        ],
    )
    def test_counts(self, data, files, languages, count):
        paths = [data / "translation" / name for name in files]
        assert len(read_parallel(*paths, src_lang=languages[0], tgt_lang=languages[1])) == count

    @pytest.mark.parametrize(("split", "count"), [("train", 2026), ("dev", 1414), ("test", 1563)])
    def test_quoted_tsv(self, data, split, count):
        path = data / f"translation/mafand-fr-ewe/{split}.tsv"
        frame = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
        assert read(path, src_lang="fr", tgt_lang="ee") == [
            (a.strip(), b.strip()) for a, b in frame.to_numpy()
        ]
        assert len(frame) == count

    @pytest.mark.parametrize(
        ("split", "count", "references"),
        [("train", 1992, (1, 1)), ("dev", 619, (1, 4)), ("test", 618, (2, 4))],
    )
    def test_scitldr(self, data, split, count, references):
        papers = read_summaries(
            data / f"summarization/scitldr/{split}.jsonl", document="source", summary="target"
        )
        counts = [len(row) for row in papers["references"]]
        assert (len(papers), (min(counts), max(counts))) == (count, references)
