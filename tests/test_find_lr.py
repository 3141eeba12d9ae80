import random
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_models import PAIRS
from transformers import AutoModelForSeq2SeqLM

import seqlab as sl
from seqlab.training.lr_finder import RateSweep

QUICK = {"steps": 4, "lr_start": 1e-4, "lr_end": 1e-2, "batch_tokens": 100, "precision": "fp32"}


@pytest.fixture
def task(tiny_folder):
    model = AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5"), dropout_rate=0.1)
    return sl.Translation(model, PAIRS, src_lang="en", tgt_lang="de")


def state(model):
    return {
        "weights": {name: (each.dtype, each.tolist()) for name, each in model.state_dict().items()},
        "gradients": [each.grad if each.grad is None else each.grad.tolist() for each in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]),
        "torch": torch.get_rng_state().tolist(),
    }


def disturbing(action):
    """An optimizer that draws random numbers, and calls `action` after its second step."""

    def factory(groups, lr):
        optimizer, steps = torch.optim.AdamW(groups, lr=lr), []

        def after_step(*_):
            steps.append((random.random(), np.random.random()))
            if len(steps) == 2:
                action()

        optimizer.register_step_post_hook(after_step)
        return optimizer

    return factory


def test_the_sweep_falls_then_stops_on_diverging_and_its_suggestion_trains(task, tmp_path):
    sweep = sl.find_lr(task, steps=20, lr_end=100, batch_tokens=100, precision="fp32")
    history = sweep.history
    assert history.lr[1:].tolist() == pytest.approx(np.geomspace(1e-6, 100, 20)[: len(history) - 1])
    assert len(history) < 21
    assert 1e-4 < sweep.suggestion < 1e-1
    assert f"lr={sweep.suggestion:g}" in repr(sweep)
    assert "<img" in sweep._repr_html_()
    losses = sl.train(task, tmp_path, steps=20, lr=sweep.suggestion, precision="fp32").history.loss
    assert losses.iloc[-1] < 0.85 * losses.iloc[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_left_changed(task, dtype):
    task.model.to(dtype).train().encoder.eval()
    task.model(**next(task.batches())).loss.backward()
    before = state(task.model)
    sweep = sl.find_lr(task, optimizer=disturbing(lambda: None), **QUICK)
    assert sweep.history.loss.nunique() == 5
    assert state(task.model) == before


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_changed_after_an_error(task, error):
    def fail():
        raise error

    task.model.train()
    before = state(task.model)
    with pytest.raises(error):
        sl.find_lr(task, optimizer=disturbing(fail), **QUICK)
    assert state(task.model) == before


def test_an_interrupt_gives_the_result_so_far(task):
    before = state(task.model)
    sweep = sl.find_lr(task, optimizer=disturbing(lambda: signal.raise_signal(signal.SIGINT)), **QUICK)
    assert sweep.history.step.tolist() == [0, 1, 2]
    assert sweep.interrupted and all("was interrupted" in each for each in (repr(sweep), sweep._repr_html_()))
    assert state(task.model) == before


def test_a_trained_task_is_swept_from_its_initial_weights_and_stays_trained(task, tmp_path):
    fresh = sl.find_lr(task, **QUICK).history
    sl.train(task, tmp_path, steps=3, lr=1e-2, precision="fp32")
    pd.testing.assert_frame_equal(sl.find_lr(task, **QUICK).history, fresh)
    task.model.encoder.requires_grad_(False)
    before = state(task.model)
    sl.find_lr(task, **QUICK)
    assert state(task.model) == before


@pytest.mark.parametrize(
    ("losses", "suggestion", "words"),
    [
        ([4, 4, 2, float("nan")], 2e-3, "fell from 4 to 2, at lr=0.01"),
        ([4, 3, 2, 1], 2e-2, "still falling"),
        ([4, 3.999, 5, 9], None, "never fell"),
    ],
)
def test_the_advice_fits_the_curve(losses, suggestion, words):
    sweep = RateSweep(pd.DataFrame({"step": range(4), "lr": [0, 1e-3, 1e-2, 1e-1], "loss": losses}))
    assert sweep.suggestion == suggestion
    assert words in repr(sweep)
    assert words in sweep._repr_html_()


@pytest.mark.parametrize(
    "options", [{"steps": 1}, {"lr_start": 0}, {"lr_start": 2.0}, {"lr": 1e-3}, {"optimizer": "adam"}]
)
def test_bad_options_are_refused(task, options):
    with pytest.raises(sl.InputError):
        sl.find_lr(task, **options)
