import re

import numpy as np
import pytest
from denoising_rows import TEXTS
from widget_driver import Driver

import seqlab as sl


@pytest.fixture(scope="module")
def build(tiny_folder):
    return lambda **options: sl.Denoising(tiny_folder("t5"), TEXTS * 3, **{"max_length": 64} | options)


def chips(page):
    """The role, id, span and colour of each token on the page."""
    for _, tag in page.markup.tags:
        if found := re.match(r"(\w+), id (\d+), position \d+(?:, span (\d+))?", tag.get("title", "")):
            yield found[1], int(found[2]), found[3], re.search(r"background:([^;]+)", tag["style"])[1]


def test_a_sentinel_and_its_span_share_a_colour_that_the_next_lacks(build):
    task = build(rate=0.4)
    page, batch = Driver(sl.BatchViewer(task, batch_tokens=1)), next(task.batches(batch_tokens=1))
    shown = list(chips(page))
    assert [index for _, index, _, _ in shown] == [*batch["input_ids"][0], *batch["labels"][0]]
    assert "denoiser t5: rate=0.4, span=3" in page.text and "Denoiser" not in page.labels
    colours = []
    for number in range(sum(role == "sentinel" for role, *_ in shown) // 2):
        roles, ids, _, own = zip(*(chip for chip in shown if chip[2] == str(number + 1)), strict=True)
        assert roles[:3] == ("sentinel", "sentinel", "target") and len(set(own)) == 1
        assert task.tokenizer.convert_ids_to_tokens(list(ids[:2])) == [f"<extra_id_{number}>"] * 2
        colours.append(own[0])
    assert len(colours) > 6 and (np.array(colours[1:]) != colours[:-1]).all()
    assert not set(colours) & {colour for _, _, span, colour in shown if span is None}


def test_the_sliders_preview_what_those_options_would_train_on(build):
    task = build()
    page, before = Driver(sl.BatchViewer(task, batch_tokens=400)), str(next(task.batches()))
    original, pictures = list(chips(page)), page.pictures
    page.set("Rate", 0.5)
    page.set("Span length", 8)
    assert "A preview of t5 with rate=0.5, span=8" in page.text and page.pictures[0] != pictures[0]
    assert list(chips(page)) == list(chips(Driver(sl.BatchViewer(build(rate=0.5, span=8), batch_tokens=400))))
    assert str(next(task.batches())) == before
    page.click("Reset")
    assert list(chips(page)) == original and "preview" not in page.text


def test_the_histograms_are_of_the_chosen_denoiser(build):
    task = build(objective="ul2")
    means = {name: task.histograms(name)["spans"].mean() for name in ("R1", "X2")}
    assert means == pytest.approx({"R1": 3, "X2": 8}, abs=0.5)
    assert task.histograms("X2")["inputs"].max() == 64


def test_choosing_a_denoiser_shows_one_of_its_rows_and_its_sliders(build):
    page = Driver(sl.BatchViewer(build(objective="ul2"), batch_tokens=1))
    page.set("Denoiser", "S")
    assert "denoiser S: rate=0.25" in page.text and "Span length" not in page.labels
    assert next(chips(page))[0] == "mode"
    page.set("Denoiser", "X2")
    assert "denoiser X2: rate=0.5, span=8" in page.text and page["Span length"].value == 8


def test_a_preview_may_need_sentinels_and_one_that_cannot_fit_says_why(build):
    task = build(max_length=512, max_target_length=400)
    page, size = Driver(sl.BatchViewer(task)), len(task.tokenizer)
    page.set("Span length", 1)
    page.set("Rate", 0.3)
    assert "<extra_id_100>" in page.text and len(task.tokenizer) == size
    page.set("Rate", 0.9, error="It would fit with max_target_length=")
    page.click("Reset")
