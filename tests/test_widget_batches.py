import re

import numpy as np
import pytest
from tiny_jobs import build
from tiny_models import PAIRS
from transformers import AutoTokenizer
from widget_driver import HOSTILE, Driver, Markup

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.batching.batch import Batch, input_side
from seqlab.training.report import DroppedRow, Report, TruncatedRow
from seqlab.training.task import Task
from seqlab.widgets.batch_views import Spelling
from seqlab.widgets.report_views import lengths_plot


@pytest.fixture(scope="module")
def task(tiny_folder):
    pairs = [*PAIRS, (HOSTILE, ""), ("Hund " * 60, HOSTILE), *[("", "Leer")] * 9]
    valid = [PAIRS[0], ("Alone", "")]
    return sl.Translation(tiny_folder("t5"), pairs, src_lang="en", tgt_lang="de", valid=valid, max_length=50)


def chips(page):
    """The role, id and loss of each token on the page."""
    tags = [tag for _, tag in page.markup.tags if "title" in tag]
    found = [re.match(r"(\w+), id (\d+)", tag["title"]) for tag in tags]
    return [
        (each[1], int(each[2]), "3px solid" in tag["style"]) for each, tag in zip(found, tags, strict=True)
    ]


def every_chip(page):
    seen = chips(page)
    while not page["Next sequences"].disabled:
        page.click("Next sequences")
        seen += chips(page)
    return seen


def expected_chips(batch):
    expected = []
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        expected += [("prompt", index, False) for index in ids[mask == 1].tolist()]
        expected += [("target", index, True) for index in labels[labels != NO_LOSS].tolist()]
    return expected


def test_it_shows_exactly_the_batches_of_training(task):
    page = Driver(sl.BatchViewer(task, batch_tokens=200, seed=3))
    assert page["Previous update"].disabled and "Show the model's predictions" not in page.labels
    for epoch in (0, 1):
        batches = list(task.batches(batch_tokens=200, seed=3, epoch=epoch))
        for number, batch in enumerate(batches, 1):
            expected = expected_chips(batch)
            padding = 1 - len(expected) / (batch["input_ids"].numel() + batch["labels"].numel())
            bearing = sum(loss for *_, loss in expected)
            assert f"Epoch {epoch}, update {number} of {len(batches)}" in page.text
            assert (
                f"{len(expected)} tokens, without padding {padding:.1%} padding {bearing} tokens trained on"
                in page.text
            )
            assert every_chip(page) == expected
            page.click("Next update")
    page.click("Previous update")
    assert every_chip(page) == expected_chips(batches[-1])


def test_the_boxes_jump_to_any_update(task):
    page = Driver(sl.BatchViewer(task))
    for label, value in {"Tokens per update": 100, "Seed": 5, "Epoch": 7, "Update": 4}.items():
        page.set(label, value)
    assert every_chip(page) == expected_chips(list(task.batches(batch_tokens=100, seed=5, epoch=7))[3])
    page.set("Tokens per update", 0, error="Tokens per update must be a whole number")
    page.click("Next update", error="Tokens per update must be a whole number")
    page.set("Tokens per update", 10_000)
    assert "update 1 of 1" in page.text
    page.set("Sequence", 17)
    assert "Sequence 17 ·" in page.text and "Sequence 16 ·" not in page.text


def test_dropped_and_truncated_rows_are_all_listed(task):
    page = Driver(sl.BatchViewer(task, batch_tokens=10_000))
    assert f"17 empty target {HOSTILE}" in page.text and "27 empty source" not in page.text
    assert "img" not in dict(page.markup.tags)
    page.click("Next examples")
    assert "27 empty source Leer" in page.text
    (cut,) = task.report.truncated_rows
    page.set("List", "truncated")
    assert f"18 source {cut.tokens_lost}" in page.text
    page.set("List", "dropped in validation")
    assert "2 empty target Alone" in page.text
    (batch,) = task.updates(batch_tokens=10_000, seed=0, epoch=0)
    page.set("Sequence", batch.lines.tolist().index(18) + 1)
    assert f"line 18 ✂ source truncated: {cut.tokens_lost} tokens lost" in page.text


def test_the_static_view_has_rows_histograms_and_dropped_rows(task):
    static = Markup(sl.BatchViewer(task)._repr_mimebundle_()["text/html"])
    assert "Sequence 1 ·" in static.text and "empty target" in static.text
    assert [tag["alt"] for name, tag in static.tags if name == "img"] == [
        "Length of the source",
        "Length of the target",
    ]


def test_the_histogram_holds_every_row_and_parts_them_at_the_limit():
    lengths = np.array([*range(1, 400), 10**6])
    (axes,) = lengths_plot(Report(lengths={"$x^$": lengths}, limits={"$x^$": 128})).axes
    rows, edges, _ = axes.patches[0].get_data()
    assert rows.sum() == 400 and rows[edges[:-1] > 128].sum() == 272
    assert axes.lines[0].get_label() == "limit of 128: 272 longer" and axes.figure.png()


@pytest.mark.parametrize("options", [{"batch_tokens": 0}, {"seed": -1}, {"seed": 1.5}, {"task": PAIRS}])
def test_bad_arguments_are_refused(task, options):
    with pytest.raises(sl.InputError, match=next(iter(options))):
        sl.BatchViewer(**{"task": task} | options)


def test_byte_level_pieces_are_spelled_as_text_or_as_bytes(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("bart"))
    spelling = Spelling(tokenizer)
    assert "".join(map(spelling.of, tokenizer("a b\nọ").input_ids)) == r"<s>a▁b↵\xe1\xbb\x8d</s>"
    assert Spelling(AutoTokenizer.from_pretrained(tiny_folder("t5"))).of(10**6) == "id 1000000"


class Toy(Task):
    """One update that uses everything in the contract: a row with hidden tokens, and a packed row."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.report = Report(3, [DroppedRow(9, HOSTILE, "")], [TruncatedRow(8, "conversation", 1)])

    def _ids(self, *rows):
        def index(letter):
            return NO_LOSS if letter == "-" else self.tokenizer.convert_tokens_to_ids(letter)

        return np.array([[index(letter) for letter in row] for row in rows])

    def count_updates(self, *, batch_tokens, seed, epoch):
        return 1

    def updates(self, *, batch_tokens, seed, epoch, start=0):
        side = input_side(
            self._ids("aMrkSoPP", "uvwxyzab"),
            np.array([6, 8]),
            labels=self._ids("-bck----", "-vw-yz-b"),
            token_type_ids=np.array([[0, 0, 0, 1, 1, 1, 0, 0], [0] * 8]),
            position_ids=np.array([[2, 3, 4, 5, 6, 7, 0, 0], [0, 1, 2, 0, 1, 2, 0, 1]]),
        )
        per_row = {"next_sentence_label": np.array([1, 0])}
        yield Batch({"text": side}, np.array([7, 8]), per_row, np.array(["span", HOSTILE]))

    def roles(self, batch):
        roles = super().roles(batch)["text"].astype("U8")
        roles[0, 1:6] = "masked", "replaced", "kept", "sentinel", "novel"
        return {"text": roles}

    def counts(self, batch):
        return super().counts(batch) | {"sentence": np.ones(len(batch), dtype=int)}

    def guesses(self, batch):
        return [[(1, [("b", 0.75), (HOSTILE, 0.125)])] if line == 7 else [] for line in batch.lines]

    def describe(self):
        return {}


@pytest.fixture
def toy(tiny_folder):
    return Driver(sl.BatchViewer(Toy(AutoTokenizer.from_pretrained(tiny_folder("t5")))))


def test_another_job_appears_with_its_roles_originals_and_segments(toy):
    assert "8 labels for the token loss 2 labels for the sentence loss" in toy.text
    assert "Key:prompt target masked replaced kept sentinel padding novel trained on" in toy.text
    assert (
        "Sequence 1 · line 7 · span · next_sentence_label = 1 "
        "segment 0 aMmasked brreplaced c segment 1 kkeptSsentinelonovelpadding × 2 "
    ) in toy.text
    assert [loss for *_, loss in chips(toy)[:6]] == [False, True, True, True, False, False]


def test_packed_examples_are_set_apart(toy):
    assert "✂ conversation truncated: 1 token lost example 1 uvw example 2 xyz example 3 ab" in toy.text
    assert toy.pictures == []


def test_guesses_come_on_request_for_the_rows_on_show(toy):
    assert "75%" not in toy.text
    toy.click("Show the model's predictions")
    assert f"1 b b 75% {HOSTILE} 12%" in toy.text and "img" not in dict(toy.markup.tags)
    toy.set("Sequence", 2)
    toy.click("Show the model's predictions", error="no tokens for the model to predict")


def test_a_cut_in_one_direction_is_not_shown_in_another(tiny_folder):
    corpora = {("en", "de"): [("Hund " * 60, "Hund")], ("en", "fr"): [("Dog", "Chien")]}
    page = Driver(
        sl.BatchViewer(sl.Translation(tiny_folder("t5"), corpora, max_length=50), batch_tokens=1000)
    )
    assert "1 to 2 of 2" in page.text and page.text.count("✂") == 1


@pytest.mark.parametrize("job", ["prompted", "causal_lm"])
def test_a_decoder_only_task_shows_its_labels_and_each_corpus(job):
    task = build(job, {})
    page, batch = Driver(sl.BatchViewer(task, batch_tokens=10_000)), next(task.batches(batch_tokens=10_000))
    seen = chips(page)
    while not page["Next sequences"].disabled:
        page.click("Next sequences")
        seen += chips(page)
    assert [index for _, index, loss in seen if loss] == batch["labels"][batch["labels"] != NO_LOSS].tolist()
    assert len(re.findall(r"\d+% of the", page.text.partition("The whole corpus")[2])) == 2


def test_the_shares_of_an_update_are_those_that_training_logs(tiny_folder, tmp_path):
    corpora = [PAIRS, sl.Corpus(PAIRS[::-1], weight=0.5, tag="<bt>")]
    task = sl.Translation(tiny_folder("t5"), corpora, src_lang="en", tgt_lang="de")
    text = Driver(sl.BatchViewer(task, batch_tokens=300)).text
    logged = sl.train(task, tmp_path, steps=1, batch_tokens=300).history.filter(like="share").iloc[0]
    assert len(logged) == 2 and logged.min() > 0
    for name, share in logged.items():
        assert f"{name.removeprefix('share_')} {share:.0%}" in text.partition("Key:")[0]
