import gc
import subprocess
import sys

import pytest
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure
from tiny_models import PAIRS
from widget_driver import Driver, Markup

import seqlab as sl
from seqlab.training.schedules import SCHEDULE_OPTIONS
from seqlab.widgets.base import View
from seqlab.widgets.parts import button
from seqlab.widgets.schedule_views import sample_curve, schedule_plot


@pytest.fixture
def page():
    return Driver(sl.ScheduleExplorer())


@pytest.mark.parametrize("name", SCHEDULE_OPTIONS)
def test_each_control_of_each_schedule_changes_the_curve_and_the_code(page, name):
    page.set("Schedule", name)
    own = [label for label in page.labels if label not in ("Schedule", "Log axis", "Pin", "Clear pins")]
    assert len(own) == 2 + (name != "constant") + len(SCHEDULE_OPTIONS[name])
    for label in own:
        before = page.widget.value, page.pictures
        page.set(
            label,
            1e-4
            if label == "Final learning rate"
            else int(page[label].value) * 2
            if label == "Steps"
            else page[label].value * 2 or 50,
        )
        assert page.widget.value != before[0] and page.pictures != before[1], label
        assert repr(page.widget.value) in page.text
    assert eval(repr(page.widget.value)) == page.widget.value


def test_the_rate_is_the_one_that_the_slider_displays(page):
    page.set("Peak learning rate", 10**-3.5)
    assert page.widget.value.lr == 3.2e-4


def test_typed_numbers_are_kept_as_typed(page):
    page.set("Schedule", "wsd")
    page.set("Steps", "2e3")
    for label, text in {
        "Peak learning rate": "3.25e-4",
        "Warm-up steps": "1,000",
        "Decay fraction": "0.125",
    }.items():
        page.type(label, text)
    page.set("Peak learning rate", 10**-3.5)  # the nearest notch, with which a browser answers
    assert page.widget.value == sl.schedule("wsd", lr=3.25e-4, steps=2000, warmup=1000, decay=0.125)
    page.type("Peak learning rate", "fast", error="Peak learning rate takes a number")
    page.set("Peak learning rate", 1e-2)
    assert page.widget.value.lr == 1e-2


def test_a_shorter_run_cuts_the_warm_up_only_while_it_is_shorter(page):
    page.set("Steps", 40)
    assert (
        'sl.schedule("cosine", lr=0.001, warmup=40, steps=40)' in page.text and "shortened to 40" in page.text
    )
    page.set("Steps", 1)
    page.set("Log axis", True)
    page.set("Steps", 1000)
    assert (page.widget.value.warmup, page["Warm-up steps"].value) == (
        100,
        100,
    ) and "shortened to" not in page.text


def test_pins_stay_until_they_are_cleared(page):
    first = repr(page.widget.value)
    page.click("Pin")
    page.click("Pin")
    page.set("Schedule", "linear")
    assert f"pin 1 {first}" in page.text and "pin 2" not in page.text
    for steps in (200, 300, 400, 500):
        page.set("Steps", steps)
        page.click("Pin")
    page.set("Steps", 600)
    page.click("Pin", error="Press Clear pins")
    page.click("Clear pins")
    assert "pin 1" not in page.text


def test_the_log_axis_redraws(page):
    before = page.pictures
    page.set("Log axis", True)
    assert page.pictures != before


def test_an_impossible_choice_is_shown_and_never_handed_on(page):
    page.type("Final learning rate", "0.5", error="is above “Peak learning rate” set to 0.001")
    with pytest.raises(sl.InputError, match="above “Peak learning rate”"):
        _ = page.widget.value
    page.type("Final learning rate", "0")
    assert page.widget.value.options["lr_end"] == 0


def test_a_long_run_is_sampled_without_losing_its_peak():
    curve = sl.schedule("square-root", lr=1e-2, warmup=7, steps=10**9, num_plateau_steps=3)
    steps, rates = sample_curve(curve)
    assert len(steps) < 600 and (steps[0], steps[-1]) == (0, 10**9 - 1)
    assert max(rates) == 1e-2


def test_the_drawn_rates_are_those_that_training_uses(tiny_folder, tmp_path):
    task = sl.Translation(tiny_folder("t5"), PAIRS, src_lang="en", tgt_lang="de")
    groups = {"decoder.block.*": {"lr": 5e-5}}
    page = Driver(sl.ScheduleExplorer(task=task, groups=groups))
    page.set("Steps", 4)
    page.set("Warm-up steps", 1)
    page.set("Peak learning rate", 1e-3)
    weights = sum(each.numel() for each in task.model.decoder.block.parameters())
    assert f"decoder.block.* {weights:,} 5e-05" in page.text
    assert "embeddings" in page.text

    whole, by_group = page.widget._views()[0].axes
    drawn = {line.get_label(): list(line.get_ydata()) for line in by_group.lines}
    run = sl.train(task, tmp_path, schedule=page.widget.value, groups=groups, precision="fp32")
    assert list(whole.lines[0].get_ydata()) == drawn["default"] == pytest.approx(list(run.history.lr))
    assert drawn["decoder.block.*"] == pytest.approx(list(run.history.lr / 20))
    (scale,) = run.settings["embedding_scales"].values()
    assert drawn["embeddings"] == pytest.approx(list(run.history.lr * scale))

    with pytest.raises(sl.InputError, match="matches no trainable parameter"):
        sl.ScheduleExplorer(task=task, groups={"nothing": {"lr": 1e-4}})
    with pytest.raises(sl.InputError, match="task= must be a task"):
        sl.ScheduleExplorer(groups=groups)


def test_a_group_may_be_called_anything():
    plot = schedule_plot(sl.schedule("t5", lr=1e-3, steps=9), groups=[{"name": "_$x^$", "scale": 0.0}])
    assert plot.png()
    assert [text.get_text() for text in plot.axes[1].get_legend().get_texts()] == ["_$x^$"]


def test_it_needs_neither_torch_nor_pyplot():
    code = "import sys, seqlab; seqlab.ScheduleExplorer(); "
    code += "print({'torch', 'matplotlib.pyplot'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_redrawing_keeps_no_figure(page):
    def figures():
        gc.collect()
        return sum(type(each).__mro__.count(Figure) for each in gc.get_objects())

    before = figures()
    for steps in (200, 300, 400):
        page.set("Steps", steps)
    assert figures() <= before


def test_ipython_gets_the_live_widget_and_a_static_view(page):
    bundle, _ = DisplayFormatter().format(page.widget)
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] == page.widget.model_id
    static = Markup(bundle["text/html"])
    assert repr(page.widget.value) in static.text and "img" in dict(static.tags)


def test_an_unexpected_error_is_shown_too():
    view, divide = View(), button("Divide")
    view.children = [divide, view._events.message]
    view._events.on(lambda: 1 / 0, divide)
    Driver(view).click("Divide", error="ZeroDivisionError")
