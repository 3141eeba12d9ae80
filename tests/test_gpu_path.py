"""Whole runs through a GPU's step, on the CPU: late metrics, fused clipping, replays and fallbacks."""

import math
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from gpu_path import WAITS, TapeCapturer, flash, take_gpu_path
from test_faults import limit_memory
from test_ranks import together
from tiny_jobs import JOBS, assert_alike, assert_identical, build, last_state
from tiny_tasks import NextToken, TwoLosses, assert_same_weights, interrupt_at, sgd, translation, weights
from torch.utils._python_dispatch import TorchDispatchMode

import seqlab as sl
from seqlab.distributed.signals import Stop
from seqlab.models import attention
from seqlab.models.precision import Hardware
from seqlab.training import compiled, settings, step
from seqlab.training.callbacks import Callback
from seqlab.training.config import TrainConfig
from seqlab.training.loop import run_training
from seqlab.training.probes import gpu_layouts
from seqlab.training.step import endless_updates, train_step_for

CALL = {"steps": 5, "batch_tokens": 240, "eval_every": 3, "precision": "fp32"}


@contextmanager
def stepping(task, precision="fp32", **options):
    chosen = settings.resolve(task, TrainConfig(**CALL | options))
    with train_step_for(task, replace(chosen, precision=precision)) as train_step:
        yield train_step, (batch for _, _, batch in endless_updates(task, chosen))


@pytest.mark.parametrize("job", JOBS)
def test_every_job_learns_as_on_the_plain_path(folders, tmp_path, monkeypatch, capsys, job):
    plain = sl.train(build(job, folders), tmp_path / "plain", **CALL)
    take_gpu_path(monkeypatch.setattr)
    assert_alike(sl.train(build(job, folders), tmp_path / "gpu", **CALL), plain)
    assert "not used" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "rms-adamw"},
        {"optimizer": "adafactor"},
        {"lora": 2},
        {"gradient_checkpointing": True},
        {"micro_batch_tokens": 70, "label_smoothing": 0.1, "clip_norm": None},
    ],
    ids=str,
)
def test_options_mean_the_same_in_a_flat_layout(tiny_folder, tmp_path, monkeypatch, options):
    task = translation(tiny_folder("nllb"), "nllb")
    plain = sl.train(task, tmp_path / "plain", **CALL | options)
    take_gpu_path(monkeypatch.setattr)
    assert_alike(sl.train(task, tmp_path / "gpu", **CALL | options), plain)
    with stepping(task, **options) as (train_step, _):
        assert train_step.layout == "flat"


class Waits(TorchDispatchMode):
    found = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.found += operator in WAITS
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("job", "precision", "optimizer", "waits"),
    [(job, "bf16", "adamw", False) for job in JOBS]
    + [("chat", "fp16", "adamw", False), ("chat", "fp32", "rms-adamw", False), ("chat", "fp32", sgd, True)],
)
def test_an_update_reads_no_value(gpu_path, folders, job, precision, optimizer, waits):
    with stepping(build(job, folders, dropout=0.1), precision, optimizer=optimizer) as (train_step, batches):
        with Waits() as counter:
            metrics = [train_step.update(next(batches), step=number, rate=1e-3) for number in range(2)]
        assert bool(counter.found) == waits
        assert all(math.isfinite(each()["loss"]) for each in metrics)


def test_fp16_skips_an_overflow_and_lowers_its_scale(gpu_path, folders):
    task = build("masked_lm", folders)
    with stepping(task, "fp16") as (train_step, batches):
        scaler, before = train_step.optimizer_step.scaler, weights(task.model)
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**40})
        assert not math.isfinite(train_step.update(next(batches), step=0, rate=1e-2)()["grad_norm"])
        assert_same_weights(weights(task.model), before)
        assert scaler.get_scale() == 2.0**39
        scaler.update(256.0)
        norm = train_step.update(batch := next(batches), step=1, rate=0.0)()["grad_norm"]
    with stepping(task) as (train_step, _):
        assert train_step.update(batch, step=1, rate=0.0)()["grad_norm"] == pytest.approx(norm, rel=0.02)


def test_an_update_that_is_not_finite_is_skipped_on_the_device(gpu_path, folders):
    task = build("chat", folders)
    with stepping(task) as (train_step, batches):
        train_step.update(next(batches), step=0, rate=1e-2)
        before = weights(task.model)
        with task.model.model.norm.register_forward_hook(lambda *given: given[-1] * math.nan):
            assert math.isnan(train_step.update(next(batches), step=1, rate=1e-2)()["loss"])
        assert_same_weights(weights(task.model), before)
        assert {int(each["step"]) for each in train_step.optimizer_step.optimizer.state.values()} == {1}
        assert math.isfinite(train_step.update(next(batches), step=2, rate=1e-2)()["grad_norm"])


@pytest.mark.parametrize(("progress", "leads"), [(None, [1, 0, 0, 0, 0]), (len, [0] * 5)])
def test_metrics_are_read_an_update_late_unless_something_needs_them(
    gpu_path, folders, tmp_path, monkeypatch, progress, leads
):
    launched, found, update = [], [], step.TrainStep.update
    monkeypatch.setattr(
        step.TrainStep, "update", lambda *given, **at: launched.append(1) or update(*given, **at)
    )

    class Lead(Callback):
        def on_update(self, run, row):
            found.append(len(launched) - row["step"])

    config = TrainConfig(**CALL, save_every=2)
    run_training(build("chat", folders), tmp_path, config, callbacks=[Lead()], stop=Stop(), progress=progress)
    assert found == leads


def test_a_stop_with_an_update_under_way_keeps_that_update_and_resumes(gpu_path, folders, tmp_path):
    stop, call = Stop(), CALL | {"eval_every": 5}

    class Stopper(Callback):
        def on_update(self, run, row):
            stop.set()

    task = build("chat", folders, dropout=0.1)
    run = run_training(task, tmp_path / "run", TrainConfig(**call), callbacks=[Stopper()], stop=stop)
    assert (run.status, run.step) == ("stopped", 2)
    assert_identical(*(sl.train(task, tmp_path / name, **call) for name in ("run", "unbroken")))


@pytest.mark.parametrize("fault", ["raises", "leaks"])
def test_a_flat_layout_that_fails_its_check_gives_way_to_padding(
    gpu_path, folders, monkeypatch, capsys, fault
):
    def broken(query, key, value, edges, _, *rest, **options):
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        whole = edges[[0, -1]]
        return flash(query, key, value, whole, whole, *rest, **options)

    monkeypatch.setattr(attention, "_flash", broken)
    with stepping(build("chat", folders)) as (train_step, _):
        assert train_step.layout == "padded"
    assert "The flat layout is not used" in capsys.readouterr().err


def test_a_task_with_losses_of_its_own_gets_its_batches_as_it_made_them(gpu_path, capsys):
    with stepping(NextToken(), compile=True) as (train_step, batches):
        assert train_step.layout == "exact"
        assert train_step.update(next(batches), step=0, rate=1e-3)()["loss"] > 0
    assert "CUDA graphs are not used" in capsys.readouterr().err


def test_cudnn_attention_is_off_in_training_and_generation_and_then_as_it_was(folders, tmp_path):
    task, seen = build("translation", folders), set()
    task.model.encoder.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    sl.train(task, tmp_path, steps=1)
    sl.Translator(task.model, tokenizer=task.tokenizer).translate(["Hello"], max_new_tokens=2)
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("memory", "is_one_pass"), [(80e9, True), (1e6, False)])
def test_a_pass_is_as_large_as_the_gpu_has_room_for(folders, monkeypatch, memory, is_one_pass):
    monkeypatch.setattr(settings, "hardware", lambda: Hardware("cuda", "a card", memory, native_bf16=True))
    tokens = settings.resolve(build("masked_lm", folders), TrainConfig()).micro_batch_tokens
    assert (tokens > 50_000) == is_one_pass


@pytest.mark.parametrize("job", JOBS)
def test_replays_train_as_plain_passes_do_dropout_included(gpu_path, folders, tmp_path, capsys, job):
    call = CALL | {"steps": 8, "micro_batch_tokens": 150}
    plain = sl.train(build(job, folders, dropout=0.1), tmp_path / "plain", **call)
    assert TapeCapturer.captures == 0  # "auto" is off
    replayed = sl.train(build(job, folders, dropout=0.1), tmp_path / "replayed", compile=True, **call)
    assert 0 < TapeCapturer.captures < TapeCapturer.replays >= 8
    assert "CUDA graphs" not in capsys.readouterr().err
    assert_alike(replayed, plain)


@pytest.mark.parametrize("fault", ["waits", "differs", "later"])
def test_any_failure_of_a_replay_falls_back_to_the_same_run(
    gpu_path, folders, tmp_path, monkeypatch, capsys, fault
):
    task, capture = build("translation", folders), TapeCapturer.capture
    plain = sl.train(task, tmp_path / "plain", **CALL)

    def faulty(self, work):
        if fault == "later" and TapeCapturer.captures:
            raise RuntimeError("operation failed due to a previous error during capture")
        replay, outputs = capture(self, work)
        return (lambda: [replay() for _ in range(2)]) if fault == "differs" else replay, outputs

    monkeypatch.setattr(TapeCapturer, "capture", faulty)
    if fault == "waits":
        task.model.encoder.final_layer_norm.register_forward_hook(
            lambda *given: given[-1] * given[-1].any().item()
        )
    assert_alike(sl.train(task, tmp_path / "compiled", compile=True, **CALL), plain)
    assert capsys.readouterr().err.count("Going on without CUDA graphs") == 1


def test_layer_drop_is_not_replayed(gpu_path, tiny_folder, tmp_path, capsys):
    task = translation(tiny_folder("m2m100"), "m2m100")
    task.model.config.decoder_layerdrop = task.model.get_decoder().layerdrop = 0.5
    sl.train(task, tmp_path, compile=True, **CALL)
    assert TapeCapturer.captures == 0 and "drops layers at random" in capsys.readouterr().err


def test_replays_go_on_in_smaller_passes_after_the_memory_runs_out(gpu_path, folders, tmp_path, capsys):
    task = build("translation", folders)
    roomy = sl.train(task, tmp_path / "roomy", **CALL)
    with limit_memory(task.model, lambda rows: rows <= 2):
        tight = sl.train(task, tmp_path / "tight", compile=True, **CALL)
    assert_alike(tight, roomy)
    assert TapeCapturer.replays > 5 and "Going on with micro_batch_tokens" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["works", "fails", "is wrong"])
def test_a_long_run_compiles_its_layers_or_falls_back(
    gpu_path, folders, tmp_path, monkeypatch, capsys, backend
):
    calls, real = [], torch.compile

    def compiler(graph, _):
        assert backend != "fails", "no compiler"

        def run(*inputs):
            calls.append(1)
            return [-each if backend == "is wrong" else each for each in graph(*inputs)]

        return run

    torch.compiler.reset()
    monkeypatch.setattr(compiled, "_STEPS_TO_REPAY_COMPILING", 5)
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=compiler))
    monkeypatch.setattr(compiled, "why_not_replayable", lambda model: "the stand-in cannot record a compiler")
    task = build("masked_lm", folders)
    plain = sl.train(task, tmp_path / "plain", **CALL)
    assert_alike(sl.train(task, tmp_path / "compiled", compile=True, **CALL), plain)
    assert ("Going on without compiled layers" in capsys.readouterr().err) == (backend != "works")
    assert (len(calls) >= 8) == (backend == "works")
    assert not any("forward" in vars(module) for module in task.model.modules())


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"fsdp": True}], ids=str)
def test_two_processes_take_the_gpus_path_to_the_same_run(folders, tmp_path, options):
    def work(rank):
        take_gpu_path()
        sl.train(build("chat", folders), tmp_path / "two", micro_batch_tokens=70, **CALL | options)
        return TapeCapturer.replays > 0

    assert together(work) == ["compile" in options] * 2
    assert_alike(sl.load_run(tmp_path / "two"), sl.train(build("chat", folders), tmp_path / "one", **CALL))


def test_compile_may_change_when_a_run_resumes(gpu_path, folders, tmp_path):
    task = build("chat", folders)
    sl.train(task, tmp_path / "run", progress=interrupt_at(2), **CALL)
    resumed, unbroken = (
        sl.train(task, tmp_path / "run", compile=True, **CALL),
        sl.train(task, tmp_path / "one", **CALL),
    )
    torch.testing.assert_close(last_state(resumed), last_state(unbroken))
    with pytest.raises(sl.InputError, match='"auto", True or False'):
        sl.train(task, tmp_path / "bad", compile="yes")


def test_a_fused_optimizer_that_cannot_skip_on_the_device_is_not_asked_to(gpu_path, folders):
    task = build("chat", folders)
    fused = lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.9, fused=True)  # noqa: E731
    with stepping(task, optimizer=fused) as (train_step, batches):
        with task.model.model.norm.register_forward_hook(lambda *given: given[-1] * math.nan):
            train_step.update(next(batches), step=0, rate=1e-2)
        assert not train_step.optimizer_step.optimizer.state


def test_a_tasks_losses_may_differ_from_batch_to_batch(tmp_path):
    class Sometimes(TwoLosses):
        def updates(self, **position):
            for number, batch in enumerate(super().updates(**position)):
                yield batch if number == 1 else replace(batch, per_row={})

        def counts(self, batch):
            return super().counts(batch) if batch.per_row else sl.Task.counts(self, batch)

        def losses(self, inputs, token_loss):
            return (TwoLosses if "next_sentence_label" in inputs else sl.Task).losses(
                self, inputs, token_loss
            )

    history = sl.train(Sometimes(NextToken().tokenizer), tmp_path, steps=3).history
    assert history["loss_next"].notna().tolist() == [False, True, False]


def test_rows_without_a_mask_are_never_padded(folders):
    task = build("masked_lm", folders)
    batch = next(task.updates(batch_tokens=240, seed=0, epoch=0))
    assert gpu_layouts(task, batch, torch.device("cpu"), "fp32")
    del batch.sides["text"].arrays["attention_mask"]
    assert not gpu_layouts(task, batch, torch.device("cpu"), "fp32")


@pytest.mark.parametrize("family", ["nllb", "t5"])
def test_lora_with_new_tokens_makes_no_tensor_from_the_host_within_a_pass(
    gpu_path, tiny_folder, tmp_path, monkeypatch, family
):
    """On a GPU, such a copy waits for the device and cannot be captured."""
    task, make, callers = (
        translation(tiny_folder(family), family, pairs=[("a dog", "ɓa aɓa")] * 4),
        torch.tensor,
        set(),
    )
    with stepping(task, lora=2) as (train_step, batches), monkeypatch.context() as patch:
        patch.setattr(
            torch,
            "tensor",
            lambda *given, **more: callers.add(sys._getframe(1).f_code.co_name) or make(*given, **more),
        )
        train_step.update(next(batches), step=0, rate=0.0)
    assert callers <= {"to_device", "_init_group"}
    replayed = sl.train(task, tmp_path / "replayed", lora=2, compile=True, **CALL)
    assert TapeCapturer.replays
    monkeypatch.undo()
    assert_alike(replayed, sl.train(task, tmp_path / "plain", lora=2, **CALL))
