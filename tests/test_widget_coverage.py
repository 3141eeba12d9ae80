import pytest
from transformers import AutoTokenizer
from widget_driver import HOSTILE, Driver, Markup

import seqlab as sl
from seqlab.widgets.chips import Chip, chip_line
from seqlab.widgets.coverage_views import length_plot, sentence_view
from seqlab.widgets.subword_curve import subword_lengths, subword_plot

PAIRS = [
    ("The dog sleeps.", "Ajá ń sùn."),
    ("Good morning, my friend.", "Ẹ káàárọ̀, ọ̀rẹ́ mi."),
    ("The cat drinks milk.", "ߌ ߣߌ߫ ߗߋ߫"),
    ("Thank you.", "អរគុណ\u200bច្រើន"),
    ("Where is the station?", "Wo ist der Bahnhof?"),
]


@pytest.fixture
def pairs():
    return sl.read_parallel(PAIRS, src_lang="en", tgt_lang="xx")


@pytest.fixture
def page(tiny_folder, pairs):
    return Driver(sl.CoverageExplorer(tiny_folder("t5"), pairs))


def listed(page):
    return "".join(character for _, character in page["Character"].options)


def test_it_opens_on_the_side_that_suffers_most(page):
    report = sl.coverage(page.widget.tokenizer, [target for _, target in PAIRS])
    assert page["Side"].value == "xx"
    assert f"{report.unknown_rate:.1%} unknown tokens 20.0% come back whole" in page.text
    before = page.pictures
    page.set("Side", "en")
    assert "100.0% come back whole" in page.text and "No character is lost or altered." in page.text
    assert page.pictures != before and "Character" not in page.labels


def test_characters_are_sorted_filtered_and_paged(page):
    characters = sl.coverage(page.widget.tokenizer, [target for _, target in PAIRS]).characters
    assert listed(page) == "".join(characters.character[:6])
    page.set("Sort by", "code point")
    seen = listed(page)
    while not page["Next characters"].disabled:
        page.click("Next characters")
        seen += listed(page)
    assert seen == "".join(sorted(characters.character))
    page.set("Script", "Nko")
    assert listed(page) == "ߋߌߗߣ߫"
    for order in page["Sort by"].options:
        page.set("Sort by", order)
        assert sorted(listed(page)) == sorted("ߋߌߗߣ߫")


def test_picking_a_character_shows_its_sentences_with_the_damage_in_words(page):
    page.set("Script", "Nko")
    page.set("Character", "ߗ")
    assert "▶ ߗ U+07D7" in page.text and "ߗߋ߫lost" in page.text
    page.set("Script", "Common")
    assert "altered to a space" in page.text and "⟨U+200B⟩→" in page.text


def test_extend_shows_before_and_after_and_hands_back_the_tokenizer(page, pairs):
    original = page.widget.tokenizer
    page.click("Extend")
    assert "20.0% → 100.0% come back whole" in page.text and "lost kept" in page.text
    assert sl.coverage(page.widget.tokenizer, pairs).round_trip_rate == 1
    assert f"Added {len(page.widget.tokenizer) - len(original)} tokens" in page.text
    whole = Driver(sl.CoverageExplorer(page.widget.tokenizer, pairs))
    whole.click("Extend")
    assert "no missing characters to add" in whole.text
    page.set("Tokenizer", page["Compare with"].value)
    assert page.widget.tokenizer is original and "20.0% come back whole" in page.text


def test_saving_replaces_no_file(page, pairs, tmp_path):
    page.click("Extend")
    page.click("Save", error="Type the name of a new folder")
    (mine := tmp_path / "tokenizer.json").write_text("mine")
    for taken in (tmp_path, mine):
        page.set("Save in", str(taken))
        page.click("Save", error="is in use")
    page.set("Save in", str(mine / "below"))
    page.click("Save", error="Not a directory")
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
    page.set("Save in", str(tmp_path / "new" / "one"))
    page.click("Save")
    assert sl.coverage(AutoTokenizer.from_pretrained(tmp_path / "new" / "one"), pairs).round_trip_rate == 1


def test_a_second_tokenizer_is_typed_or_given(page, tiny_folder, pairs, tmp_path):
    page.click("Load", error="Type the name")
    page.set("Another tokenizer", str(tmp_path))
    page.click("Load", error="Cannot load a tokenizer")
    assert "Reading the corpus" not in page.labels
    page.set("Another tokenizer", str(tiny_folder("bart")))
    page.click("Load")
    assert "20.0% → 100.0% come back whole" in page.text
    assert (
        Driver(sl.CoverageExplorer(tiny_folder("t5"), pairs, compare=tiny_folder("bart"))).text == page.text
    )
    twins = Driver(sl.CoverageExplorer(tiny_folder("t5"), pairs, compare=tiny_folder("t5")))
    assert "20.0% → 20.0% come back whole" in twins.text


def test_a_slow_step_shows_its_progress(page):
    shares, bar = [], page.widget._actions.rows[-1]
    bar.observe(lambda change: shares.append((change.new, "Reading the corpus" in page.labels)), "value")
    page.click("Extend")
    assert shares == [(0.25, True), (0.5, True), (0.75, True), (1.0, True)]


def test_a_click_does_not_read_the_corpus_again(tiny_folder):
    texts = [target for _, target in PAIRS]
    page = Driver(sl.CoverageExplorer(tiny_folder("t5"), {"a": texts, "b": texts}))
    texts.clear()
    page.set("Side", "a")
    assert "5 lines" in page.text


def test_typed_text_is_cut_and_stays_text(tiny_folder):
    page = Driver(sl.CoverageExplorer(tiny_folder("bart"), iter([HOSTILE])))
    assert "Side" not in page.labels
    page.set("Try a text", HOSTILE)
    assert HOSTILE.replace(" ", "▁") in page.text
    page.set("Try a text", "a" * 2001, error="takes up to 2,000 characters")


def test_a_corpus_and_its_names_stay_text(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("t5"))
    tokenizer.name_or_path = HOSTILE
    page = Driver(sl.CoverageExplorer(tokenizer, {"plain": ["Hund"], HOSTILE: [HOSTILE]}))
    page.click("Extend")
    assert HOSTILE in page.text and "img" not in dict(page.markup.tags)
    static = Markup(page.widget._repr_mimebundle_()["text/html"])
    assert [tag["alt"] for name, tag in static.tags if name == "img"] == ["Tokens per word"]
    assert "0.0% → 100.0% come back whole" in static.text and "dollar sign" in static.text


@pytest.mark.filterwarnings("error")
def test_the_histogram_holds_every_line_whatever_the_tokenizer_is_called(tiny_folder):
    report = sl.coverage(tiny_folder("t5"), ["Hund"] * 999 + ["x" * 900])
    plot = length_plot({"ខ្មែរ": report, "$x^$": report})
    assert plot.png()
    assert [sum(line.get_ydata()) for line in plot.axes[0].lines] == [1000, 1000]


def test_marian_reads_the_second_side_as_targets(tiny_folder):
    german = ["Der Hund schläft im Garten."]
    page = Driver(sl.CoverageExplorer(tiny_folder("marian"), {"en": ["The dog."], "de": german}))
    as_source, as_target = (sl.coverage(tiny_folder("marian"), german, target=each) for each in (False, True))
    assert as_source.tokens_per_word != as_target.tokens_per_word
    assert f"{as_target.tokens_per_word:.2f} tokens a word" in page.text


@pytest.mark.parametrize(
    ("texts", "message"),
    [([], "no text"), ({"en": ["a"], "yo": [" "]}, "side 'yo'"), (__file__, "name of a file")],
)
def test_unusable_texts_are_refused(tiny_folder, texts, message):
    with pytest.raises(sl.InputError, match=message):
        sl.CoverageExplorer(tiny_folder("t5"), texts)


def test_only_the_part_of_a_long_line_around_the_character_is_drawn(page):
    text = Markup(
        sentence_view({"t5": page.widget.tokenizer}, "Hund " * 5000 + "ọ" + " Hund" * 5000, "ọ")
    ).text
    assert "ọlost" in text and text.startswith("… Hund") and len(text) < 400


def directions(*texts):
    html = chip_line([Chip(text, "", special=text == "</s>") for text in texts])
    return [tag["dir"] for _, tag in Markup(html).tags if "dir" in tag], html


def test_chips_run_in_the_direction_of_their_script():
    assert directions("▁ߌ", "▁ߣߌ", "\u07eb", "</s>")[0] == ["rtl", "rtl", "rtl", "rtl", "ltr"]
    ways, html = directions("▁عام", "▁19", "48")
    assert ways == ["rtl", "rtl", "ltr", "ltr"] and html.count("&lrm;") == 4
    ways, html = directions("▁say", "▁it", "▁now", "▁ߌ", "▁ߣߌ")
    assert ways[0] == "ltr" and html.count("&rlm;") == 4


def test_lone_marks_get_a_base_and_invisible_characters_a_name():
    _, html = directions("\u0300", "▁\u0301", "##\u17d2", "\u202e", "##")
    assert Markup(html).text == "◌\u0300▁◌\u0301##◌\u17d2⟨U+202E⟩##"


def test_length_is_plotted_against_subwords_and_extend_learns_them(tiny_folder):
    lines = [f"ɓaɓa ŋgɔlɔ mɛkɛ {'kʷaŋa ' * (number % 3)}ɗuɗu" for number in range(30)]
    page = Driver(sl.CoverageExplorer(tiny_folder("t5"), {"new": lines, "few": lines[:3]}))
    page.set("Side", "new")
    lengths = subword_lengths(page.widget.tokenizer, lines)
    assert lengths[0] > 4 and lengths.iloc[-1] == 1
    page.click("Plot lengths")
    assert page.pictures[-1] == subword_plot(lengths).pictures()[0].png
    page.set("Side", "few")
    assert len(page.pictures) == 1
    page.click("Plot lengths", error="at least ten")
    page.set("New subwords", 50)
    page.click("Extend")
    assert page.widget.tokenizer.tokenize("ŋgɔlɔ") == ["▁ŋgɔlɔ"]
    page.set("Side", "new")
    page.click("Plot lengths")
    assert page.pictures[-1] == subword_plot(lengths).pictures()[0].png  # the original's curve


def test_lengths_of_marians_source_side_agree_with_coverage(tiny_folder, monkeypatch):
    line, plotted = "The dog sleeps in the garden.", []
    as_source, as_target = (sl.coverage(tiny_folder("marian"), line, target=each) for each in (False, True))
    monkeypatch.setattr("seqlab.widgets.coverage_explorer.subword_plot", plotted.append)
    page = Driver(sl.CoverageExplorer(tiny_folder("marian"), {"en": [line] * 10, "de": [line] * 10}))
    for side in ("en", "de"):
        page.set("Side", side)
        page.click("Plot lengths")
    assert plotted[0][0] == as_source.tokens_per_word != as_target.tokens_per_word == plotted[1][0]


def test_a_double_click_acts_once(page, tiny_folder, tmp_path):
    typed = {
        "New subwords": "5",
        "Another tokenizer": str(tiny_folder("bart")),
        "Save in": str(tmp_path / "new"),
    }
    for label, text in typed.items():
        page.set(label, text)
    for label in ("Extend", "Load", "Save"):
        page.click(label)
        before = (
            page.text,
            page["Tokenizer"].options,
            [each.stat().st_mtime_ns for each in tmp_path.rglob("*")],
        )
        page.click(label)
        assert (
            page.text,
            page["Tokenizer"].options,
            [each.stat().st_mtime_ns for each in tmp_path.rglob("*")],
        ) == before
    assert "Saved" in page.text
    page.set("Tokenizer", page["Tokenizer"].options[0][1])
    page.click("Save", error="is in use")
