"""Kills, damage, full disks, signals and a lack of memory, in one training process."""

import errno
import json
import math
import os
import signal
import time
from functools import partial
from itertools import count

import pytest
import torch
from forked import Process, result
from kills import kill_and_resume
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_jobs import JOBS, assert_alike, assert_identical, build, last_state
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, interrupt_at, sgd, weights

import seqlab as sl
from seqlab.runs import checkpoint

CALL = {"steps": 6, "batch_tokens": 240, "eval_every": 3, "precision": "fp32"}


@pytest.fixture(scope="module")
def train(folders):
    return lambda folder, **options: sl.train(build("translation", folders, 0.1), folder, **CALL | options)


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_runs_of_every_job_that_are_killed_at_random_moments_end_as_if_unbroken(folders, tmp_path):
    differences = [difference for _, _, difference in kill_and_resume(5, 1, folders, tmp_path)]
    assert differences == [None] * 5


def test_a_kill_on_either_side_of_each_rename_of_a_save_loses_nothing(folders, tmp_path):
    def train(folder):
        call = CALL | {"steps": 2, "eval_every": 1, "save_every": 1, "warmup": 0}
        return sl.train(build("masked_lm", folders, dropout=0.1), folder, **call)

    def die_at(moment, folder):
        rename, moments = os.rename, count()

        def rename_or_die(source, destination):
            for act in (lambda: rename(source, destination), lambda: None):
                if next(moments) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                act()

        os.rename = rename_or_die
        train(folder)

    unbroken = train(tmp_path / "unbroken")
    assert (
        unbroken.metrics["step"] == 2
    )  # so five renames: two checkpoints, and a model that replaces another
    for moment in range(10):
        folder = tmp_path / str(moment)
        assert Process(partial(die_at, moment, folder)).outcome() == -signal.SIGKILL
        assert (sl.load_run(folder).model_dir / "model.safetensors").exists() == (moment >= 3)
        assert_identical(train(folder), unbroken)
        assert {path.name for path in folder.rglob(".*")} <= {".lock"}


def test_a_run_needs_no_links(train, unbroken, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, refuse)
    train(tmp_path, save_every=1, progress=interrupt_at(4))
    assert_identical(train(tmp_path), unbroken)


def _moved_on(text):
    record = json.loads(text)
    record["place"]["position"] += 1
    return json.dumps(record).encode()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", lambda content: content[: len(content) // 2]),
        ("optimizer.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("state.json", lambda content: b""),
        ("state.json", _moved_on),
    ],
)
def test_any_damage_to_a_checkpoint_is_noticed(train, unbroken, tmp_path, capsys, name, damage):
    train(tmp_path, save_every=2, progress=interrupt_at(5))
    file = tmp_path / "checkpoints/step-5" / name
    file.write_bytes(damage(file.read_bytes()))
    assert_identical(train(tmp_path), unbroken)
    notices = capsys.readouterr().err
    assert "step-5 is damaged" in notices and "Resuming from update 4" in notices


def test_a_full_disk_keeps_the_last_checkpoint_and_says_how_much_room_is_needed(
    train, unbroken, tmp_path, monkeypatch
):
    def write_to_a_full_device(tensors, path):
        with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
            path.write_bytes(b"the start")
            full.write(b"the rest")

    def fill_the_disk(row):
        if row["step"] == 3:
            monkeypatch.setattr(checkpoint, "save_file", write_to_a_full_device)

    with pytest.raises(OSError, match=r"no room for the checkpoint of update 4: it needs (\d+)kB") as caught:
        train(tmp_path, save_every=2, progress=fill_the_disk)
    size = sum(path.stat().st_size for path in (tmp_path / "checkpoints/step-2").iterdir())
    assert int(str(caught.value).split("needs ")[1].split("kB")[0]) == pytest.approx(size / 1000, rel=0.05)
    assert saved_steps(tmp_path) == ["step-2"]
    monkeypatch.undo()
    assert_identical(train(tmp_path), unbroken)


def test_another_process_holds_its_folder_until_it_dies(train, unbroken, tmp_path):
    other = Process(lambda: train(tmp_path, save_every=1, progress=lambda row: time.sleep(300)))
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "checkpoints/step-1").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        with pytest.raises(sl.InputError, match="Another run is training"):
            train(tmp_path)
    finally:
        other.kill()
    assert other.outcome() == -signal.SIGKILL
    assert_identical(train(tmp_path), unbroken)


def test_another_tokenizer_is_refused_even_if_the_data_keep_their_ids(folders, tmp_path):
    def with_token(token):
        task = build("translation", folders)
        task.tokenizer.add_tokens([token])  # the model has rows to spare
        return task

    sl.train(with_token("<one>"), tmp_path, steps=1)
    with pytest.raises(sl.InputError, match="tokenizer: was"):
        sl.train(with_token("<other>"), tmp_path, steps=2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_saves_and_exits(train, unbroken, tmp_path, number):
    warn = lambda row: row["step"] == 2 and os.kill(os.getpid(), number)  # noqa: E731
    ending = Process(lambda: train(tmp_path, progress=warn)).outcome()
    assert isinstance(ending, SystemExit) and ending.code == 128 + number
    assert (sl.load_run(tmp_path).status, saved_steps(tmp_path)) == ("stopped", ["step-2"])
    handler = signal.getsignal(number)
    assert_identical(train(tmp_path), unbroken)
    assert signal.getsignal(number) is handler


def limit_memory(model, fits):
    """Have `model` run out of memory unless `fits(rows)`: when it learns, within the backward pass."""

    def check(rows):
        if not fits(rows):
            raise torch.OutOfMemoryError

    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: check(len(output)))
        else:
            check(len(output))

    norms = [each for each in model.modules() if "Norm" in type(each).__name__]
    return norms[len(norms) // 2].register_forward_hook(watch)


@pytest.mark.parametrize("job", JOBS)
def test_an_update_that_does_not_fit_is_done_in_smaller_parts(folders, tmp_path, capsys, job):
    task, call = build(job, folders), CALL | {"steps": 2, "optimizer": sgd, "lr": 0.1, "warmup": 0}
    roomy = sl.train(task, tmp_path / "roomy", **call)
    with limit_memory(task.model, lambda rows: rows == 1):
        tight = sl.train(task, tmp_path / "tight", **call)
    assert_alike(tight, roomy)
    torch.testing.assert_close(last_state(tight), last_state(roomy))
    assert tight.outputs.equals(roomy.outputs)
    tokens = sl.load_run(tight.folder).settings["micro_batch_tokens"]
    assert tokens < 240 and f"Going on with micro_batch_tokens={tokens}." in capsys.readouterr().err
    assert sl.train(task, tight.folder, **call | {"steps": 3}).settings["micro_batch_tokens"] == tokens


def test_then_comes_gradient_checkpointing_and_then_a_clear_error(folders, tmp_path):
    task, call = build("translation", folders), CALL | {"steps": 2}
    roomy, model = sl.train(task, tmp_path / "roomy", **call), task.model
    with limit_memory(
        model, lambda rows: not model.training or model.encoder.block[0].gradient_checkpointing
    ):
        tight = sl.train(task, tmp_path / "tight", **call)
    assert_alike(tight, roomy)
    assert sl.load_run(tight.folder).settings["gradient_checkpointing"]
    assert not model.encoder.block[0].gradient_checkpointing
    message = (
        r"single sequence of \d+ tokens \(line \d+\), even with gradient checkpointing. Lower the task's"
    )
    with limit_memory(model, lambda rows: not model.training), pytest.raises(sl.InputError, match=message):
        sl.train(task, tmp_path / "none", **call)


def test_a_real_failure_to_allocate_is_known_for_what_it_is(folders, tmp_path):
    task = build("translation", folders)
    with limit_memory(task.model, lambda rows: rows <= 2 or torch.empty(2**60, dtype=torch.uint8)):
        assert sl.train(task, tmp_path, **CALL | {"steps": 1}).settings["micro_batch_tokens"] < 240


def test_generation_backs_off_to_the_same_outputs(folders, capsys):
    task, texts = build("translation", folders), [english for english, _ in PAIRS]
    translator = sl.Translator(task.model, tokenizer=task.tokenizer)
    roomy = translator.translate(texts, max_new_tokens=4)
    with limit_memory(task.model, lambda rows: rows <= 5):
        assert translator.translate(texts, max_new_tokens=4) == roomy
    assert "the batch size for generation is now 4." in capsys.readouterr().err
    with limit_memory(task.model, lambda rows: False), pytest.raises(sl.InputError, match="Lower num_beams"):
        translator.translate(texts)


@pytest.mark.parametrize("job", JOBS)
def test_a_loss_that_is_not_finite_is_logged_with_its_lines_in_every_job(folders, tmp_path, job):
    task, seen = build(job, folders), []
    spoil = lambda module, _, output: output * math.nan if module.training and len(seen) == 1 else None  # noqa: E731
    [each for each in task.model.modules() if "Norm" in type(each).__name__][-1].register_forward_hook(spoil)
    sl.train(task, tmp_path, progress=lambda row: seen.append(weights(task.model)), **CALL | {"steps": 3})
    assert_same_weights(seen[0], seen[1])
    assert any(not torch.equal(seen[1][name], seen[2][name]) for name in seen[1])
    _, spoiled, *_ = task.updates(batch_tokens=240, seed=0, epoch=0)
    assert sl.load_run(tmp_path).history["skipped_lines"].dropna().tolist() == [spoiled.all_lines()]


def test_tensorboard_gets_each_update_once_across_a_kill(train, tmp_path):
    def die(row):
        if row["step"] == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    call = {"report_to": "tensorboard", "save_every": 3}
    assert result(Process(lambda: train(tmp_path, progress=die, **call)).outcome()) == -signal.SIGKILL
    time.sleep(1)  # TensorBoard orders its files by the second of their start, and then by process id
    run = train(tmp_path, **call)
    log = EventAccumulator(str(tmp_path / "logs" / tmp_path.name)).Reload()
    for tag, table in (("train/loss", run.history), ("validation/loss", run.validation)):
        assert [event.step for event in log.Scalars(tag)] == table["step"].tolist()
        assert [event.value for event in log.Scalars(tag)] == pytest.approx(table["loss"].tolist())


@pytest.mark.parametrize(("name", "message"), [("tensorbord", "'tensorboard'"), ("aim", "pip install aim")])
def test_a_tracker_that_cannot_be_used_is_refused_at_once(train, tmp_path, name, message):
    with pytest.raises(sl.InputError, match=message):
        train(tmp_path, report_to=name)
