"""The widgets as a user meets them. One file, so that one server and one kernel serve all the tests."""

import os
import re
from pathlib import Path

import pytest
from jupyter_browser import CHROMIUM, CLASSIC, open_notebook
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

HOSTILE = "<img src=x onerror=alert(1)> $x^$"
SETUP = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from tiny_models import PAIRS, save_tiny_model
import seqlab as sl

model = save_tiny_model("t5", "model")
languages = dict(src_lang="en", tgt_lang="de", generation=dict(max_new_tokens=4))
task = sl.Translation(model, PAIRS, valid=[({HOSTILE!r}, "Danke.")], **languages)
small, panel = dict(batch_tokens=100, eval_every=1000, precision="fp32"), None

def dawdle(row):
    time.sleep(pause)
"""
SLOW_SWEEP = """
hook = task.model.encoder.register_forward_hook(lambda *_: time.sleep(0.25))
sweep = sl.find_lr(task, steps=10, lr_end=1e-3, batch_tokens=100, precision="fp32")
hook.remove()
sweep
"""


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with open_notebook(tmp_path_factory.mktemp("notebook")) as notebook:
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def notebook(open_page):
    yield open_page
    if open_page.busy:  # a failed test must not leave training running
        open_page.interrupt()
    open_page.run("panel and (panel.stop(), panel.run and panel.wait()); panel = None")
    open_page.clear()


def live(output):
    """The widget in an `output`, without its hidden static copy."""
    return output.locator(".jupyter-widgets").first


def button(output, label):
    return output.get_by_role("button").filter(has_text=label)


def figure(output, label):
    """The large figure above `label`."""
    return output.get_by_text(label, exact=True).locator("xpath=../preceding-sibling::div")


def picture(output):
    return output.locator("img:visible").first


def expect_a_new_picture(output, before):
    expect(picture(output)).not_to_have_attribute("src", before)
    expect(picture(output)).to_have_js_property("complete", True)
    assert picture(output).evaluate("image => image.naturalWidth") > 100


def test_extend_changes_the_rates(notebook):
    output = live(notebook.run("sl.CoverageExplorer(model, ['Ẹ káàárọ̀, ọ̀rẹ́ mi.', 'Good morning.'])"))
    expect(figure(output, "come back whole")).to_have_text("50.0%")
    button(output, "Extend").click()
    expect(figure(output, "come back whole")).to_have_text("50.0% → 100.0%")


def test_a_slider_changes_the_curve(notebook):
    output = live(notebook.run("explorer = sl.ScheduleExplorer(); explorer"))
    expect(output).to_contain_text("warmup=100")
    before = picture(output).get_attribute("src")
    slider = output.locator(".widget-slider", has_text="Warm-up")
    slider.locator(".noUi-handle, .ui-slider-handle").drag_to(slider.locator(".slider-container"))
    expect(output).not_to_contain_text("warmup=100")
    expect_a_new_picture(output, before)
    expect(notebook.run("explorer.value.warmup > 300")).to_contain_text("True")


def test_the_next_batch_appears(notebook):
    output = live(notebook.run("sl.BatchViewer(task, batch_tokens=100)"))
    expect(output).to_contain_text("update 1 of")
    rows = output.locator(".widget-html", has_text="Key:").first
    before = rows.text_content()
    button(output, "Next update").click()
    expect(output).to_contain_text("update 2 of")
    expect(rows).not_to_have_text(before)


def test_a_slider_previews_other_noise(notebook):
    output = live(
        notebook.run("sl.BatchViewer(sl.Denoising(model, [text for text, _ in PAIRS], max_length=32))")
    )
    expect(output).to_contain_text("denoiser t5: rate=0.15")
    before = picture(output).get_attribute("src")
    slider = output.locator(".widget-slider", has_text="Rate")
    slider.locator(".noUi-handle, .ui-slider-handle").drag_to(slider.locator(".slider-container"))
    expect(output).to_contain_text("A preview of t5 with rate=")
    expect_a_new_picture(output, before)


OUTPUTS = """
test = [("Rain is coming", "Òjò ń bọ̀"), ("Thank you", "Ẹ ṣé"), ("Peace", "NKo ߖߐ߲ߛߊ ߦߋ߫ ߊ߲")]
ours, other = sl.evaluate(["Òjó bọ̀", "Ẹ ṣé", "NKo ߖߐ߲ߛߊ ߦߋ߫"], test), sl.evaluate(["Òjò ń bọ̀", "E", ""], test)
sl.OutputExplorer(ours, other, names=("ours", "other"), train=[("It rains", "Òjò ń rọ̀")])
"""


def test_outputs_are_sorted_filtered_and_traced_to_training(notebook):
    output = notebook.run(OUTPUTS).locator(".jupyter-widgets").first
    examples = output.get_by_role("list").last.get_by_role("listitem")
    expect(examples).to_have_count(3)
    expect(examples.first.locator("mark")).to_have_text(["ò", "ń", "ó"])
    output.get_by_label("Sort by").select_option(label="largest gain")
    expect(examples.first).to_contain_text("Thank you")
    peace = examples.filter(has_text="Peace")
    expect(peace.get_by_text("ߖߐ߲ߛߊ").first).to_have_css("direction", "rtl")
    missed = output.get_by_label("Most often missed")
    missed.select_option(index=0)
    expect(examples).to_have_count(1)
    expect(output).to_contain_text("In training: 1 of 1 example")
    expect(output).to_contain_text("It rains")
    output.get_by_label("Word", exact=True).fill("")
    output.get_by_label("Word", exact=True).press("Enter")
    expect(figure(output, "outputs shown")).to_have_text("3 of 3")


def test_start_stop_and_resume_complete_a_run(notebook):
    output = live(
        notebook.run(
            "pause = 0.5; panel = sl.TrainingPanel(task, 'panel', steps=60, progress=dawdle, **small); panel"
        )
    )
    button(output, "Start").dblclick()
    expect(figure(output, "status")).to_have_text("training")
    expect_a_new_picture(output, picture(output).get_attribute("src"))
    expect(notebook.run("panel.run.status")).to_contain_text("running")
    output.get_by_placeholder("A text for the model").fill("Thank you.")
    button(output, "Try").click()
    expect(output).to_contain_text("Output after update")

    button(output, "Stop").click()
    expect(figure(output, "status")).to_have_text("stopped")
    notebook.run("pause = 0")
    button(output, "Resume").click()
    expect(figure(output, "status")).to_have_text("finished")
    expect(output).to_contain_text("Resuming from update")
    expect(output.get_by_role("alert")).to_have_count(0)
    expect(notebook.run("list(panel.run.history['step']) == list(range(1, 61))")).to_contain_text("True")


@pytest.mark.parametrize("launch", ["button", "cell"])
def test_a_panel_in_the_foreground_can_be_stopped(notebook, launch):
    output = live(
        notebook.run(
            f"pause = 0.1; panel = sl.TrainingPanel(task, {launch!r}, foreground=True, steps=9999, "
            "progress=dawdle, **small); panel"
        )
    )
    button(output, "Start").click() if launch == "button" else notebook.start("panel.start()")
    expect(figure(output, "training loss")).to_be_visible()
    # JupyterLab sends clicks to a thread that no interrupt reaches, so there the panel offers Stop.
    if launch == "button" and button(output, "Stop").is_enabled():
        button(output, "Stop").click()
    else:
        expect(output).to_contain_text("interrupt the kernel")
        notebook.interrupt()
    expect(figure(output, "status")).to_have_text("stopped")
    expect(button(output, "Resume")).to_be_enabled()
    notebook.wait()


def test_an_interrupt_stops_a_panel_that_a_cell_waits_for(notebook):
    output = live(
        notebook.run(
            "pause = 0.1; "
            "panel = sl.TrainingPanel(task, 'waited', steps=9999, progress=dawdle, **small); panel"
        )
    )
    waiting = notebook.start("panel.start(); panel.wait().status")
    expect(figure(output, "training loss")).to_be_visible()
    notebook.interrupt()
    expect(waiting).to_contain_text("'stopped'")


def test_plain_train_draws_live_and_an_interrupt_stops_it_cleanly(notebook):
    output = notebook.start(
        "pause = 0.1; "
        "run = sl.train(task, 'plain', steps=9999, progress=dawdle, **small | dict(eval_every=20))"
    )
    expect(figure(output, "status")).to_have_text("training")
    expect_a_new_picture(output, picture(output).get_attribute("src"))
    notebook.interrupt()
    notebook.wait()
    expect(figure(output, "status")).to_have_text("stopped")
    saved = "(run.folder / 'checkpoints').glob('step-*')"
    expect(notebook.run(f"[int(each.name[5:]) for each in {saved}] == [len(run.history)]")).to_contain_text(
        "True"
    )


@pytest.mark.parametrize(
    "code",
    [
        f"sl.CoverageExplorer(model, {{{HOSTILE!r}: [{HOSTILE!r}], 'other': ['Good morning.']}})",
        f"sl.BatchViewer(sl.Translation(model, [*PAIRS, ({HOSTILE!r}, '')], **languages))",
        "panel = sl.TrainingPanel(task, 'hostile', steps=1, **small); panel.start(); panel.wait(); panel",
        f"sl.OutputExplorer(sl.evaluate([{HOSTILE!r}], [({HOSTILE!r}, 'x')]), names=[{HOSTILE!r}])",
    ],
    ids=["coverage", "batches", "training", "outputs"],
)
def test_users_text_stays_text(notebook, code):
    output = notebook.run(code)
    expect(live(output)).to_contain_text(HOSTILE)
    expect(output.locator("img[src='x'], .MathJax, mjx-container")).to_have_count(0)


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def test_a_typed_rate_and_warm_up_stay_as_typed(notebook):
    output = live(notebook.run("explorer = sl.ScheduleExplorer(); explorer"))
    enter(output.locator(".widget-slider:has-text('Peak rate') + .widget-text input"), "3e-4")
    enter(output.get_by_label("Steps", exact=True), "40")
    expect(output).to_contain_text("lr=0.0003, warmup=40, steps=40")
    enter(output.get_by_label("Steps", exact=True), "1e3")
    expect(output).to_contain_text("lr=0.0003, warmup=100, steps=1000")
    expect(notebook.run("explorer.value")).to_contain_text("lr=0.0003, warmup=100, steps=1000")


def test_a_double_click_on_save_saves_once(notebook):
    output = live(notebook.run("sl.CoverageExplorer(model, ['Good morning.'])"))
    output.get_by_label("Save in").fill("saved")
    button(output, "Save").dblclick()
    expect(output).to_contain_text("Saved model in 'saved'")
    notebook.run("time.sleep(0.5)")  # for the second click, which JupyterLab may hand to another thread
    expect(output.get_by_role("alert")).to_have_count(0)


def test_a_failure_leaves_its_error_and_the_typed_values(notebook):
    output = live(notebook.run("sl.TrainingPanel(sl.Translation(model, PAIRS, **languages), 'fails')"))
    typed = {"Train for": "1,000", "Peak rate": "3e30", "LoRA rank": "off", "Tokens an update": "1e2"}
    for label, text in typed.items():
        output.get_by_label(label).fill(text)
    button(output, "Start").click()
    expect(figure(output, "status")).to_have_text("failed")
    expect(button(output, "Start")).to_be_enabled()
    expect(output.get_by_role("alert")).to_contain_text("a lower “Peak rate”")
    enter(output.get_by_label("Folder"), "another")
    expect(output.get_by_role("alert")).to_have_count(0)
    for label, text in typed.items():
        expect(output.get_by_label(label)).to_have_value(text)


def test_a_reopened_notebook_has_the_curves_and_nothing_dead(notebook):
    output = notebook.run("panel = sl.TrainingPanel(task, 'kept', steps=3, **small); panel")
    notebook.run("panel.start(); panel.wait(); panel")
    expect(figure(live(output), "status")).to_have_text("finished")
    expect(output.locator("img:visible")).to_have_count(3)  # the copy is hidden
    sweep = notebook.start(SLOW_SWEEP)
    expect(sweep.locator("progress")).to_be_visible()
    notebook.wait()
    expect(sweep.locator("progress")).to_have_count(0)
    with notebook.reopened() as again:
        page = again.page
        expect(page.get_by_alt_text("Validation chrF++").locator("visible=true")).to_have_count(2)
        expect(page.get_by_text("finished", exact=True).locator("visible=true")).to_have_count(2)
        expect(page.get_by_alt_text("Loss after each update")).to_be_visible()
        if not CLASSIC:
            expect(page.get_by_text("model not found")).to_have_count(2)
        expect(
            page.get_by_text(re.compile(r"model not found|Trying learning rates: ")).locator("visible=true")
        ).to_have_count(0)


@pytest.mark.parametrize(
    "code",
    [
        "sl.compare({str(n).ljust(28, 'x'): made_up_run(growth=0.9 + n / 40) for n in range(10)})",
        "made_up_run().plot()",
        "panel = sl.TrainingPanel(task, 'narrow', steps=2, **small); panel.start(); panel.wait(); panel",
        "sl.ScheduleExplorer(task=task, groups={'encoder.*': {'lr': 1e-4}})",
        "sl.BatchViewer(sl.Denoising(model, [text for text, _ in PAIRS], max_length=32))",
        "sl.CoverageExplorer(model, ['Good morning.'], compare=model)",
    ],
    ids=["compare", "run", "training", "schedules", "batches", "coverage"],
)
def test_plots_keep_their_size_in_a_narrow_window(notebook, code):
    with notebook.narrowed(600):
        output = notebook.run(f"from test_plots import made_up_run; {code}")
        expect(picture(output)).to_have_js_property("complete", True)
        pictures = output.locator("img:visible").all()
        for each in pictures:
            box = each.bounding_box()
            assert box["width"] > 0.8 * each.evaluate("image => image.naturalWidth")
            assert box["x"] + box["width"] <= 600
        for legend in output.get_by_role("note", name="Legend").all():
            box = legend.bounding_box()
            assert box["x"] + box["width"] <= 600
            assert not any(overlap(box, each.bounding_box()) for each in pictures)


def overlap(one, other):
    sides = ("x", "width"), ("y", "height")
    return all(one[at] + 1 < other[at] + other[by] and other[at] + 1 < one[at] + one[by] for at, by in sides)
