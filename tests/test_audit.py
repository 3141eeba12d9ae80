import csv
import random
import unicodedata

import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import load_workbook

import seqlab as sl
from seqlab.cli.main import main
from seqlab.corpora.audit.characters import fix_characters

LANGUAGES = {"src_lang": "en", "tgt_lang": "yo"}


def pairs_of(dataset):
    return [tuple(row.values()) for row in dataset.to_dict()["translation"]]


def lines(report, check):
    return report.findings(check)["line"].tolist()


def invented(count, seed=0):
    """Sentences of two made-up languages, translated word for word but for a stray one."""
    chance = random.Random(seed)
    words = [
        ["".join(chance.choices(letters, k=chance.randint(2, 8))) for letters in ("abcdefg", "mnopqrs")]
        for _ in range(300)
    ]
    sentences = [chance.choices(words, k=chance.randint(3, 20)) for _ in range(count)]
    source = [" ".join(word[0] for word in sentence) for sentence in sentences]
    return source, [" ".join(word[1] for word in [*sentence, chance.choice(words)]) for sentence in sentences]


@pytest.fixture(scope="module")
def dirty():
    rows = list(zip(*invented(300), strict=True))
    rows[9] = rows[2]
    rows[19] = rows[3][0], rows[3][1] + " mop"
    rows[29] = rows[29][0], " \u200b"
    rows[39] = "Log in now.", "log in now"
    rows[49] = rows[49][0] * 9, rows[49][1]
    rows[59] = "bad", "@@"
    rows[69] = rows[69][::-1]
    rows[79] = rows[79][0] + " cafe\u0301", rows[79][1]
    rows[89] = rows[89][0], rows[89][1] + " m\u043ep"
    rows[99] = rows[99][0], "so\xadon\xa0" + rows[99][1]
    rows[109] = rows[109][0] + " cafÃ©", rows[109][1]
    test = [("a bad egg", "rom"), (rows[119][0].upper() + "!", "son"), ("fed", rows[129][1])]
    return rows, test


class TestChecks:
    def test_each_flaw_is_found_on_its_line_and_nothing_else(self, dirty):
        report = sl.audit(dirty[0], test=dirty[1], **LANGUAGES)
        assert {check: lines(report, check) for check in report.counts} == {
            "out of step": [],
            "not translations": [],
            "duplicate": [10],
            "repeated source": [20],
            "empty": [30],
            "untranslated": [40],
            "length ratio": [50],
            "no words": [60],
            "swapped": [70],
            "not NFC": [80],
            "stray script": [90],
            "invisible characters": [30, 100],
            "garbled": [110],
            "escaped characters": [],
            "in test": [120, 130],
        }
        assert report.findings("in test")[["side", "same_as"]].to_numpy().tolist() == [
            ["en", "line 2"],
            ["yo", "line 3"],
        ]
        assert report.findings("stray script")["found"][0] == "\u043e"

    def test_cleaning_accounts_for_every_row(self, dirty):
        rows, test = dirty
        report = sl.audit(rows, test=test, **LANGUAGES)
        clean = report.clean()
        assert set(range(1, 301)) - set(clean["line"]) == {10, 30, 40, 50, 60, 70, 120, 130}
        assert len(clean) + sum(report.dropped.values()) == report.rows == 300
        by_line = dict(zip(clean["line"], pairs_of(clean), strict=True))
        assert by_line[80][0].endswith(" café")
        assert by_line[100][1].startswith("soon ")
        assert all(pair == rows[line - 1] for line, pair in by_line.items() if line not in (80, 100))
        assert sl.audit(clean, test=test).dropped == {}

    def test_what_is_dropped_can_be_chosen(self, dirty):
        dropped = sl.audit(dirty[0], keep=["untranslated", "swapped"], drop="garbled").dropped
        assert set(dropped) == {"empty", "no words", "length ratio", "duplicate", "garbled"}
        with pytest.raises(sl.InputError, match="Did you mean 'duplicate'"):
            sl.audit(dirty[0], keep="duplicates")

    def test_english_in_a_file_full_of_latin_names(self):
        rows = [(f"Room {number}", f"Комната {number} в Hilton") for number in range(30)] + [
            ("Exit", "Way out")
        ]
        assert lines(sl.audit(rows), "stray script") == [31]

    @pytest.mark.parametrize(
        "text", ["می\u200cروم", "ശ്\u200d", "👩\u200d🔬 ❤\ufe0f", "1\ufe0f\u20e3", "ខ្ញុំ\u200bទៅ", "שלום\u200f!"]
    )
    def test_invisible_spelling_survives(self, text):
        assert pairs_of(sl.audit([("one\u200d word", f"a {text}")]).clean()) == [("one word", f"a {text}")]

    def test_other_columns_survive_cleaning(self):
        rows = [
            {"id": n, "translation": {"en": en, "yo": "omi", "fr": "eau"}}
            for n, en in enumerate(["wa\xadter", "water"])
        ]
        clean = sl.audit(Dataset.from_list(rows), **LANGUAGES).clean()
        assert clean.to_list() == [rows[1] | {"id": 0}]

    def test_summaries(self):
        rows = [
            ("A long cafe\u0301 text.", ["Cafe\u0301", "B"]),
            ("Short.", ["Not so short."]),
            ("Seen before.", ["Seen"]),
        ]
        report = sl.audit(sl.read_summaries(rows), valid=[("seen before", "x")])
        assert report.dropped == {"in valid": 1, "length ratio": 1}
        assert report.clean().to_list() == [
            {"document": "A long café text.", "summary": "Café", "references": ["Café", "B"], "line": 1}
        ]

    def test_documents_and_conversations(self):
        report = sl.audit(["def f():\n\treturn  1\xa0+ 1", "", "Two", "Two"], test=["one"])
        assert list(report.clean()["text"]) == ["def f():\n\treturn  1 + 1", "Two"]
        chats = sl.read_conversations(
            [("Hi", "Yes\xa0"), ("Hi", "Yes"), ("Bye", "Yes"), ("Well?", ""), ("Seen", "No")]
        )
        report = sl.audit(chats, test=sl.read_conversations([("seen?", "Yes")]))
        assert report.dropped == {"empty": 1, "in test": 1, "duplicate": 1}
        assert report.clean().to_list() == chats.select([0, 2]).to_list()

    @pytest.mark.parametrize(
        ("source", "options", "message"),
        [
            ([{"a": "b", "c": "d"}], {}, "src_lang="),
            ([("a", "b")], {"src_lang": "en"}, "both"),
            (["a"], {"test": sl.read_summaries([("a", "b")])}, "same kind"),
            ({"train": ["a"]}, {}, "one corpus"),
            (7, {}, "any kind"),
        ],
    )
    def test_mistakes(self, source, options, message):
        with pytest.raises(sl.InputError, match=message):
            sl.audit(source, **options)

    @given(
        rows=st.lists(
            st.tuples(*[st.text("aAя .\u0301\u200b\u200d\xa0\n\0", max_size=4)] * 2), min_size=1, max_size=6
        ),
        cut=st.integers(0, 2),
    )
    def test_any_small_corpus_is_shown_and_accounted_for(self, rows, cut):
        source, target = map(list, zip(*rows, strict=True))
        report = sl.audit(source, target[cut:], test=rows[:1])
        assert len(report.findings()) == sum(report.counts.values())
        assert "Audited" in repr(report) and "examples audited" in report._repr_html_()
        if kept := report.rows - sum(report.dropped.values()):
            clean = pairs_of(report.clean())
            assert len(set(clean)) == len(clean) == kept
            assert all(text and fix_characters(text, tabs=True) == text for pair in clean for text in pair)


class TestShowing:
    HOSTILE = ("=1+1", "<img src=x onerror=alert(1)>", "\x1b[2J@a", "-b\u202e", "+c;=2+2")

    @pytest.fixture
    def report(self):
        return sl.audit([(text, text) for text in self.HOSTILE] * 2, src_lang="<b>", tgt_lang="=yo")

    def test_text_stays_text(self, report):
        page, text = report._repr_html_(), repr(report)
        assert "&lt;img" in page and "<img" not in page and "<b><" not in page.replace("<b><bdi", "")
        assert "⟨U+001B⟩" in text and not {"\x1b", "\u202e"} & set(text + page)

    def test_exported_tables_hold_no_formula(self, report, tmp_path):
        report.save(tmp_path / "a.csv")
        with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert "'=1+1" in cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)
        report.save(tmp_path / "a.xlsx")
        cells = [cell for row in load_workbook(tmp_path / "a.xlsx").active for cell in row]
        assert "=1+1" in [cell.value for cell in cells] and not any(cell.data_type == "f" for cell in cells)
        with pytest.raises(sl.InputError, match="Cannot write"):
            report.save(tmp_path / "missing/a.csv")


class TestSlips:
    @pytest.mark.parametrize("padded", [False, True])
    @pytest.mark.parametrize(
        ("side", "at", "count"), [(1, 700, 1), (0, 700, 1), (1, 0, 1), (0, 30, 200), (1, 900, 3)]
    )
    def test_lost_lines(self, side, at, count, padded):
        whole, sides = invented(1500), invented(1500)
        del sides[side][at : at + count]
        sides[side].extend([""] * count * padded)
        report = sl.audit(*sides)
        assert [(slip.line, slip.offset) for slip in report.slips] == [(at + 1, -count if side else count)]
        assert lines(report, "out of step")[:count] == list(range(at + 1, at + count + 1))
        clean = set(pairs_of(report.clean()))
        assert clean <= set(zip(*whole, strict=True)) and len(clean) >= 1500 - count - 3

    def test_slips_that_cancel_leave_equal_lengths(self):
        source, target = invented(3000)
        truth = set(zip(source, target, strict=True))
        target[2000:2001] = target[2000].split(" ", 1)
        del target[500]
        report = sl.audit(source, target)
        assert [slip.offset for slip in report.slips] == [-1, 0]
        assert report.slips[0].line == 501 and report.slips[1].earliest <= 2001 <= report.slips[1].latest
        assert len(truth & set(pairs_of(report.clean()))) >= 2995

    @pytest.mark.parametrize("at", [1495, 1499])
    def test_unequal_files_show_a_slip_at_the_very_end(self, at):
        source, target = invented(1500)
        assert [slip.line for slip in sl.audit(source, target[:at] + target[at + 1 :]).slips] == [at + 1]

    def test_a_blank_last_line_is_no_slip(self):
        source, target = invented(200)
        report = sl.audit(source, [*target, ""])
        assert (report.slips, report.dropped) == ([], {"empty": 1})

    @pytest.mark.parametrize("order", ["sorted", "repeated", "partly wrong"])
    def test_no_false_alarm(self, order):
        rows = list(zip(*invented(3000), strict=True))
        if order == "partly wrong":
            rows[1000:1600] = zip(invented(600, 1)[0], invented(600, 2)[1], strict=True)
        else:
            rows = sorted(rows, key=lambda row: len(row[0])) if order == "sorted" else rows[:7] * 400
        assert sl.audit(rows).slips == []

    def test_unrelated_sides_are_not_passed(self):
        report = sl.audit(invented(1000, 1)[0], invented(1000, 2)[1])
        assert "out of step" not in report.counts and "not translations" in repr(report)


class TestTrust:
    def moved(self, lines=10):
        source, target = invented(600)
        target.insert(300 + lines, target.pop(300))
        return source, target

    @pytest.mark.parametrize("lines", [5, 10, 20])
    def test_a_short_misalignment_is_found(self, lines):
        report = sl.audit(*self.moved(lines))
        assert [(slip.line, slip.offset) for slip in report.slips] == [(301, -1), (302 + lines, 0)]
        assert set(report.findings("out of step")["confidence"]) == {"likely"}
        assert "can miss a misalignment that lasts under" in repr(report)

    def test_a_lost_last_line_does_not_speak_of_zero_examples(self):
        source, target = invented(300)
        assert "The rest of the corpus is not affected." in repr(sl.audit(source, target[:-1]))

    @pytest.mark.parametrize("shorter", [0, 1])
    def test_a_fault_is_given_in_its_own_file_when_the_lengths_differ(self, tmp_path, shorter):
        sides, paths = invented(300), [tmp_path / "a.en", tmp_path / "a.yo"]
        for side, (texts, path) in enumerate(zip(sides, paths, strict=True)):
            texts[10 + side] += " &amp;"
            path.write_text("\n".join(texts[: 299 if side == shorter else 300]))
        found = sl.audit(*paths).findings("escaped characters")
        assert list(found["address"]) == [f"{paths[0]}, line 11", f"{paths[1]}, line 12"]

    def test_the_report_says_why_it_keeps_an_example(self):
        rows = [("Lagos", "Lagos"), ("Log in to it.", "Log in to it."), ("Go home now.", "Go home now.")]
        text = " ".join(repr(sl.audit(rows, keep_lines=[2])).split())
        assert "keeps 1 example of only a word or two" in text and "keeps 1 example that you named" in text

    def test_a_word_list_is_left_alone(self):
        chance, rows = random.Random(0), list(zip(*invented(900), strict=True))
        sizes = [chance.randint(2, 25) for _ in range(320)]
        # The lengths fit best twenty lines further down.
        words = [
            ("".join(chance.choices("abcdefg", k=a)), "".join(chance.choices("mnopqrs", k=b)))
            for a, b in zip(sizes[20:], sizes, strict=False)
        ]
        report = sl.audit(rows[:450] + words + [("Hotel", "Hotel")] + rows[450:])
        assert report.slips == [] and set(report.dropped) <= {"duplicate"}
        assert report.findings("untranslated")[["action", "confidence"]].to_numpy().tolist() == [
            ["kept", "possible"]
        ]

    def test_the_user_overrules(self, dirty):
        sides = self.moved()
        for options in (
            {"keep": "out of step", "keep_lines": range(295, 315)},
            {"keep_lines": range(295, 315)},
        ):
            assert pairs_of(sl.audit(*sides, **options).clean()) == list(zip(*sides, strict=True))
        assert sl.audit(*sides, keep_lines=[301]).slips == []
        report = sl.audit(*sides, keep=["out of step", "length ratio"])
        assert len(report.slips) == 2 and pairs_of(report.clean()) == list(zip(*sides, strict=True))
        assert {40, 50, 60} & set(sl.audit(dirty[0], keep_lines=[40, 50]).clean()["line"]) == {40, 50}
        assert sl.audit([("Hotel", "Hotel"), ("a", "b")], drop="untranslated").dropped == {"untranslated": 1}

    def test_lengths_alone_change_nothing(self):
        chance = random.Random(0)
        sizes = [chance.randint(5, 200) for _ in range(500)]
        source, target = (
            ["".join(chance.choices(letters, k=size)) for size in sizes]
            for letters in ("abcdefghijkl", "mnopqrstuvwx")
        )
        target.insert(300, target.pop(200))
        report = sl.audit(source, target)
        assert report.slips == [] and "possible misalignment" in report.notes[0]
        assert [slip.offset for slip in sl.audit(source, target, drop="out of step").slips] == [-1, 0]

    def test_different_texts_are_pointed_out(self):
        source, target = invented(900)
        target[400:450] = random.Random(0).sample(target, 50)
        found = lines(sl.audit(source, target), "not translations")
        assert (found[0], found[-1]) == pytest.approx((401, 450), abs=2)

    @pytest.mark.parametrize("side", [0, 1])
    def test_a_stray_blank_is_the_line_to_go(self, side):
        sides = invented(600)
        sides[side].insert(299, "")
        report = sl.audit(*sides)
        assert lines(report, "out of step") == [300]
        assert pairs_of(report.clean()) == list(zip(*invented(600), strict=True))

    def test_a_flaw_is_placed_in_its_own_file(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        files = {
            "exo.en": "One\nTwo",
            "exo.yo": "Kan\nM&apos;eji",
            "a": "1\tOne\n2\tTwo",
            "b": "2\t&quot;Eji\n1\tKan",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        for sources, place in [
            (("*.en", "*.yo"), ["exo.yo", 2]),
            ([sl.read_parallel("*.en", "*.yo", **LANGUAGES)], ["exo.yo", 2]),
            (("a", "b"), ["", 1]),
        ]:
            report = sl.audit(*sources)
            assert report.findings("escaped characters")[["file", "line"]].to_numpy().tolist() == [place]
            assert "target_line" not in report.clean().column_names

    def test_later_turns_are_kept_apart(self):
        def chat(*texts):
            return {
                "messages": [
                    {"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)
                ]
            }

        rows = [
            chat(
                f"Hello {n}",
                "Hi",
                f"What is {n // 2} and {n // 2}, if you add them together?",
                "Even",
                "Thanks",
                "Fine",
            )
            for n in range(20)
        ]
        test = [
            chat("What is 0 and 0, if you add them together?", "None"),
            chat("Other", "No", "Thanks", "Fine"),
        ]
        assert lines(sl.audit(rows, test=test), "in test") == [1, 2]
        for seed in range(3):
            one, other = sl.split(rows, test=2, seed=seed)["test"]["line"]
            assert (one + 1) // 2 == (other + 1) // 2

    def test_rows_that_are_not_shown_have_a_pointer(self):
        report = sl.audit([("a", "b")] + [("c", "")] * 9)
        assert '6 more not shown. See .findings("empty")' in repr(report) and "6 more" in report._repr_html_()


class TestRealFlaws:
    def audit(self, data, *names, **options):
        return sl.audit(*(data / "translation" / name for name in names), **options)

    def test_multi30k(self, data):
        report = self.audit(data, "multi30k/train.en", "multi30k/train.de")
        assert (report.slips, report.counts["out of step"]) == ([], 0)
        assert lines(report, "no words") == [16510, 16664]
        assert 7366 in lines(report, "invisible characters")
        assert "47 × no-break space" in repr(report)

    @pytest.mark.parametrize(("side", "offset"), [(0, 1), (1, -1)])
    def test_a_line_deleted_from_multi30k(self, data, tmp_path, side, offset):
        sides = [
            (data / f"translation/multi30k/train.{code}").read_text("utf-8").splitlines(True)
            for code in ("en", "de")
        ]
        last = tuple(each[-1].strip() for each in sides)
        del sides[side][14_499]
        for name, each in zip("ab", sides, strict=True):
            (tmp_path / name).write_text("".join(each), "utf-8")
        report = sl.audit(tmp_path / "a", tmp_path / "b")
        assert [(slip.line, slip.offset) for slip in report.slips] == [(14_500, offset)]
        assert report.counts["length ratio"] == 0 and pairs_of(report.clean())[-1] == last

    def test_mafand(self, data):
        test = data / "translation/mafand-en-yor/test.json"
        report = self.audit(data, "mafand-en-yor/train.json", test=test, **LANGUAGES)
        assert report.counts["duplicate"] + report.counts["repeated source"] == 90
        assert "Translation Original Quote" in set(report.findings("in test")["en"])
        assert "5 × zero width space" in repr(report) and "135 ×" in repr(report)
        assert 5502 in lines(report, "swapped")
        # In each of these stretches, a row's names and numbers stand in its neighbour's translation.
        starts = [slip.line for slip in report.slips if slip.offset]
        assert starts == pytest.approx([2923, 4113, 4245, 4727, 4733, 4857, 5427, 5451], abs=1)
        report = self.audit(data, "mafand-fr-ewe/train.tsv", src_lang="fr", tgt_lang="ewe")
        assert report.slips == [] and 1770 < min(unrelated := lines(report, "not translations")) < 1790
        assert 180 < len(unrelated) < 220  # the French and the Ewe are different articles there
        assert report.counts["not NFC"] > report.rows / 3 and "no-break space" in repr(report)
        assert all(unicodedata.is_normalized("NFC", ewe) for _, ewe in pairs_of(report.clean()))

    def test_nko_splits_without_a_leak(self, data):
        paths = sorted((data / "translation/nicolingua-en-nqo").iterdir())
        pairs = sl.read_parallel(*paths, src_lang="en", tgt_lang="nqo")
        counts = sl.audit(pairs).counts
        assert 7001 - counts["duplicate"] - counts["repeated source"] == 3665
        assert (
            sl.audit(
                **dict(zip(("source", "test"), pairs.train_test_split(700, seed=0).values(), strict=True))
            ).counts["in test"]
            > 400
        )
        parts = sl.split(pairs)
        assert {name: len(part) for name, part in parts.items()} == {"train": 5601, "valid": 700, "test": 700}
        counts = sl.audit(parts["train"], valid=parts["valid"], test=parts["test"]).counts
        assert counts["in valid"] == counts["in test"] == 0

    def test_a_line_deleted_from_phrases_sorted_by_length(self, data):
        source, target = (
            path.read_text("utf-8").splitlines()
            for path in sorted((data / "translation/nicolingua-en-nqo").iterdir())
        )
        [slip] = sl.audit(source, target[:3500] + target[3501:]).slips
        assert 3470 < slip.earliest <= 3501 <= slip.latest < 3530

    def test_ebible_and_tmx(self, data):
        report = self.audit(data, "ebible/engwebp.txt", "ebible/bkw.txt")
        assert report.rows - report.counts["empty"] == 7941
        assert report.counts["not NFC"] > 7941 / 2 and report.slips == []
        report = self.audit(data, "tico19/en-km.tmx", src_lang="en", tgt_lang="km")
        assert "zero width space" in repr(report) and report.dropped == {}

    def test_declarations(self, data):
        found = sl.audit(sl.read_documents(data / "scripts/udhr")).findings()
        assert {"vie", "ben", "ewe", "hin", "mya", "pes_1"} <= set(
            found.query("check == 'not NFC'")["file"].str[:-4]
        )
        assert not {"\u200c", "\u200d"} & set(found["found"])
        english, french = (
            sl.read_documents(data / f"scripts/udhr/{name}.txt")["text"] for name in ("eng", "fra")
        )
        assert sl.audit(list(english), list(french)).slips


class TestSplit:
    @given(
        rows=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=30), seed=st.integers(0, 9)
    )
    def test_parts_share_no_text_and_lose_no_row(self, rows, seed):
        rows = [(f"s{a}" if a else "", f"t{b}") for a, b in [*rows, *((n, n) for n in range(50, 60))]]
        parts = sl.split(rows, valid=2, test=3, seed=seed)
        assert sorted(line for part in parts.values() for line in part["line"]) == list(
            range(1, len(rows) + 1)
        )
        texts = [{text for pair in pairs_of(part) for text in pair if text} for part in parts.values()]
        assert sum(map(len, texts)) == len(set.union(*texts))
        assert [sum(map(all, pairs_of(parts[name]))) for name in ("valid", "test")] == [2, 3]

    def test_the_seed_decides_and_the_order_does_not(self):
        rows = list(zip(*invented(100), strict=True))
        first, turned, other = (
            sl.split(each, test=0.2, seed=seed) for each, seed in [(rows, 0), (rows[::-1], 0), (rows, 1)]
        )
        assert list(first) == ["train", "test"] and len(first["test"]) == 20
        assert pairs_of(first["test"]) == pairs_of(turned["test"])[::-1] != pairs_of(other["test"])

    def test_prompts_may_share_an_answer(self):
        chats = sl.read_conversations([(f"Is it {number // 2}?", "Yes") for number in range(10)])
        first, second = sl.split(chats, test=2)["test"]["messages"]
        assert first == second

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"test": 1.5}, "share below 1"),
            ({"valid": -1}, "share below 1"),
            ({"test": 4}, "leaves none"),
            ({"test": 1}, "smallest group left has 2"),
        ],
    )
    def test_mistakes(self, options, message):
        with pytest.raises(sl.InputError, match=message):
            sl.split(pd.DataFrame({"text": ["One", "one.", "Two", "TWO"]}), **options)


class TestCommand:
    @pytest.mark.parametrize("outputs", [["c.en", "c.yo"], ["c.jsonl"], ["c.parquet"]])
    def test_the_clean_corpus_reads_back(self, dirty, tmp_path, monkeypatch, capsys, outputs):
        monkeypatch.chdir(tmp_path)
        for name, rows in zip(("train.csv", "test.csv"), dirty, strict=True):
            pd.DataFrame(rows, columns=["en", "yo"]).to_csv(name, index=False)
        command = ["audit", "train.csv", "--src-lang", "en", "--tgt-lang", "yo", "--test", "test.csv"]
        command += ["--keep", "length-ratio", "--findings", "found.csv", "--output", *outputs]
        assert main(command) == 0
        assert "train.csv, line 11 (same as train.csv, line 4)" in capsys.readouterr().out
        expected = sl.audit(dirty[0], test=dirty[1], keep="length ratio")
        assert pairs_of(sl.read_parallel(*outputs, **LANGUAGES)) == pairs_of(expected.clean())
        assert len(pd.read_csv("found.csv")) == sum(expected.counts.values())
        assert main(command) == 2
        assert "Give the name of a new file" in capsys.readouterr().err

    def test_other_kinds_and_the_strict_status(self, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "a.csv").write_text("prompt,completion\nWho is there?,Me\nWho is there?,Me\n")
        assert main(["audit", "a.csv"]) == 2
        assert (
            main(["audit", "a.csv", "--kind", "summaries", "--columns", "prompt", "completion", "--strict"])
            == 1
        )
        assert main(["audit", "a.csv", "--kind", "conversations", "--output", "b.csv"]) == 2
        for name in ("b.jsonl", "b.parquet"):
            assert main(["audit", "a.csv", "--kind", "conversations", "--output", name]) == 0
            assert main(["audit", name, "--kind", "conversations", "--strict"]) == 0
            assert sl.read_conversations(name)[0]["messages"] == sl.read_conversations("a.csv")[0]["messages"]
