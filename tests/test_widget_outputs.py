import pytest
from hypothesis import given
from hypothesis import strategies as st
from widget_driver import HOSTILE, Driver, Markup

import seqlab as sl
from seqlab.widgets.differences import differences, marked_text

TEST = [
    ("The rain is coming today", "Òjò ń bọ̀ lónìí"),
    ("Thank you", "Ẹ ṣé"),
    ("The rain has stopped now", "Òjò ti dá báyìí o"),
    ("Yes", "Bẹ́ẹ̀ni"),
]
OURS, OTHER = ["Òjó ń bọ̀ lónìí", "Ẹ ṣé", "Òjó dá", ""], ["Òjò", "E se", "Òjò ti dá báyìí o", "Yes"]
TRAIN = [("It rains", "ÒJÒ ń rọ̀"), ("Rainy", "Olójò"), *[("Heavy rain", "Òjò ńlá")] * 4]


@pytest.fixture
def explorer():
    ours = sl.evaluate(OURS, TEST, metrics=["ter"])
    other = sl.evaluate(OTHER[::-1], TEST[::-1], metrics=["ter"])  # in another order
    return Driver(sl.OutputExplorer(ours, other, names=("ours", "other"), train=TRAIN))


def shown(explorer):
    """The examples on the page, by their places in `TEST`."""
    page = explorer.text.partition("Key:")[2]
    found = [place for place, (source, _) in enumerate(TEST) if f"source {source} reference" in page]
    return sorted(found, key=lambda place: page.index(f"source {TEST[place][0]} reference"))


def test_outputs_are_sorted_by_score_or_gain(explorer):
    assert shown(explorer) == [3, 2, 0, 1]
    for order, expected in {
        "best first": [1, 0, 2, 3],
        "largest loss": [2, 3, 0, 1],
        "line": [0, 1, 2, 3],
    }.items():
        explorer.set("Sort by", order)
        assert shown(explorer) == expected == (explorer.widget.outputs.line - 1).tolist()
    explorer.set("Sort by", "best first")
    explorer.set("Metric", "ter")
    assert shown(explorer)[0] == 1  # the lowest TER is the best
    explorer.set("System", "other")
    assert shown(explorer)[0] == 2


def test_filters_combine_and_the_figures_are_of_what_passes(explorer):
    explorer.set("Flag", "empty")
    assert shown(explorer) == [3]
    explorer.set("System", "other")
    assert len(shown(explorer)) == 4
    explorer.set("Words in the reference", (5, 5))
    assert shown(explorer) == [2] and "100 chrF++ of other on these" in explorer.text
    explorer.set("Word", "thank")
    assert "No output passes" in explorer.text
    explorer.set("Words in the reference", (1, 5))
    assert shown(explorer) == [1]


def test_a_missed_word_leads_to_its_outputs_and_its_training_examples(explorer):
    assert explorer["Most often missed"].options[0] == ("2 of 2: \u2068òjò\u2069", "òjò")
    assert [word for _, word in explorer["Most often added"].options] == ["òjó"]
    explorer.set("Most often missed", "òjò")
    assert shown(explorer) == [2, 0]
    assert "Found in 5 of 6 training examples" in explorer.text and "It rains" in explorer.text
    explorer.click("Next examples")
    assert "It rains" not in explorer.text and "Rainy" not in explorer.text and "Heavy rain" in explorer.text
    explorer.set("Where it is", "added")
    assert shown(explorer) == []
    explorer.set("Word", "")
    assert len(shown(explorer)) == 4 and "Found in" not in explorer.text


def test_a_word_of_any_reference_is_not_invented():
    result = sl.evaluate(
        ["a big dog"], [{"en": "x", "de": "a big cat", "b": "the dog"}], columns=("en", "de", "b")
    )
    explorer = Driver(sl.OutputExplorer(result))
    assert (len(explorer["Most often added"].options), explorer["Most often missed"].options[0][1]) == (
        0,
        "cat",
    )
    assert "System" not in explorer.labels and "largest gain" not in explorer["Sort by"].options
    explorer.set("Word", "cat")
    assert "pass train=" in explorer.text


def marked(pieces):
    return [text.strip() for text, is_marked in pieces if is_marked and text.strip()]


def test_differences_are_marked_by_character():
    reference, output = differences("Òjò ń bọ̀ lónìí", "Òjò bọ́ lóníi pupo")
    assert (marked(reference), marked(output)) == (["ń", "ọ̀", "ì"], ["ọ́", "i", "pupo"])
    assert list(map(marked, differences("猫在睡觉", "狗在睡觉"))) == [["猫"], ["狗"]]


TEXTS = st.lists(st.sampled_from(["cat", "cats", "ọ̀", "ọ", " ", " ", ",", "猫", "\n", "ߖߐ߲", "<b>"])).map(
    "".join
)


@given(TEXTS, TEXTS)
def test_the_pieces_spell_both_texts_and_what_is_unmarked_is_shared(first, second):
    own, other = differences(first, second)
    assert ["".join(text for text, _ in side) for side in (own, other)] == [first, second]
    assert len({"".join(text for text, is_marked in side if not is_marked) for side in (own, other)}) == 1
    assert "b" not in [tag for tag, _ in Markup(marked_text(own)).tags]


def test_text_stays_text_and_reads_in_its_own_direction():
    test = [(HOSTILE, f"{HOSTILE} a"), ("Peace", "NKo ߖߐ߲ߛߊ ߦߋ߫ ߊ߲"), ("Long", "word " * 5000)]
    result = sl.evaluate([HOSTILE, "ߖߐ߲ߛߊ\u202e", "other " * 5000], test)
    explorer = Driver(sl.OutputExplorer(result, names=[HOSTILE], train=test))
    explorer.set("Word", "img")
    assert "img" not in [tag for tag, _ in explorer.markup.tags] and explorer.text.count(HOSTILE) > 4
    explorer.set("Word", "")
    assert [attributes.get("dir") for _, attributes in explorer.markup.tags].count("rtl") == 2
    assert "⟨U+202E⟩" in explorer.text and "23,499 more characters" in explorer.text
    assert "Peace" in explorer.widget._repr_mimebundle_()["text/html"]


def test_mistakes_are_named():
    result = sl.evaluate(OURS, TEST)
    with pytest.raises(sl.InputError, match="different examples"):
        sl.OutputExplorer(result, sl.evaluate(OURS[:2], TEST[:2]))
    with pytest.raises(sl.InputError, match="a different name for each"):
        sl.OutputExplorer(result, result, names=["one"])
    with pytest.raises(sl.InputError, match="not list"):
        sl.OutputExplorer(OURS)
