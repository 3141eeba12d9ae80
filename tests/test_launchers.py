"""Several processes as users start them: each is a fresh interpreter."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from forked import free_port
from test_widget_training import ask, held_at, named, offered, shown
from tiny_jobs import assert_alike, last_state
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, translation, weights

import seqlab as sl
from seqlab.cli.main import main

CALL = {"steps": 6, "batch_tokens": 100, "eval_every": 6, "precision": "fp32"}


def children():
    return {each.pid for each in psutil.Process().children()}


def test_the_panel_shows_and_stops_two_devices(tiny_folder, tmp_path):
    task = translation(tiny_folder("t5"), valid=PAIRS[:3], generation={"max_new_tokens": 3})
    call, others = CALL | {"schedule": lambda step: 1e-3 / (1 + step)}, children()
    with held_at(3, task, tmp_path / "two", devices=2, **call) as panel:
        assert len(children() - others) == 2
        assert len(panel.run.history) == 3 and "2 processes" in shown(panel)
        ask(panel, "Good morning")
        assert "Waiting for training to end" in shown(panel)
        named(panel, "Stop").click()
    assert (panel.run.status, len(panel.run.history), offered(panel)) == ("stopped", 3, ["Resume"])
    assert children() == others and "Waiting" not in shown(panel)
    assert_same_weights(weights(task.model), last_state(panel.run)["weights.safetensors"])
    assert_alike(*(sl.train(task, tmp_path / name, **call) for name in ("two", "one")))


def test_a_device_that_dies_ends_the_call_and_leaves_no_process(tiny_folder, tmp_path):
    task, passes, others = translation(tiny_folder("t5")), [], children()

    def die(module, inputs, output):
        passes.extend([True] * module.training)
        if len(passes) == 3 and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    task.model.decoder.register_forward_hook(die)
    with pytest.raises(RuntimeError, match="Process 1 was ended by signal 9"):
        sl.train(task, tmp_path, devices=2, fsdp=True, save_every=1, **CALL)
    assert children() == others
    rows = []
    assert sl.train(task, tmp_path, progress=rows.append, **CALL).status == "finished"
    assert rows[0]["step"] == 3


def test_what_cannot_be_sent_to_other_processes_is_refused(tiny_folder, tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(sl.InputError, match="cannot be sent"):
        sl.train(
            translation(tiny_folder("t5")), tmp_path / "run", devices=2, schedule=lambda _: log.tell() + 1
        )


def test_accelerate_launches_the_command_line(tiny_folder, tmp_path):
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS))
    command = f"train translation --model {tiny_folder('t5')} --train {tmp_path}/pairs.tsv --steps 3"
    command += f" --src-lang en --tgt-lang de --precision fp32 --output-dir {tmp_path}"
    launcher = f"-m accelerate.commands.launch --use_fsdp --num_processes 2 --main_process_port {free_port()}"
    script = Path(sys.executable).with_name("seqlab")
    launched = subprocess.run(
        [sys.executable, *f"{launcher} {script} {command}/two".split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert launched.returncode == 0, launched.stderr
    assert launched.stdout.count("Run finished") == 1
    assert main(f"{command}/one".split()) == 0
    two, one = (sl.load_run(tmp_path / name) for name in ("two", "one"))
    assert two.settings["fsdp"]
    assert two.history["loss"].tolist() == pytest.approx(one.history["loss"].tolist(), rel=1e-4)


def test_each_device_gets_a_fresh_interpreter(tiny_folder, tmp_path, monkeypatch):
    def look(*_):
        (tmp_path / f"rank-{os.environ.get('RANK')}").write_text(str(hasattr(sys, "used_cuda")))

    monkeypatch.setattr(sys, "used_cuda", True, raising=False)  # a fork would inherit this
    task = translation(tiny_folder("t5"))
    task.model.encoder.register_forward_hook(look)
    sl.train(task, tmp_path / "run", devices=2, **CALL)
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in range(2)] == ["False"] * 2
