"""`make test-gpu`: what only a real GPU can show. The models are tiny, and nothing is downloaded."""

import threading

import pytest
import torch
from test_chat_packing import check_that_neighbours_are_blind
from test_gpu_path import stepping
from tiny_chat import counting, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_jobs import JOBS, build
from tiny_models import PAIRS
from tiny_tasks import interrupt_at, translation
from transformers.utils import is_flash_attn_2_available

import seqlab as sl
from seqlab.distributed.processes import hardware
from seqlab.training.graphs import Capturer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CALL = {"steps": 8, "batch_tokens": 240, "eval_every": 8, "lr": 1e-3}
FALLBACKS = "not used", "Going on without", "own loss"


def assert_follows(run, other, tolerance=0.03):
    assert run.history["tokens"].equals(other.history["tokens"])
    for table in ("history", "validation"):
        losses, others = (getattr(each, table)["loss"].tolist() for each in (run, other))
        assert losses == pytest.approx(others, rel=tolerance)


def assert_no_fallback(capsys):
    assert [
        line for line in capsys.readouterr().err.splitlines() if any(each in line for each in FALLBACKS)
    ] == []


@pytest.fixture
def replays(monkeypatch):
    capture, calls = Capturer.capture, []

    def counted(self, work):
        replay, outputs = capture(self, work)
        return lambda: calls.append(threading.current_thread()) or replay(), outputs

    monkeypatch.setattr(Capturer, "capture", counted)
    return calls


def task_of(job, folders, tiny_folder, dropout=0.0):
    """One of the five jobs, or an encoder-decoder that takes flat rows."""
    if job == "nllb":
        return translation(tiny_folder(job), job, dropout=dropout, valid=PAIRS[:2], scored_rows=0)
    return build(job, folders, dropout)


@pytest.mark.parametrize("job", [*JOBS, "nllb"])
def test_16_bits_follow_fp32(folders, tiny_folder, tmp_path, capsys, job):
    task = task_of(job, folders, tiny_folder)
    exact = sl.train(task, tmp_path / "fp32", precision="fp32", **CALL)
    for precision in ["fp16"] + ["bf16"] * hardware().native_bf16:
        run = sl.train(task, tmp_path / precision, precision=precision, **CALL)
        assert_follows(run, exact, 0.1 if precision == "fp16" else 0.03)  # fp16 skips its first overflows
        assert run.history["grad_norm"].iloc[-1] == pytest.approx(
            exact.history["grad_norm"].iloc[-1], rel=0.5
        )
    assert_no_fallback(capsys)


@pytest.mark.parametrize("job", [*JOBS, "nllb"])
def test_an_update_never_waits(folders, tiny_folder, job):
    precision = "bf16" if hardware().native_bf16 else "fp16"
    with stepping(task_of(job, folders, tiny_folder), precision) as (train_step, batches):
        assert train_step.layout == ("flat" if job in ("chat", "nllb") and precision == "bf16" else "padded")
        train_step.update(next(batches), step=0, rate=1e-3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            metrics = train_step.update(next(batches), step=1, rate=1e-3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert metrics()["loss"] > 0


@pytest.mark.parametrize("job", [*JOBS, "nllb"])
def test_replays_follow_plain_passes_with_dropout(folders, tiny_folder, tmp_path, replays, capsys, job):
    task = task_of(job, folders, tiny_folder, dropout=0.1)
    plain, replayed = (sl.train(task, tmp_path / str(each), compile=each, **CALL) for each in (False, True))
    assert_no_fallback(capsys)
    assert len(replays) >= CALL["steps"]
    assert_follows(replayed, plain, 0.01)


def test_lora_with_new_tokens_is_replayed(folders, tmp_path, replays, capsys):
    sl.train(build("translation", folders), tmp_path, lora=2, compile=True, **CALL)
    assert_no_fallback(capsys)
    assert replays


def test_compiled_layers_are_replayed(folders, tmp_path, monkeypatch, replays, capsys):
    monkeypatch.setattr("seqlab.training.compiled._STEPS_TO_REPAY_COMPILING", 1)
    task = build("chat", folders)
    assert_follows(*(sl.train(task, tmp_path / str(each), compile=each, **CALL) for each in (True, False)))
    assert_no_fallback(capsys)
    assert replays


@pytest.mark.parametrize("compile", [False, True])
def test_a_real_lack_of_memory_gives_smaller_passes(folders, tmp_path, capsys, compile):
    task = build("translation", folders)
    roomy = sl.train(task, tmp_path / "roomy", **CALL)

    def take_too_much(module, inputs, output):
        if module.training and len(output) > 2:
            torch.empty(2 * hardware().memory, dtype=torch.uint8, device=output.device)

    task.model.decoder.final_layer_norm.register_forward_hook(take_too_much)
    assert_follows(sl.train(task, tmp_path / "tight", compile=compile, **CALL), roomy)
    assert "Going on with micro_batch_tokens" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"compile": True}], ids=str)
def test_a_stopped_run_resumes(folders, tmp_path, monkeypatch, options):
    monkeypatch.setattr("seqlab.runs.background._LEAST_BYTES", 0)
    task, call = build("chat", folders, dropout=0.1), CALL | options | {"save_every": 2, "eval_every": 4}
    assert sl.train(task, tmp_path / "run", progress=interrupt_at(5), **call).step == 5
    assert_follows(*(sl.train(task, tmp_path / name, **call) for name in ("run", "unbroken")), 0.01)


def test_the_panels_thread_captures_while_another_uses_the_gpu(folders, tmp_path, replays):
    panel = sl.TrainingPanel(build("translation", folders), tmp_path, compile=True, **CALL)
    done, ones = threading.Event(), torch.ones(4, device=hardware().kind)

    def keep_busy():
        while not done.wait(0.001):
            ones.add_(1)

    threading.Thread(target=keep_busy, daemon=True).start()
    try:
        panel.start()
        assert panel.wait().status == "finished"
    finally:
        done.set()
    assert len(replays) >= CALL["steps"] and threading.current_thread() not in replays


def test_generation_in_16_bits_gives_what_was_learned(tiny_folder, tmp_path):
    pairs = PAIRS[:3]
    run = sl.train(translation(tiny_folder("nllb"), "nllb", pairs=pairs), tmp_path, steps=120, lr=1e-2)
    translator = sl.Translator(run.model_dir)
    for beams in (1, 4):
        assert translator.translate([source for source, _ in pairs], num_beams=beams) == [
            each for _, each in pairs
        ]
    assert translator.model.dtype.itemsize == 2


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs the FlashAttention package")
def test_a_model_loaded_with_flash_attention_trains(tmp_path):
    model = tiny_model(tiny_tokenizer(), "llama", "flash_attention_2").to("cuda", torch.bfloat16)
    check_that_neighbours_are_blind(task := tiny_chat_task(model=model, valid=counting(3), max_length=96))
    assert sl.train(task, tmp_path, **CALL).status == "finished"


# Last, as a failure here could spoil the process.
def test_a_capture_that_breaks_off_leaves_dropout_working(folders, tmp_path, capsys):
    task = build("translation", folders, dropout=0.1)

    def wait_while_capturing(module, inputs, output):
        if torch.cuda.is_current_stream_capturing():
            output.sum().item()

    task.model.decoder.final_layer_norm.register_forward_hook(wait_while_capturing)
    assert sl.train(task, tmp_path, compile=True, **CALL).status == "finished"
    assert "Going on without CUDA graphs" in capsys.readouterr().err
