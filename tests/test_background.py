"""Saves on a thread of their own, while training goes on."""

import errno
import os
import signal
import threading
import time

import pytest
from forked import Process
from tiny_jobs import assert_identical, build
from tiny_tasks import assert_same_weights, weights

import seqlab as sl
from seqlab.distributed.signals import Stop
from seqlab.runs import background, checkpoint
from seqlab.training import recorder
from seqlab.training.callbacks import Callback
from seqlab.training.config import TrainConfig
from seqlab.training.loop import run_training

CALL = {"steps": 6, "batch_tokens": 240, "eval_every": 2, "precision": "fp32"}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(background, "_LEAST_BYTES", 0)


def train_watched(task, folder, look, **options):
    """As the panel does: its callback, unlike `progress=`, does not hold a run back."""
    callback = Callback()
    callback.on_update = lambda run, row: look(row)
    return run_training(task, folder, TrainConfig(**CALL | options), callbacks=[callback], stop=Stop())


def held(monkeypatch, module, name, until):
    """Make the first call of a function wait for an event. Gives the thread of each call."""
    function, threads = getattr(module, name), []

    def waiting(*arguments):
        threads.append(threading.current_thread())
        assert until.wait(60)
        return function(*arguments)

    monkeypatch.setattr(module, name, waiting)
    return threads


def test_a_checkpoint_holds_its_own_update_though_training_has_gone_on(folders, tmp_path, monkeypatch):
    task, moved_on, seen = build("chat", folders), threading.Event(), {}
    threads = held(monkeypatch, recorder, "save_checkpoint", moved_on)

    def look(row):
        seen[row["step"]] = weights(task.model)
        if row["step"] == 5 and not (tmp_path / "checkpoints/step-3").exists():
            moved_on.set()

    train_watched(task, tmp_path, look, save_every=3, eval_every=6)
    assert_same_weights(checkpoint.load_file(tmp_path / "checkpoints/step-3/weights.safetensors"), seen[3])
    assert [each is threading.main_thread() for each in threads] == [False, True]  # the last needs no copy


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=str)
def test_the_best_model_is_saved_in_the_background_as_it_would_be_at_once(
    folders, tmp_path, monkeypatch, options
):
    call, moved_on = CALL | options | {"steps": 3, "save_every": 1}, threading.Event()

    def train(name, **more):
        task, scores = build("translation", folders, dropout=0.1), iter([0, 2, 1])
        task.score, task.best_by = lambda outputs: {"own": next(scores)}, "own"
        return sl.train(task, tmp_path / name, **call, **more)

    with monkeypatch.context() as patch:
        patch.setattr(background, "_LEAST_BYTES", 2**60)
        at_once = train("at once")
    threads = held(monkeypatch, recorder, "save_tokenizer", moved_on)
    threading.Timer(0.5, moved_on.set).start()
    assert_identical(later := train("later"), at_once)
    assert later.metrics["step"] == 2 and threads[0] is not threading.main_thread()
    assert sl.load_run(later.folder).validation.equals(at_once.validation)


def test_a_full_disk_in_the_background_ends_the_run_with_its_remedy(folders, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint, "save_file", full)
    with pytest.raises(sl.InputError, match="no room for the checkpoint of update 1"):
        sl.train(build("chat", folders), tmp_path, save_every=1, **CALL)
    assert sl.load_run(tmp_path).status == "failed"


def test_a_kill_before_the_best_model_is_written_loses_nothing(folders, tmp_path):
    def train(name, **options):
        return sl.train(build("translation", folders, 0.1), tmp_path / name, save_every=2, **CALL, **options)

    def die_while_saving():
        background._LEAST_BYTES, recorder.save_tokenizer = 0, lambda *_: threading.Event().wait()
        die = lambda row: row["step"] == 3 and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        train_watched(build("translation", folders, 0.1), tmp_path / "killed", die, save_every=2)

    assert Process(die_while_saving).outcome() == -signal.SIGKILL
    assert sl.load_run(tmp_path / "killed").validation["step"].tolist() == [0]
    assert_identical(train("killed"), train("unbroken"))


def test_a_progress_function_finds_its_updates_checkpoint(folders, tmp_path, monkeypatch):
    save, found = recorder.save_checkpoint, []
    monkeypatch.setattr(recorder, "save_checkpoint", lambda *given: time.sleep(0.05) or save(*given))
    look = lambda row: found.append((tmp_path / f"checkpoints/step-{row['step']}").is_dir())  # noqa: E731
    sl.train(build("chat", folders), tmp_path, save_every=1, progress=look, **CALL)
    assert found == [True] * 6


def test_a_copy_is_made_only_where_the_host_has_room():
    assert background.worth_copying(2**20) and not background.worth_copying(2**50)
