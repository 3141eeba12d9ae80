"""A task's training defaults, dropout for one run, averaging, and tuning generation at the end."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch
import transformers as hf
from forked import Process, on_ranks, result
from safetensors.torch import load_file
from tiny_jobs import assert_identical, last_state
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, interrupt_at, translation, weights

import seqlab as sl
from seqlab.errors import InputError
from seqlab.training import final_model

CALL = {"steps": 6, "batch_tokens": 240, "eval_every": 1, "precision": "fp32", "warmup": 0}
BRIEF = {"valid": PAIRS[:4], "generation": {"max_new_tokens": 2}}


def total(model):
    return float(sum(each.detach().double().sum() for each in model.parameters()))


class Tuning(sl.Translation):
    """Its validations score as `scores` say, in turn."""

    tunes_generation, calls, on_tune = True, 0, staticmethod(lambda: None)

    def score(self, outputs):
        return {"chrf": self.scores.pop(0)}

    def tune_generation(self):
        self.on_tune()
        self.calls += 1
        model = self.current_model
        model.generation_config.num_beams = 3
        model.config.seqlab["translation"]["tuned"] = True
        output = model.generate(torch.tensor([[5, 6, 1]]), max_new_tokens=2)
        return {"num_beams": 3, "length": output.shape[1]}


def tuning(folders, scores=(0, 1, 5, 4, 2, 3, 1, 0, 0), **options):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folders["t5"])
    task = Tuning(model, PAIRS, src_lang="en", tgt_lang="de", **BRIEF | options)
    task.scores = list(scores)
    return task


def saved(run):
    return load_file(run.model_dir / "model.safetensors")


def test_a_tasks_defaults_fill_only_the_gaps_and_stay_for_the_whole_run(folders, tmp_path):
    def task(**defaults):
        built = translation(folders["t5"])
        built.training_defaults = defaults
        return built

    defaults = {"label_smoothing": 0.1, "dropout": 0.2, "lr": 0.01, "epochs": 9, "average": 3}
    whole = sl.train(task(**defaults), tmp_path / "whole", **CALL)
    assert [whole.settings[name] for name in ("label_smoothing", "dropout", "lr", "steps")] == [
        0.1,
        0.2,
        0.01,
        6,
    ]
    assert "label_smoothing: 0.1" in (whole.folder / "recipe.yaml").read_text()
    own = sl.train(task(**defaults), tmp_path / "own", **CALL, label_smoothing=0)
    assert (own.settings["label_smoothing"], own.settings["dropout"]) == (0, 0.2)
    assert "label_smoothing: 0" in (own.folder / "recipe.yaml").read_text()
    sl.train(task(**defaults), tmp_path / "broken", **CALL, progress=interrupt_at(3))
    assert_identical(sl.train(task(weight_decay=0.5), tmp_path / "broken", **CALL), whole)
    with pytest.raises(InputError, match="Did you mean 'dropout'"):
        sl.train(task(drop_out=0.1), tmp_path / "typo", **CALL)


def test_dropout_trains_as_a_model_with_that_rate_does_and_is_then_undone(folders, tmp_path):
    for rate in (0.0, 0.3):
        task = translation(folders["t5"], dropout=0.1)
        run = sl.train(task, tmp_path / f"asked{rate}", **CALL, dropout=rate)
        built = sl.train(translation(folders["t5"], dropout=rate), tmp_path / f"built{rate}", **CALL)
        assert_same_weights(saved(run), saved(built))
        assert {each.p for each in task.model.modules() if isinstance(each, torch.nn.Dropout)} == {0.1}
        assert hf.AutoConfig.from_pretrained(run.model_dir).dropout_rate == 0.1


@pytest.mark.parametrize("lora", [None, 2])
def test_generation_is_tuned_once_on_the_best_weights_and_saved(folders, tmp_path, lora):
    task, seen = tuning(folders), []
    task.on_tune = lambda: seen.append(total(task.current_model))
    by_step = {}
    note = lambda row: by_step.update({row["step"]: total(task.current_model)})  # noqa: E731
    run = sl.train(task, tmp_path, **CALL, lora=lora, progress=note)
    assert seen == [by_step[2]] and run.metrics["step"] == 2 and len(run.outputs) == 4
    assert sl.load_run(tmp_path).generation == {"num_beams": 3, "length": 3} and "num_beams 3" in repr(run)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    assert model.generation_config.num_beams == 3 and model.config.seqlab_trained["translation"]["tuned"]
    assert (
        task.model.generation_config.num_beams != 3 and "tuned" not in task.model.config.seqlab["translation"]
    )
    assert lora or total(task.model) == by_step[6]
    assert sl.train(task, tmp_path, **CALL, lora=lora).generation and task.calls == 1


def test_a_run_without_validation_tunes_its_last_weights(folders, tmp_path):
    run = sl.train(tuning(folders, valid=None), tmp_path, **CALL)
    assert run.generation["num_beams"] == 3 and run.metrics["step"] == 6


@pytest.mark.parametrize(
    ("of_averages", "steps"), [((9, 0), [2, 3, 5]), ((6, 7), [4, 5, 6]), ((4, 4), [2])], ids=str
)
def test_an_average_is_kept_only_if_it_validates_best(folders, tmp_path, of_averages, steps):
    task, by_step = tuning(folders, (0, 1, 5, 4, 2, 3, 1, *of_averages)), {}
    note = lambda row: by_step.update({row["step"]: weights(task.model)})  # noqa: E731
    run = sl.train(task, tmp_path, **CALL, average=3, progress=note)
    assert run.final_choice["updates"] == steps and run.metrics["chrf"] == max(5, *of_averages)
    means = {name: torch.stack([by_step[step][name] for step in steps]).mean(0) for name in by_step[1]}
    torch.testing.assert_close(saved(run), means)
    assert_same_weights(weights(task.model), by_step[6])
    assert not run.notices and ("averaged" in repr(run)) == (len(steps) > 1)
    kept = sorted(path.name for path in (tmp_path / "checkpoints/validated").iterdir())
    assert kept == [f"step-{step}" for step in (2, 3, 4, 5, 6)]


def averaged(folders, folder, **options):
    """Each score depends on how many validations are logged, so it is the same after a kill."""
    task, log = tuning(folders), folder / "validation.jsonl"
    task.score = lambda _: {"chrf": (0, 1, 5, 4, 2, 3, 1, 9)[len(log.read_text().splitlines())]}
    task.on_tune = options.pop("on_tune", task.on_tune)
    return sl.train(task, folder, **CALL | {"average": 2} | options)


def test_kills_while_training_averaging_and_tuning_change_nothing(folders, tmp_path):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def while_averaging(folder):
        final_model.validate = die
        averaged(folders, folder, save_every=2)

    whole = averaged(folders, tmp_path / "whole", save_every=2)
    assert whole.final_choice["updates"] == [5, 6]
    deaths = [
        partial(averaged, folders, save_every=2, progress=lambda row: row["step"] == 4 and die()),
        partial(averaged, folders, save_every=3, progress=lambda row: row["step"] == 6 and die()),
        while_averaging,
        partial(averaged, folders, on_tune=die),
    ]
    for number, death in enumerate(deaths):
        assert Process(partial(death, tmp_path / str(number))).outcome() == -signal.SIGKILL
        resumed = averaged(folders, tmp_path / str(number), save_every=2)
        assert_identical(resumed, whole)
        assert resumed.final_choice == whole.final_choice


@pytest.mark.parametrize("more", [{}, {"fsdp": True}, {"fsdp": True, "lora": 2}], ids=str)
def test_two_processes_average_and_tune_as_one_does(folders, tmp_path, more):
    options = {"dropout": 0, "optimizer": lambda groups, lr: torch.optim.SGD(groups, lr=lr), "lr": 0.1}
    alone = averaged(folders, tmp_path / "alone", **options, lora=more.get("lora"))
    for outcome in on_ranks(lambda rank: averaged(folders, tmp_path / "two", **options | more).final_choice):
        assert result(outcome) == alone.final_choice
    run = sl.load_run(tmp_path / "two")
    torch.testing.assert_close(saved(run), saved(alone), rtol=0, atol=1e-5)
    assert hf.GenerationConfig.from_pretrained(run.model_dir).num_beams == 3


def test_averaging_needs_validation_and_disk(folders, tmp_path, said):
    with pytest.raises(InputError, match="give the task a valid= corpus"):
        sl.train(translation(folders["t5"]), tmp_path, average=2)
    task = translation(folders["t5"], **BRIEF)
    run = sl.train(task, tmp_path / "run", **CALL, average=2, progress=interrupt_at(5))
    size = sum(each.nbytes for each in last_state(run)["weights.safetensors"].values())
    assert sl.estimate(task, **CALL, average=2).disk - sl.estimate(task, **CALL).disk == 5 * size
    shutil.rmtree(run.folder / "checkpoints/validated")
    assert sl.train(task, run.folder, **CALL, average=2).status == "finished"
