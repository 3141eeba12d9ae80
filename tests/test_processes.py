"""Runs in real, separate interpreters."""

import pickle
import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, timeless, translation

import seqlab as sl

SCRIPT = """
import os, pickle, signal, sys
import seqlab as sl

with open(sys.argv[1], "rb") as file:
    task, folder, options, die_at = pickle.load(file)
die = lambda row: row["step"] == die_at and os.kill(os.getpid(), signal.SIGKILL)
sl.train(task, folder, progress=die, **options)
"""


def train_elsewhere(task, folder, options, *, launcher=(), die_at=None):
    script, call = folder.with_suffix(".py"), folder.with_suffix(".call")
    script.write_text(SCRIPT)
    call.write_bytes(pickle.dumps((task, folder, options, die_at)))
    return subprocess.run(
        [sys.executable, *launcher, script, call], capture_output=True, text=True, timeout=600
    )


def last_weights(run):
    return load_file(run.folder / f"checkpoints/step-{len(run.history)}/weights.safetensors")


def test_a_run_killed_in_its_second_epoch_resumes_in_another_process(tiny_folder, tmp_path):
    task = translation(
        tiny_folder("nllb"), "nllb", dropout=0.1, valid=PAIRS[:2], generation={"max_new_tokens": 3}
    )
    options = {"epochs": 3, "batch_tokens": 150, "save_every": 2, "eval_every": 3}
    die_at = task.count_updates(batch_tokens=150, seed=0, epoch=0) + 3
    killed = train_elsewhere(task, tmp_path / "killed", options, die_at=die_at)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    unbroken, resumed = (sl.train(task, tmp_path / name, **options) for name in ("unbroken", "killed"))
    assert_same_weights(last_weights(resumed), last_weights(unbroken))
    assert timeless(sl.load_run(resumed.folder)).equals(timeless(unbroken))
    assert resumed.validation.equals(unbroken.validation)


def test_five_rows_on_two_processes_train_as_on_one(tiny_folder, tmp_path):
    task = translation(
        tiny_folder("t5"), pairs=PAIRS[:5], valid=PAIRS[5:10], generation={"max_new_tokens": 3}
    )
    budget = sum(update.tokens for update in task.updates(batch_tokens=1, seed=0, epoch=0)) - 1
    options = {"steps": 6, "batch_tokens": budget, "micro_batch_tokens": 1, "precision": "fp32"}
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launched = train_elsewhere(task, tmp_path / "two", options, launcher=launcher)
    assert launched.returncode == 0, launched.stderr
    two, one = sl.load_run(tmp_path / "two"), sl.train(task, tmp_path / "one", **options)
    assert set(one.history["rows"]) == {1, 4}  # so one process has no row in some updates
    for column in ("lr", "rows", "tokens", "loss", "grad_norm"):
        assert two.history[column].tolist() == pytest.approx(one.history[column].tolist(), rel=1e-4)
    assert two.validation["loss"].tolist() == pytest.approx(one.validation["loss"].tolist(), rel=1e-4)
    assert two.outputs.equals(one.outputs)
    assert len(two.outputs) == 5


def test_importing_seqlab_loads_no_torch():
    code = "import sys, seqlab, seqlab.cli.main; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_resolves():
    assert all(getattr(sl, name).__name__.endswith(name) for name in sl.__all__)
