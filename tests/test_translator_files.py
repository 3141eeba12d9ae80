"""The formats beyond tables and lines: each gives back what was written, or says what is wrong."""

import gzip
import io
import json
import tarfile
from contextlib import suppress
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from reading import CORPORA, PAIRS, SENTENCES, read, save

import seqlab as sl
from seqlab.cli.main import main
from seqlab.corpora import limits
from seqlab.corpora.formats import gettext_files, toolbox, wikiextractor, wmt_sgml, xml_files


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("translators")


def each(template, pairs, quote=escape):
    return "\n".join(template.format(*map(quote, pair), n=n) for n, pair in enumerate(pairs, 1))


def xliff_1(pairs, unit='<trans-unit id="{n}"><source>{0}</source><target>{1}</target></trans-unit>'):
    return f'<xliff><file source-language="en-US" target-language="sw">\n{each(unit, pairs)}</file></xliff>'


def xliff_2(pairs):
    unit = '<unit><segment><source><pc>{0}</pc></source><target>{1}<ph id="{n}"/></target></segment></unit>'
    return (
        f'<?xml version="1.0"?>\n<xliff srcLang="en" trgLang="sw"><file>\n{each(unit, pairs)}</file></xliff>'
    )


def wmt(pairs):
    source, target = each('<seg id="{n}">{0}</seg>', pairs), each('<seg id="{n}">{1}</seg>', pairs)
    turned = "\n".join(reversed(target.split("\n")))
    outputs = '<hyp lang="sw"><seg id="1">Wrong.</seg></hyp>'
    texts = f'<src lang="en"><p>{source}</p></src><ref lang="sw">{turned}</ref>'
    return f"<dataset><doc>{outputs}{texts}</doc></dataset>"


def gettext(pairs):
    messages = each(
        '#: a.c:{n}\nmsgctxt "{n}"\nmsgid {0}\nmsgstr ""\n{1}\n',
        pairs,
        lambda text: json.dumps(text, ensure_ascii=False),
    )
    return f'msgid ""\nmsgstr "Language: sw\\n"\n\n{messages}'


def elan(pairs):
    slots = each('<TIME_SLOT TIME_SLOT_ID="t{n}" TIME_VALUE="{n}000"/>', pairs)
    value = (
        "<ANNOTATION><{kind}_ANNOTATION {about}><ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>"
        "</{kind}_ANNOTATION></ANNOTATION>"
    )
    source = each(
        value.format(kind="ALIGNABLE", about='ANNOTATION_ID="a{n}" TIME_SLOT_REF1="t{n}"', text="{0}"), pairs
    )
    target = each(
        value.format(kind="REF", about='ANNOTATION_ID="b{n}" ANNOTATION_REF="a{n}"', text="{1}"), pairs
    )
    return (
        f"<ANNOTATION_DOCUMENT><TIME_ORDER>{slots}</TIME_ORDER>"
        f'<TIER TIER_ID="ft@A" PARENT_REF="tx@A">{target}</TIER>'
        f'<TIER TIER_ID="tx@A">{source}</TIER></ANNOTATION_DOCUMENT>'
    )


def sgml(texts, opening='srcset srclang="any"'):
    segments = each('<seg id="{n}">{0}</seg>', zip(texts), lambda text: text.replace("<", "&lt;"))
    return f'<{opening}>\n<doc docid="d">\n<p>\n{segments}\n</p>\n</doc>\n</{opening.split()[0]}>\n'


def wiki(texts):
    return each('<doc id="{n}" url="u" title="T">\nT\n\n{0}\n</doc>', zip(texts), str)


TIERS = {"columns": ("tx", "ft")}
WRITERS = {
    "xliff 1.2": (xliff_1, {}),
    "xliff 2": (xliff_2, {}),
    "wmt": (wmt, {}),
    "po": (gettext, {}),
    "bars": (lambda pairs: each("{0} ||| {1}", pairs, str), {}),
    "tatoeba": (lambda pairs: each("eng\tswh\t{0}\t{1}", pairs, str), {}),
    "toolbox": (lambda pairs: each("\\ref {n}\n\\tx {0}\n\\ge gloss\n\\ft\n{1}\n", pairs, str), TIERS),
    "elan": (elan, TIERS),
}
SIDES = {
    "sgml": sgml,
    "wikiextractor": wiki,
    "jsonl": lambda texts: "\n".join(json.dumps({"id": n, "text": text}) for n, text in enumerate(texts)),
    "array": json.dumps,
}
QUICK = settings(max_examples=20)


@pytest.mark.parametrize("name", WRITERS)
class TestPairs:
    @QUICK
    @given(pairs=CORPORA, line_end=st.sampled_from(["\n", "\r\n"]), mark=st.sampled_from(["", "\ufeff"]))
    def test_what_is_written_is_read_whatever_the_suffix(self, folder, name, pairs, line_end, mark):
        write, options = WRITERS[name]
        assert (
            read(save(folder / "corpus.txt", mark + write(pairs).replace("\n", line_end)), **options) == pairs
        )

    @QUICK
    @given(place=st.integers(0, 999), size=st.integers(0, 30), junk=st.text('<>/"\\|\t\n& a', max_size=3))
    def test_damage_never_crashes_or_adds_rows(self, folder, name, place, size, junk):
        write, options = WRITERS[name]
        text = write(PAIRS)
        at = place % len(text)
        with suppress(sl.InputError):
            assert (
                len(read(save(folder / "damaged.txt", text[:at] + junk + text[at + size :]), **options)) <= 4
            )

    def test_it_is_never_plain_text_unless_that_is_asked(self, folder, name):
        path = save(folder / "corpus.txt", text := WRITERS[name][0](PAIRS))
        with pytest.raises(sl.InputError, match="Say which"):
            sl.read_documents(path)
        assert len(sl.read_documents(path, format="text")) == len(text.splitlines())


@pytest.mark.parametrize("name", SIDES)
@QUICK
@given(pairs=CORPORA)
def test_any_format_of_one_text_is_a_side_and_holds_documents(folder, name, pairs):
    english, swahili = zip(*pairs, strict=True)
    path = save(folder / "side", SIDES[name](english))
    assert read(path, list(swahili)) == read(path, save(folder / "other", SIDES[name](swahili))) == pairs
    assert tuple(sl.read_documents(path)["text"]) == english


class TestLimits:
    @pytest.mark.parametrize("write", [xliff_1, xliff_2, wmt, elan])
    def test_entities_and_nesting(self, tmp_path, write):
        text = write([("DEEP", "b")]).removeprefix('<?xml version="1.0"?>\n')
        with pytest.raises(sl.InputError, match="XML entity 'a'"):
            read(save(tmp_path / "a", f'<!DOCTYPE x [<!ENTITY a "aa">]>{text}'))
        with pytest.raises(sl.InputError, match="limit of 100 levels"):
            read(save(tmp_path / "a", text.replace("DEEP", "<g>" * 10_000)))

    @pytest.mark.parametrize("name", ["xliff 2", "wmt", "elan", "po", "toolbox", "sgml", "wikiextractor"])
    def test_a_record_of_many_lines_has_a_limit(self, tmp_path, monkeypatch, name):
        for module in (xml_files, gettext_files, toolbox, wmt_sgml, wikiextractor):
            monkeypatch.setattr(module, "MAX_CHARACTERS", 500)
        text = "a b " * 200 if name == "wmt" else "a b\n" * 200
        with pytest.raises(sl.InputError, match="longer than the limit"):
            if name in SIDES:
                sl.read_documents(save(tmp_path / "a", SIDES[name]([text])))
            else:
                read(
                    save(tmp_path / "a", WRITERS[name][0]([("a", text)])),
                    format=name.split()[0],
                    **WRITERS[name][1],
                )

    def test_a_zip_file_may_not_grow_without_end(self, tmp_path, monkeypatch):
        monkeypatch.setattr(limits, "ANY_GROWTH_BYTES", 1000)
        with ZipFile(tmp_path / "a.zip", "w", ZIP_DEFLATED) as archive:
            archive.writestr("a.txt", "\n" * 10**6)
        with pytest.raises(sl.InputError, match="unpacks past the limit"):
            sl.read_documents(tmp_path / "a.zip")

    def test_far_empty_cells_are_not_walked(self, tmp_path, monkeypatch):
        sheet = (book := Workbook()).active
        for row, pair in enumerate([("en", "sw"), *PAIRS * 100], 1):
            sheet.append(pair)
            sheet.cell(row, 16_384).number_format = "@"
        book.save(tmp_path / "a.xlsx")
        from openpyxl.worksheet._read_only import ReadOnlyWorksheet

        widths, original = [], ReadOnlyWorksheet._get_row
        monkeypatch.setattr(
            ReadOnlyWorksheet, "_get_row", lambda *args: widths.append(len(row := original(*args))) or row
        )
        assert read(tmp_path / "a.xlsx") == PAIRS * 100
        assert 0 < sum(widths) < 16_384 * 10


class TestMeaning:
    def test_xliff_teaches_only_real_translations(self, tmp_path, said):
        units = """<trans-unit translate="no"><source>OK</source><target>OK</target></trans-unit>
        <trans-unit><source>Open</source><target state="new">Open</target></trans-unit>
        <trans-unit><source>Rain</source><alt-trans><target>Mvua</target></alt-trans></trans-unit>
        <trans-unit><source>A. B.</source><seg-source><mrk mtype="seg" mid="1">A<ph>&lt;b></ph>.</mrk>
        <mrk mtype="seg" mid="2">B.</mrk></seg-source><target><mrk mtype="seg" mid="2">Y.</mrk>
        <mrk mtype="seg" mid="1">X.</mrk></target></trans-unit>"""
        path = save(tmp_path / "a.xlf", xliff_1([("", "")], units))
        assert read(path) == [("Open", ""), ("Rain", ""), ("A.", "X."), ("B.", "Y.")]
        assert "not to be translated" in said() and "untranslated or rejected" in said()
        assert read(path, src_lang="sw", tgt_lang="en")[-1] == ("Y.", "B.")
        with pytest.raises(sl.InputError, match="'en-US', 'sw'"):
            read(path, tgt_lang="fr")

    def test_gettext_plurals_and_guesses(self, tmp_path, said):
        more = (
            '\nmsgid "goat"\nmsgid_plural "goats"\nmsgstr[0] "mbuzi"\nmsgstr[1] "mbuzi wengi"\n'
            '\n#, fuzzy\nmsgid "Shut"\nmsgstr "Fungua"\n\n#~ msgid "Old"\n#~ msgstr "Zee"\n'
        )
        assert read(save(tmp_path / "a.po", gettext([]) + more)) == [
            ("goat", "mbuzi"),
            ("goats", "mbuzi wengi"),
            ("Shut", ""),
        ]
        assert "fuzzy" in said()
        with pytest.raises(sl.InputError, match="line 2, is not valid gettext"):
            read(save(tmp_path / "a.po", 'msgid "a"\nmsgstr "b\n'))

    def test_toolbox_dictionaries_and_wrapped_texts(self, tmp_path):
        entries = "\\_sh v3.0\n\\lx mbuzi\n\\ge goat\n\\ge grater\n\\xv Mbuzi huyu\n\\xe This goat\n"
        entries += "\n\\lx mvua\n\\ge rain\n"
        path = save(tmp_path / "a.db", entries)
        assert read(path, columns=("ge", "lx")) == [("goat", "mbuzi"), ("grater", "mbuzi"), ("rain", "mvua")]
        assert read(path, columns=("\\xe", "\\xv")) == [("This goat", "Mbuzi huyu")]
        text = "\\id one\n\\ref 1\n\\tx Mbuzi   ya\n\\ge goat of\n\\tx mama\n\\ge mother\n\\ft Mother's goat"
        assert read(save(path, text), columns=("ft", "tx")) == [("Mother's goat", "Mbuzi ya mama")]

    def test_elan_pairs_independent_tiers_by_time(self, tmp_path):
        text = elan(PAIRS).replace(' PARENT_REF="tx@A"', "").replace("REF_ANNOTATION", "ALIGNABLE_ANNOTATION")
        assert (
            read(save(tmp_path / "a.eaf", text.replace('ANNOTATION_REF="a', 'TIME_SLOT_REF1="t')), **TIERS)
            == PAIRS
        )
        with pytest.raises(sl.InputError, match="or is its own"):
            read(
                save(tmp_path / "a.eaf", elan(PAIRS).replace('ANNOTATION_REF="a', 'ANNOTATION_REF="b')),
                **TIERS,
            )

    def test_tatoeba_keeps_its_first_line_and_its_languages(self, tmp_path, said):
        path = save(tmp_path / "test.txt", text := WRITERS["tatoeba"][0](PAIRS))
        assert read(path, columns=(2, 3)) == PAIRS
        assert read(save(path, f"{text}\neng\tfra\tRain.\tPluie.")) == PAIRS and "left out 1 unit" in said()

    def test_language_codes_in_every_row_are_no_header(self, tmp_path):
        path = save(tmp_path / "a.csv", "eng,swh,dog,mbwa\neng,swh,cat,paka\neng,swh,goat,mbuzi")
        assert read(path, columns=(2, 3))[0] == ("dog", "mbwa")
        with pytest.raises(sl.InputError, match="If that line is data"):
            read(path)

    def test_a_stated_script_is_not_overridden(self, tmp_path, said):
        unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="sr-{}"><seg>{}</seg></tuv></tu>'
        path = save(
            tmp_path / "a.tmx",
            f"<tmx>{unit.format('Book', 'Latn', 'Knjiga')}{unit.format('Horse', 'Cyrl', 'Коњ')}</tmx>",
        )
        assert read(path, tgt_lang="srp_Cyrl") == [("Horse", "Коњ")] and "left out 1 unit" in said()
        with pytest.raises(sl.InputError, match="does not name"):
            read([{"en": "Book", "sr-Latn": "Knjiga"}], tgt_lang="srp_Cyrl")

    def test_sides_must_agree_in_ids_and_language(self, tmp_path):
        english = save(tmp_path / "a.sgm", sgml(["One", "Two"]))
        turned = (
            sgml(["Mbili", "Moja"], 'refset trglang="sw"')
            .replace('"1"', '"x"')
            .replace('"2"', '"1"')
            .replace('"x"', '"2"')
        )
        swahili = save(tmp_path / "b.sgm", turned)
        with pytest.raises(sl.InputError, match="paired_by="):
            read(english, swahili)
        assert read(english, swahili, paired_by="key") == [("One", "Moja"), ("Two", "Mbili")]
        with pytest.raises(sl.InputError, match="'lang' is not 'fr'"):
            read(english, swahili, tgt_lang="fr")

    def test_tables_as_sides(self, tmp_path):
        english, german = (
            save(tmp_path / "a.csv", 'en\n"a, b"\n\nc\n'),
            save(tmp_path / "b.csv", 'de\n"x, y"\nw\nz\n'),
        )
        assert read(english, german, tgt_lang="de") == [("a, b", "x, y"), ("", "w"), ("c", "z")]
        assert read(save(tmp_path / "a.tsv", "id\ttext\n1\tOne\n2\tTwo"), ["x", "y"]) == [
            ("One", "x"),
            ("Two", "y"),
        ]
        both = save(tmp_path / "c.csv", "en,sw\ndog,mbwa\n")
        with pytest.raises(sl.InputError, match=r"both languages.*columns="):
            read(both, both)
        assert read(both, both, columns=("en", "sw")) == [("dog", "mbwa")]

    def test_opus_zip(self, tmp_path):
        with ZipFile(path := tmp_path / "en-sw.txt.zip", "w", ZIP_DEFLATED) as archive:
            for name, template in {
                "README": "",
                "N.en-sw.sw": "{1}",
                "N.en-sw.en": "{0}",
                "N.en-sw.xml": "<a/>",
            }.items():
                archive.writestr(name, each(template, PAIRS, str))
        assert read(path, tgt_lang="swh_Latn") == read(f"{path}#N.en-sw.en", f"{path}#N.en-sw.sw") == PAIRS
        with pytest.raises(sl.InputError, match="Name one"):
            sl.read_documents(path)
        with pytest.raises(sl.InputError, match="Cannot unpack"):
            read(save(path, path.read_bytes()[:-30]))

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("a ||| b\nc ||| d\ne ||| f ||| g", "line 3, does not have 2 parts"),
            (sgml(["a"])[:-28], "lacks a <seg>|never ends"),
        ],
    )
    def test_broken_lines_are_named(self, tmp_path, text, message):
        with pytest.raises(sl.InputError, match=message):
            sl.read_documents(save(tmp_path / "a", text), column=0)


class TestTripleBars:
    @QUICK
    @given(
        pairs=CORPORA,
        title=st.sampled_from(["", "Farm\n", "Farm|||\n", "Farm |||\n", "Farm||||\nBy Asha||||||\n"]),
        closing=st.sampled_from(["", "|", " |", "||", " |||"]),
    )
    def test_a_title_and_closing_bars_around_a_header_change_nothing(self, folder, pairs, title, closing):
        lines = "".join(f"{sw} ||| {en}{closing}\n" for en, sw in [("en", "sw"), *pairs * 4])
        assert read(save(folder / "a.txt", title + lines)) == pairs * 4

    @pytest.mark.parametrize("closing", ["", "|", " | ", "||", " |||"])
    @pytest.mark.parametrize("title", ["", "Farm|||\n", "Farm ||||\n", "Farm|\n"])
    def test_nor_do_they_without_a_header(self, tmp_path, said, title, closing):
        path = save(tmp_path / "a.txt", title + "".join(f"{en} ||| {sw}{closing}\n" for en, sw in PAIRS))
        assert read(path) == PAIRS
        assert ("as a title: ['Farm" in said()) == bool(title)

    def test_a_first_pair_without_its_translation_is_not_a_title(self, tmp_path):
        assert read(save(tmp_path / "a.txt", "Rain. |||\nGoat. ||| Mbuzi.")) == [
            ("Rain.", ""),
            ("Goat.", "Mbuzi."),
        ]

    def test_a_bar_that_may_be_a_full_stop_is_kept_with_a_notice(self, tmp_path, said):
        path = save(tmp_path / "a.txt", "He came. ||| वह आया |\nRain fell. ||| बारिश हुई |")
        assert read(path, tgt_lang="hi") == [("He came.", "वह आया |"), ("Rain fell.", "बारिश हुई |")]
        assert "kept a | at the start or end of a text in 2 lines. The first is at line 1" in said()

    def test_a_third_text_after_many_empty_ones_is_not_lost(self, tmp_path):
        with pytest.raises(sl.InputError, match="line 61, has 3 cells where 2"):
            read(save(tmp_path / "a.txt", "a ||| b |||\n" * 60 + "c ||| d ||| e"))


class TestSuffixes:
    @pytest.mark.parametrize(
        "suffix", ["tar", "zip", "doc", "po", "csv", "tsv", "json", "sgm", "xlsx", "gz", "tmx"]
    )
    def test_plain_text_is_read_whatever_its_name(self, tmp_path, suffix):
        lines = ["Biré.", "Okuá, bikiá.", "Nawó."]
        path = save(tmp_path / f"train.{suffix}", "\n".join(lines))
        assert read(save(tmp_path / "train.es", "1\n2\n3"), path) == list(zip("123", lines, strict=True))
        assert list(sl.read_documents(path)["text"]) == lines

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 1", "Git LFS pointer"),
            ("{\\rtf1\\ansi Habari\\par}", "RTF document"),
            ("<!DOCTYPE html>\n<html><p>Not found</p></html>", "web page"),
            ('<?xml version="1.0"?>\n<TEI><p>Habari</p></TEI>', "XML of an unknown kind"),
            (b"%PDF-1.7\n", r"\.pdf file"),
        ],
    )
    def test_other_files_are_named_for_what_they_are(self, tmp_path, content, message):
        for reader in (sl.read_documents, sl.read_summaries, sl.read_conversations, read):
            with pytest.raises(sl.InputError, match=message):
                reader(save(tmp_path / "a.txt", content))

    def test_a_real_tar_file_is_refused(self, tmp_path):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(save(tmp_path / "a", "One."), "a")
        with pytest.raises(sl.InputError, match=r"\.tar archive"):
            sl.read_documents(save(tmp_path / "a.tgz", gzip.compress(packed.getvalue())))

    def test_unknown_markup_is_announced(self, tmp_path, said):
        assert len(sl.read_documents(save(tmp_path / "a.txt", "<s n=1>One.</s>\n<s n=2>Two.</s>"))) == 2
        assert "markup of no known format" in said()
        with pytest.raises(sl.InputError, match="Did you mean 'xliff'"):
            read(tmp_path / "a.txt", format="xlif2")

    def test_commands_take_the_segments(self, tmp_path, capsys):
        texts = [pair[0] for pair in PAIRS]
        files = save(tmp_path / "out.txt", "\n".join(texts)), save(tmp_path / "ref.sgm", sgml(texts))
        assert main(["score", *map(str, files), "--metric", "chrf", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["chrf"] == pytest.approx(100)


class TestMachineLearningLayouts:
    ROWS = tuple({"document": one, "summary": other} for one, other in PAIRS)

    def summaries(self, *source, **options):
        return [(row["document"], row["summary"]) for row in sl.read_summaries(*source, **options)]

    def test_save_to_disk(self, tmp_path):
        Dataset.from_list([{"instruction": "Hi", "output": "Hello"}]).save_to_disk(tmp_path / "chat")
        assert sl.read_conversations(tmp_path / "chat")[0]["messages"][1]["content"] == "Hello"
        rows = Dataset.from_list(list(self.ROWS))
        DatasetDict(train=rows, test=rows.select([2])).save_to_disk(
            tmp_path / "all", num_shards={"train": 2, "test": 1}
        )
        assert self.summaries(tmp_path / "all") == PAIRS
        assert self.summaries(tmp_path / "all", split="test") == PAIRS[2:]
        assert len(sl.read_documents(tmp_path / "all", column="summary")) == 3

    @pytest.mark.parametrize("orient", ["list", "dict", "split"])
    def test_json_by_columns(self, tmp_path, orient):
        assert (
            self.summaries(save(tmp_path / "a.json", json.dumps(pd.DataFrame(self.ROWS).to_dict(orient))))
            == PAIRS
        )

    def test_a_summary_as_sentences(self, tmp_path, said):
        path = save(tmp_path / "a.jsonl", json.dumps({"document": ["A.", "B."], "summary": ["C.", "D."]}))
        assert self.summaries(path) == [("A. B.", "C.")] and "join_summary=True" in said()
        assert self.summaries(path, join_summary=True) == [("A. B.", "C. D.")]
        assert sl.read_summaries([("A.", [["C.", "D."], ["E."]])])[0]["references"] == ["C. D.", "E."]
        pd.read_json(path, lines=True).to_csv(tmp_path / "a.csv")
        assert self.summaries(tmp_path / "a.csv", join_summary=True) == [("A. B.", "C. D.")]

    @pytest.mark.parametrize("form", ["wikiextractor", "jsonl"])
    def test_wikiextractor_folders(self, tmp_path, form):
        texts = ["Kisima ni shimo.\nWatu huchota maji.", "Mbuzi ni mnyama."]
        save(tmp_path / "AA/wiki_00", SIDES[form](texts))
        assert list(sl.read_documents(tmp_path)["text"]) == texts

    def test_a_folder_laid_out_as_on_the_hub(self, tmp_path, monkeypatch):
        card = "---\nconfigs:\n"
        for config, pairs in {"en-sw": PAIRS, "small": PAIRS[:1]}.items():
            card += f"- config_name: {config}\n  data_files:\n"
            for split, own in {"train": pairs, "test": pairs[-1:]}.items():
                card += f"  - split: {split}\n    path: {config}/{split}-*\n"
                rows = Dataset.from_list([{"translation": {"en": en, "sw": sw}} for en, sw in own])
                (tmp_path / "org/farm" / config).mkdir(parents=True, exist_ok=True)
                rows.to_parquet(tmp_path / f"org/farm/{config}/{split}-00000-of-00001.parquet")
        save(tmp_path / "org/farm/README.md", f"{card}---\n")
        monkeypatch.chdir(tmp_path)
        assert read("hf://datasets/org/farm#en-sw") == PAIRS
        assert read("org/farm#en-sw", split="test") == PAIRS[-1:]
        with pytest.raises(sl.InputError, match=r"(?s)small.*To choose a configuration"):
            read("org/farm")
        with pytest.raises(sl.InputError, match="hf://datasets/other/farm"):
            read("other/farm")


@QUICK
@given(st.lists(SENTENCES, min_size=1, max_size=3))
def test_sgml_takes_bare_ampersands_and_the_first_reference(folder, texts):
    first, second = (
        sgml(each).replace("<doc ", f'<doc sysid="{name}" ')
        for name, each in [("A", texts), ("B", ["Other"])]
    )
    assert list(sl.read_documents(save(folder / "a.sgm", first + second))["text"]) == texts
