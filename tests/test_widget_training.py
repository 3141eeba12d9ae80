import gc
import sys
import threading
from contextlib import contextmanager
from signal import SIGINT, raise_signal
from types import ModuleType

import ipywidgets as ipw
import pytest
import torch
from matplotlib.figure import Figure
from tiny_models import PAIRS

import seqlab as sl

HOSTILE = "<img src=x onerror=alert(1)> $x^$"
SMALL = {"steps": 6, "batch_tokens": 100, "eval_every": 6, "precision": "fp32"}


@pytest.fixture
def new_task(tiny_folder):
    def build(valid=None):
        def corpus(pairs):
            return [{"en": english, "de": german} for english, german in pairs]

        options = {"valid": valid and corpus(valid), "generation": {"max_new_tokens": 4}}
        return sl.Translation(tiny_folder("t5"), corpus(PAIRS), src_lang="en", tgt_lang="de", **options)

    return build


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def named(panel, label):
    (found,) = [part for part in parts(panel) if getattr(part, "description", None) == label]
    return found


def shown(panel):
    return "".join(part.value for part in parts(panel) if isinstance(part, ipw.HTML))


def offered(panel):
    return [label for label in ("Start", "Stop", "Resume") if not named(panel, label).disabled]


def ask(panel, text):
    (box,) = [part for part in parts(panel) if isinstance(part, ipw.Textarea)]
    box.value = text
    named(panel, "Try").click()


@contextmanager
def held_at(step, task, folder, **options):
    """A panel whose training waits after update `step` for the length of the block."""
    reached, released = threading.Event(), threading.Event()

    def hold(row):
        if row["step"] == step:
            reached.set()
            released.wait()

    panel = sl.TrainingPanel(task, folder, progress=hold, **SMALL | options)
    named(panel, "Start").click()
    try:
        assert reached.wait(60), shown(panel)
        yield panel
    finally:
        released.set()
        panel.wait()


def learned(run):
    return run.history[["step", "loss", "lr"]].to_dict("list")


def test_stop_and_resume_leave_the_run_as_train_makes_it(new_task, tmp_path, capsys):
    task = new_task(valid=PAIRS[:2])
    capsys.readouterr()
    with held_at(2, task, tmp_path / "panel") as panel:
        assert offered(panel) == ["Stop"]
        assert len(panel.run.history) == 2
        named(panel, "Stop").click()
    assert (panel.run.status, len(panel.run.history), offered(panel)) == ("stopped", 2, ["Resume"])

    named(panel, "Resume").click()
    assert panel.wait().status == "finished"
    for expected in (
        "Resuming from update 2 of 6",
        "Sample outputs at update 6",
        "tokens per second",
        "fp32",
    ):
        assert expected in shown(panel)
    assert capsys.readouterr() == ("", "")
    assert learned(panel.run) == learned(sl.train(task, tmp_path / "plain", **SMALL))


def test_the_model_is_tried_on_the_training_thread_between_updates(new_task, tmp_path):
    task, threads = new_task(), []
    with held_at(2, task, tmp_path / "panel") as panel:
        task.model.encoder.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
        ask(panel, "Thank you.")
        assert "Waiting for" in shown(panel)
    assert "Output after update 3" in shown(panel)
    assert threading.current_thread() not in threads
    ask(panel, "ߒߞߏ")
    assert threads[-1] is threading.current_thread()
    assert "cannot read" in shown(panel)
    assert learned(panel.run) == learned(sl.train(task, tmp_path / "plain", **SMALL))


def test_nothing_else_trains_while_a_panel_does(new_task, tmp_path):
    task = new_task()
    with held_at(2, task, tmp_path / "a") as panel:
        named(panel, "Start").click()
        panel.start()
        other = sl.TrainingPanel(task, tmp_path / "b", **SMALL)
        named(other, "Start").click()
        assert "Another panel is training" in shown(other)
        with pytest.raises(sl.InputError, match="training in the background"):
            sl.train(task, tmp_path / "c", **SMALL)
    assert list(panel.run.history["step"]) == [1, 2, 3, 4, 5, 6]
    assert "Error" not in shown(panel)
    assert other.run is None


def test_running_the_cell_again_takes_over_the_run(new_task, tmp_path):
    with held_at(2, new_task(), tmp_path) as first:
        second = sl.TrainingPanel(new_task(), tmp_path)
        assert offered(second) == ["Stop"]
        named(second, "Stop").click()
    assert second.wait().status == first.run.status == "stopped"
    assert offered(second) == ["Resume"]


def test_colab_trains_in_the_foreground_until_interrupted(new_task, tmp_path, monkeypatch):
    def interrupt(row):
        assert "interrupt the kernel" in shown(panel)
        if row["step"] in (2, 4):
            raise_signal(SIGINT)

    task = new_task()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "google.colab", ModuleType("colab"))
        panel = sl.TrainingPanel(task, tmp_path, progress=interrupt, **SMALL)
    named(panel, "Start").click()
    assert (panel.run.status, len(panel.run.history)) == ("stopped", 2)
    resume = named(panel, "Resume")
    resume.click()
    resume.click()  # a double click, whose second half waited for the kernel
    assert (panel.run.status, len(panel.run.history)) == ("stopped", 4)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 3e-3, "warmup": 0.4, "optimizer": "adafactor", "weight_decay": 0.1, "seed": 5},
        {"schedule": sl.schedule("wsd", lr=2e-3, steps=8, decay=5), "groups": {"encoder.*": {"lr": 1e-4}}},
    ],
)
def test_a_folder_resumes_with_its_stored_settings(new_task, tmp_path, options):
    def interrupt(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    sl.train(new_task(), tmp_path / "a", progress=interrupt, **SMALL | options)
    task = new_task()
    panel = sl.TrainingPanel(task, tmp_path / "a", lr=0.5, foreground=True)
    assert (offered(panel), panel.run.status) == (["Resume"], "stopped")
    assert named(panel, "Learning rate").disabled
    assert "so these are not used: Learning rate 0.5" in shown(panel)
    ask(panel, "Thank you.")
    assert "Output of the saved model, from update 2" in shown(panel)
    named(panel, "Resume").click()
    assert learned(panel.wait()) == learned(sl.train(task, tmp_path / "b", **SMALL | options))


def test_a_schedule_that_is_a_function_must_be_given_again(new_task, tmp_path):
    task = new_task()
    sl.TrainingPanel(task, tmp_path, steps=2, schedule=lambda step: 1e-3, foreground=True).start()
    panel = sl.TrainingPanel(task, tmp_path)
    named(panel, "Resume").click()
    assert "Give it to the panel as schedule=" in shown(panel)
    panel = sl.TrainingPanel(task, tmp_path, schedule=lambda step: 1e-3)
    named(panel, "Train for").value = "3"
    panel.start()
    assert list(panel.wait().history["lr"]) == [1e-3] * 3


def test_the_form_sets_the_run_and_a_schedule_stretches_with_it(new_task, tmp_path):
    curve = sl.schedule("linear", lr=1.2e-3, steps=100)
    panel = sl.TrainingPanel(new_task(), tmp_path / "a", schedule=curve, foreground=True)
    named(panel, "Train for").value = "2"
    named(panel, "Start").click()
    named(panel, "Train for").value = "4"
    named(panel, "Resume").click()
    assert list(panel.wait().history["lr"]) == pytest.approx([1.2e-3, 6e-4, 6e-4, 3e-4])

    named(panel, "Folder").value = str(tmp_path / "b")
    assert (panel.run, offered(panel)) == (None, ["Start"])
    named(panel, "Schedule").value = "constant"
    named(panel, "Learning rate").value = "5e-4"
    named(panel, "Start").click()
    assert list(panel.wait().history["lr"]) == [5e-4] * 4


@pytest.mark.parametrize(
    ("label", "typed", "remedy"),
    [
        ("Learning rate", HOSTILE, "Learning rate takes a number"),
        ("Tokens per update", "0", "Tokens per update must be a whole number"),
        ("Precision", "fp16", "fp16 needs a GPU"),
        ("Folder", " ", "Type the name of a folder"),
    ],
)
def test_a_bad_setting_shows_its_remedy(new_task, tmp_path, label, typed, remedy):
    panel = sl.TrainingPanel(new_task(), tmp_path, foreground=True, **SMALL)
    named(panel, label).value = typed
    named(panel, "Start").click()
    assert remedy in shown(panel)
    assert "<img" not in shown(panel)
    assert (panel.run, offered(panel)) == (None, [] if label == "Folder" else ["Start"])


def test_bad_arguments_are_refused_at_once(new_task, tmp_path):
    with pytest.raises(sl.InputError, match="Did you mean 'steps'"):
        sl.TrainingPanel(new_task(), tmp_path, step=3)
    with pytest.raises(sl.InputError, match="takes a task"):
        sl.TrainingPanel("t5-small", tmp_path)


def test_running_out_of_memory_shows_the_remedy_and_a_retry_works(new_task, tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError

    task = new_task()
    hook = task.model.decoder.register_forward_hook(run_out)
    panel = sl.TrainingPanel(task, tmp_path, **SMALL | {"precision": "auto"})
    panel.start()
    with pytest.raises(torch.OutOfMemoryError):
        panel.wait()
    assert "The memory ran out for a single sequence" in shown(panel)
    hook.remove()
    named(panel, "Tokens per pass").value = "64"
    assert "The memory ran out for a single sequence" in shown(panel)
    named(panel, "Start").click()
    assert panel.wait().settings["micro_batch_tokens"] == 64
    assert "Error" not in shown(panel)


def test_a_failing_display_does_not_end_training(new_task, tmp_path, monkeypatch):
    def fail(run):
        raise RuntimeError("no front end")

    panel = sl.TrainingPanel(new_task(), tmp_path, **SMALL)
    monkeypatch.setattr(sl.Run, "plot", fail)
    panel.start()
    assert (panel.wait().status, offered(panel)) == ("finished", ["Resume"])
    assert "no front end" in shown(panel)


def test_the_static_view_keeps_text_as_text_and_no_figure_is_left(new_task, tmp_path):
    def figures():
        gc.collect()
        return sum(Figure in type(each).__mro__ for each in gc.get_objects())

    before, task = figures(), new_task(valid=[(HOSTILE, "a\u200db")])
    sl.TrainingPanel(task, tmp_path, foreground=True, **SMALL).start()
    static = sl.TrainingPanel(task, tmp_path)._repr_mimebundle_()["text/html"]
    for expected in ("finished", "6 updates", "validation chrF++", "image/png", "&lt;img src=x", "U+200D"):
        assert expected in static
    assert "<img src=x" not in static
    assert str(tmp_path) not in static
    assert figures() <= before
