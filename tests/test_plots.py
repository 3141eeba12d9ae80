"""Plots stay readable with many runs, long names and a run that diverges."""

import math
from io import BytesIO
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imread
from widget_driver import HOSTILE, Markup

import seqlab as sl


def made_up_run(lr=1e-3, growth=0.95, steps=100, best_by="chrf"):
    def loss(step):
        return 1 + 4 * growth ** (100 * step / steps)

    numbers = np.unique(np.linspace(1, steps, 100).astype(int)).tolist()
    updates = [{"step": each, "loss": loss(each), "lr": lr * (1 - each / (steps + 1))} for each in numbers]
    scores = [{"step": each, "loss": loss(each), best_by: loss(each)} for each in (0, steps // 2, steps)]
    return sl.Run(Path("absent"), "finished", {"steps": steps}, {}, best_by, updates, scores)


def drawn(plot):
    FigureCanvasAgg(plot).draw()
    return plot


@pytest.mark.parametrize("length", [3, 28, 300])
def test_ten_names_are_whole_and_clear_of_the_curves(length):
    runs = {f"{number}".ljust(length, "W"): made_up_run(growth=0.9 + number / 110) for number in range(10)}
    plot = drawn(sl.compare(runs).plot())
    (legend,) = plot.legends
    box = legend.get_window_extent()
    assert [text.get_text().replace("\n", "") for text in legend.get_texts()] == list(runs)
    assert plot.bbox.contains(*box.p0) and plot.bbox.contains(*box.p1)
    assert not any(box.overlaps(axes.get_tightbbox()) for axes in plot.axes)
    assert len({line.get_color() for line in plot.axes[0].lines}) == 10


def test_forty_curves_differ_in_style():
    lines = sl.compare({str(number): made_up_run() for number in range(40)}).plot().axes[0].lines
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 40


def test_a_diverged_run_flattens_no_other_curve_and_is_named():
    diverged = made_up_run(lr=30, growth=1.2, best_by="perplexity")
    diverged.history_rows[-1]["loss"] = math.nan
    plot = sl.compare({"good": made_up_run(best_by="perplexity"), "wild": diverged}).plot()
    for axes in drawn(plot).axes:
        heights = axes.transData.transform(axes.lines[0].get_xydata())[:, 1].clip(axes.bbox.y0)
        assert np.ptp(heights) > 0.2 * axes.bbox.height, axes.get_title("left")
    assert "wild (loss rises to 2.76e+08; not finite at update 100)" in Markup(plot.html("Curves")).text
    assert diverged.plot().axes[0].get_ylim()[1] < 15


def test_a_run_that_does_not_diverge_is_drawn_whole():
    run = made_up_run()
    run.history_rows[10]["loss"] = 8.0
    assert run.plot().axes[0].get_ylim()[1] >= 8


@pytest.mark.parametrize("steps", [2, 9000, 2_000_000])
def test_no_text_is_cut_where_the_panels_part_and_no_numbers_collide(steps):
    plot = drawn(sl.compare({"a": made_up_run(1.25e-5, steps=steps, best_by="a long name " * 5)}).plot())
    for picture in plot.pictures():
        opacity = imread(BytesIO(picture.png))[..., 3]
        assert opacity.any() and not opacity[:, [0, -1]].any() and not opacity[[0, -1]].any()
    boxes = [label.get_window_extent() for label in plot.axes[0].get_xticklabels()]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


@pytest.mark.filterwarnings("error")
def test_names_in_any_script_stay_text():
    plot = sl.compare({name: made_up_run() for name in ("ߒߞߏ", "ខ្មែរ", HOSTILE, "_a")}).plot()
    page = Markup(plot.html("Curves"))
    assert page.text == f"ߒߞߏ ខ្មែរ {HOSTILE} _a"
    assert [each["alt"] for tag, each in page.tags if tag == "img"][-1] == "Validation chrF++"
    assert plot.png() and plot.legends[0].get_texts()[1].get_text() == "curve 2"


def test_a_run_with_no_update_or_no_finite_loss_is_drawn():
    empty, broken = sl.Run(Path("absent"), "failed", {"steps": 5}, {}, "loss"), made_up_run(growth=math.nan)
    assert len(empty.plot().pictures()) == 2
    assert "not finite at update 1 and later" in sl.compare({"a": empty, "b": broken}).plot().html("Curves")
