"""All that a training panel knows, without a widget."""

import shutil
import subprocess
import sys

import pytest
import torch
from tiny_jobs import build
from tiny_models import PAIRS

import seqlab as sl
from seqlab.runs.resume import claim
from seqlab.widgets.form_state import LENGTH, UNIT, FormState, in_form_words
from seqlab.widgets.panel_state import PanelState
from seqlab.widgets.typed_values import typed_number

SMALL = {"steps": 6, "batch_tokens": 100, "lr": 1e-2}


class Telling(sl.Translation):
    """Answers any text with a figure that tells its weights apart."""

    def respond(self, text):
        super().respond(text)
        return figure_of(self.model)


def figure_of(model):
    return f"{sum(float(each.detach().double().abs().sum()) for each in model.parameters()):.4f}"


@pytest.fixture
def new_task(tiny_folder):
    def make(pairs=PAIRS, **options):
        languages = {"src_lang": "en", "tgt_lang": "de", "generation": {"max_new_tokens": 3}}
        return Telling(tiny_folder("t5"), pairs, **languages, **options)

    return make


def state_of(task, folder, **options):
    return PanelState(task, folder, options, foreground=True)


def killed_at(step, task, folder, **options):
    """Leave in `folder` what a kernel would that died after update `step`."""
    alive = folder.with_name(f"{folder.name}-alive")

    def copy(row):
        if row["step"] == step:
            shutil.copytree(alive, folder)
            raise KeyboardInterrupt

    sl.train(task, alive, progress=copy, **SMALL | options)


def answer(state):
    state.ask("Thank you.")
    assert not state.reply.problem
    return state.reply.title, state.reply.text


def test_the_state_needs_no_widget():
    code = (
        "import sys, grimp; g = grimp.build_graph('seqlab', include_external_packages=True, cache_dir=None);"
    )
    code += "print([g.chain_exists('seqlab.widgets.' + m, 'ipywidgets') for m in ('panel_state', 'base')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[False, True]\n"


def test_an_error_and_the_typed_values_outlast_the_failure(new_task, tmp_path):
    task = new_task()
    state = state_of(task, tmp_path, steps=30, batch_tokens=100)
    state.form.type("lr", "3e30")
    state.start()
    for each in (state, state_of(task, tmp_path)):  # the second is the cell, run again
        each.form.type("precision", "auto")
        assert (each.status, each.actions) == ("failed", {"Start", "Try"})
        assert "a lower “Peak rate”, or with “Precision” set to fp32" in each.error
    assert (state.form.texts["lr"], state.form.texts["precision"]) == ("3e30", "auto")
    state.form.type("lr", "3e-4")
    state.form.type(LENGTH, "2")
    state.start()
    assert (state.status, state.error, state.run.settings["lr"]) == ("finished", "", 3e-4)


def test_a_refused_call_is_shown_only_by_the_panel_that_made_it(new_task, tmp_path):
    sl.train(new_task(), tmp_path, **SMALL)
    other = state_of(new_task(PAIRS[:5]), tmp_path)
    other.start()
    assert "started differently" in other.error
    assert state_of(new_task(), tmp_path).error == ""


@pytest.mark.parametrize(
    ("options", "advice", "first_update"),
    [
        ({}, "reached update 5 but has no checkpoint, so Resume starts again from update 0.", 1),
        ({"eval_every": 2}, "from update 0. Its saved model stays until a better one is saved.", 1),
        ({"save_every": 3}, "from the checkpoint of update 3. Updates 4 to 5 are done again.", 4),
    ],
)
def test_after_a_restart_it_says_where_resume_starts(new_task, tmp_path, options, advice, first_update):
    valid, done = PAIRS[:2] if "eval_every" in options else None, []
    killed_at(5, new_task(valid=valid), tmp_path / "run", **options)
    state = PanelState(new_task(valid=valid), tmp_path / "run", {}, foreground=True, progress=done.append)
    assert (state.status, state.run.step, state.actions) == ("interrupted", 5, {"Resume", "Try"})
    assert advice in state.advice
    state.start()
    assert [row["step"] for row in done] == list(range(first_update, 7))
    assert (state.status, state.run.settings["lr"]) == ("finished", SMALL["lr"])


def test_a_run_that_trains_elsewhere_is_not_offered(new_task, tmp_path):
    killed_at(2, task := new_task(), folder := tmp_path / "run")
    with claim(folder):
        state = state_of(task, folder)
        assert (state.status, state.actions) == ("training elsewhere", {"Try"})
        with pytest.raises(sl.InputError, match="Another kernel or process"):
            state.start()
    state.refresh()
    assert state.status == "interrupted"


def test_it_follows_what_others_do_to_the_folder(new_task, tmp_path):
    state = state_of(task := new_task(), folder := tmp_path / "run")
    sl.train(task, folder, **SMALL)
    state.refresh()
    assert (state.status, state.form.texts[LENGTH]) == ("finished", "6")
    (folder / "run.json").write_text("{")
    state.refresh()
    assert "is damaged" in state.error and state.actions == {"Try"}
    shutil.rmtree(folder)
    state.refresh()
    assert (state.run, state.error, state.actions) == (None, "", {"Start", "Try"})


def test_the_notices_of_a_run_are_shown(new_task, tmp_path):
    run = sl.train(task := new_task(valid=PAIRS[:2]), tmp_path, **SMALL | {"lr": 30.0})
    assert "worse than" in run.notices[0]
    assert state_of(task, tmp_path).notices == run.notices


def test_try_uses_the_weights_of_the_run_on_show(new_task, tmp_path):
    task = new_task()
    untrained, state = figure_of(task.model), state_of(task, tmp_path / "a", **SMALL)
    state.start()
    saved = "Output of the saved model, from update 6", figure_of(task.model)
    assert answer(state) == saved and saved[1] != untrained

    sl.train(task, tmp_path / "b", **SMALL | {"seed": 1})
    other = figure_of(task.model)
    assert answer(state) == saved and figure_of(task.model) == other != saved[1]
    assert answer(state_of(new_task(), tmp_path / "a")) == saved
    assert answer(state_of(task, tmp_path / "empty")) == ("Output before training", untrained)
    assert figure_of(task.model) == other

    shutil.rmtree(tmp_path / "a" / "checkpoints")
    assert answer(state) == saved
    assert state.actions == {"Try"} and "checkpoints are gone" in state.advice


@pytest.mark.parametrize("job", ["summarization", "masked_lm", "denoising", "chat", "causal_lm"])
def test_a_rebuilt_task_of_any_job_answers_as_the_trained_one(folders, tmp_path, job):
    text = {"masked_lm": "The [MASK] sleeps.", "denoising": "The <extra_id_0> sleeps."}.get(
        job, "Count to two"
    )
    sl.train(trained := build(job, folders), tmp_path, steps=1, lr=0.1, batch_tokens=100)
    (state := state_of(build(job, folders), tmp_path)).ask(text)
    assert (state.reply.problem, state.reply.text) == ("", trained.respond(text))
    assert not any("differs" in notice for notice in state.reply.notices)


def test_try_loads_no_second_model_straight_after_training(new_task, tmp_path):
    state, calls = state_of(task := new_task(), tmp_path, **SMALL), []
    state.start()
    state.wait()
    task.current_model.encoder.register_forward_hook(lambda *_: calls.append(1))
    answer(state)
    assert calls


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_try_uses_a_checkpoint_where_no_model_is_saved_yet(new_task, tmp_path, options):
    killed_at(3, first := new_task(), tmp_path / "run", save_every=3, **options)
    state = state_of(task := new_task(), tmp_path / "run")
    before = figure_of(task.model)
    assert answer(state) == ("Output of the checkpoint of update 3", figure_of(first.model))
    assert figure_of(task.model) == before != figure_of(first.model)


def test_try_says_when_the_task_is_not_the_runs(new_task, tmp_path):
    sl.train(new_task(), tmp_path, **SMALL)
    (state := state_of(new_task([("ɓa", "ɗa"), *PAIRS]), tmp_path)).ask("Thank you.")
    assert "another vocabulary" in state.reply.problem
    (state := state_of(new_task(prefix="Say: "), tmp_path)).ask("Thank you.")
    assert "differs from the run's in: prefix" in state.reply.notices[0]


def test_running_out_of_memory_leaves_its_remedy(new_task, tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError

    state = state_of(task := new_task(), tmp_path, **SMALL)
    task.model.decoder.register_forward_hook(run_out)
    state.start()
    assert "memory ran out" in state.error and "“LoRA rank”" in state.error
    with pytest.raises(torch.OutOfMemoryError):
        state.wait()


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *((text, 1000) for text in ("1000", "1e3", "1,000", "1 000", "1\u202f000", " 1_000 ", "١٠٠٠")),
        *((text, 0.1) for text in ("0.1", "0,1", "0,100", "10%", "1e-1")),
        ("2.5e3", 2500),
        ("1.000", 1.0),
    ],
)
def test_numbers_are_read_as_people_type_them(text, number):
    assert repr(typed_number("Box", text)) == repr(number)


@pytest.mark.parametrize("text", ["", "1,00,0", "nan", "inf", "1e999", "3e", "%", "ten"])
def test_other_texts_are_refused(text):
    with pytest.raises(sl.InputError, match="Box takes a number"):
        typed_number("Box", text)


def test_the_form_takes_what_it_offers():
    form = FormState({"lora": 4, "lr": 1e-3}, validates=True)
    typed = {LENGTH: "1,000", "lr": "auto", "lora": "Off", "batch_tokens": "4e3", "seed": "auto"}
    for field, text in typed.items():
        form.type(field, text)
    request = form.request()
    assert (request.steps, request.lr, request.lora, request.batch_tokens) == (1000, None, None, 4000)
    assert typed.items() <= form.texts.items()
    form.type(LENGTH, "1.000")
    with pytest.raises(sl.InputError, match=r"^Train for must be a whole number"):
        form.request()


def test_typed_values_come_back_on_a_new_folder(new_task, tmp_path):
    sl.train(task := new_task(), tmp_path / "old", **SMALL)
    state = state_of(task, tmp_path / "new", epochs=2)
    state.form.type("lr", "5e-4")
    state.open(str(tmp_path / "old"))
    assert (state.form.texts["lr"], state.form.texts["precision"]) == ("0.01", "auto")
    assert state.notices == ["The run's own settings take the place of yours: Peak rate 5e-4."]
    state.form.type(LENGTH, "1e3")
    state.open(str(tmp_path / "newer"))
    assert [state.form.texts[field] for field in ("lr", LENGTH, UNIT)] == ["5e-4", "1e3", "steps"]


def test_a_path_in_a_message_is_not_taken_for_a_keyword():
    message = "runs/lr=0.1 holds a run that was started differently:\n  steps: 17 are done"
    assert in_form_words(message) == message.replace("steps", "Train for")
