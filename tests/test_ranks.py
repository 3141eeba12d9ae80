"""Several real processes, on Gloo over loopback."""

import atexit
import math
import os
import shutil
import signal
import time
from functools import cache, partial

import psutil
import pytest
import torch
from forked import Process, on_ranks, result
from safetensors.torch import load_file
from test_faults import limit_memory
from tiny_jobs import JOBS, assert_alike, assert_identical, build, last_state
from tiny_tasks import assert_same_weights, interrupt_at, translation, weights

import seqlab as sl
from seqlab.disk.scratch import temporary_folder
from seqlab.distributed import buckets, strategy
from seqlab.distributed.comm import synchronised_errors
from seqlab.distributed.processes import processes
from seqlab.distributed.slurm import torch_variables
from seqlab.models.memory import free_memory

CALL = {"steps": 4, "batch_tokens": 240, "micro_batch_tokens": 70, "eval_every": 2, "precision": "fp32"}
BOTH_WAYS = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


@pytest.fixture(scope="module")
def alone(folders, tmp_path_factory):
    return cache(
        lambda job, **more: sl.train(build(job, folders), tmp_path_factory.mktemp(job), **CALL | more)
    )


def together(work, **options):
    return [result(outcome) for outcome in on_ranks(work, **options)]


def saved(run):
    return load_file(run.model_dir / "model.safetensors")


def assert_same_training(run, other):
    assert_alike(run, other)
    assert run.outputs.equals(other.outputs)
    # AdamW turns the rounding of a gradient that should be zero into a share of a whole step.
    torch.testing.assert_close(saved(run), saved(other), rtol=0, atol=0.2 * run.settings["lr"])


@BOTH_WAYS
@pytest.mark.parametrize("job", JOBS)
def test_two_processes_train_every_job_as_one_does(folders, alone, tmp_path, job, fsdp):
    def work(rank):
        task, sliced = sl.prepare_once(lambda: build(job, folders)), []
        look = lambda row: sliced.append(hasattr(next(task.model.parameters()), "to_local"))  # noqa: E731
        run = sl.train(task, tmp_path, fsdp=fsdp, progress=look, **CALL)
        return set(sliced), run.metrics, {name: each.numpy() for name, each in weights(task.model).items()}

    first, second = together(work)
    run = sl.load_run(tmp_path)
    assert_same_training(run, alone(job))
    assert first[:2] == second[:2] == ({fsdp}, run.metrics)
    assert_same_weights(first[2], second[2])
    last = last_state(run)["weights.safetensors"]
    assert all((last[name].numpy() == each).all() for name, each in first[2].items())


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("translation", {"lora": 2}),
        ("chat", {"lora": 2, "gradient_checkpointing": True}),
        ("denoising", {"optimizer": "rms-adamw", "gradient_checkpointing": True}),
    ],
)
def test_other_options_work_on_a_sharded_model(folders, alone, tmp_path, job, options):
    together(lambda rank: sl.train(build(job, folders), tmp_path, fsdp=True, **CALL | options).status)
    assert_same_training(sl.load_run(tmp_path), alone(job, **options))


@BOTH_WAYS
def test_a_run_moves_from_two_processes_to_one_and_back(folders, alone, tmp_path, fsdp):
    def train(**options):
        return sl.train(build("translation", folders), tmp_path, fsdp=fsdp, **CALL, **options)

    stop_one = lambda rank: train(progress=interrupt_at(1) if rank else None).status  # noqa: E731
    assert together(stop_one) == ["stopped"] * 2
    assert len(train(progress=interrupt_at(2)).history) == 2
    assert together(lambda rank: train().status) == ["finished"] * 2
    assert_same_training(sl.load_run(tmp_path), alone("translation"))


def test_the_threads_of_the_last_meeting_end_before_python_does():
    def meet_and_exit(_):
        processes().wait_for_everyone()
        threads = psutil.Process().num_threads
        before = threads()
        with synchronised_errors():
            assert threads() > before
        atexit._run_exitfuncs()
        deadline = time.monotonic() + 30
        while threads() > before:  # the system lists a thread for a moment after its end
            assert time.monotonic() < deadline
            time.sleep(0.01)

    assert together(meet_and_exit) == [None, None]


@BOTH_WAYS
def test_a_dead_process_ends_the_job_and_the_same_call_resumes_it_exactly(folders, tmp_path, fsdp):
    def train(rank, name, dies=False):
        task, rows = build("translation", folders, dropout=0.1), []
        die = lambda *_: os.kill(os.getpid(), signal.SIGKILL) if len(rows) == 3 else None  # noqa: E731
        if dies and rank:
            task.model.decoder.block[0].register_forward_hook(die)
        sl.train(task, tmp_path / name, fsdp=fsdp, save_every=2, progress=rows.append, **CALL)

    survivor, dead = on_ranks(lambda rank: train(rank, "broken", dies=True))
    assert dead == -signal.SIGKILL and "Another process died" in str(survivor)
    together(lambda rank: [train(rank, name) for name in ("broken", "unbroken")])
    assert_identical(*(sl.load_run(tmp_path / name) for name in ("broken", "unbroken")))


@pytest.mark.parametrize(("failing", "training"), [(0, True), (1, True), (1, False)])
def test_an_error_in_one_process_is_raised_in_all(folders, tmp_path, failing, training):
    def work(rank):
        task = build("translation", folders)
        if rank == failing:

            def fail(module, *_):
                if module.training == training and (tmp_path / "history.jsonl").exists():
                    raise ZeroDivisionError("division by zero")

            task.model.decoder.register_forward_hook(fail)
        sl.train(task, tmp_path, **CALL)

    errors = on_ranks(work)
    assert isinstance(errors[failing], ZeroDivisionError)
    assert str(errors[1 - failing]) == f"Process {failing} failed: ZeroDivisionError: division by zero"
    assert sl.load_run(tmp_path).status == "failed"


def test_one_process_out_of_memory_backs_off_for_all(folders, alone, tmp_path):
    def work(rank):
        task = build("translation", folders)
        limit_memory(task.model, lambda rows: rank == 0 or rows == 1)
        return sl.train(task, tmp_path, **CALL | {"micro_batch_tokens": 999}).settings["micro_batch_tokens"]

    first, second = together(work)
    assert first == second < 240
    assert_same_training(sl.load_run(tmp_path), alone("translation"))


def test_a_loss_that_is_not_finite_in_one_process_changes_no_weight_in_any(folders, tmp_path):
    def work(rank):
        task, seen = build("translation", folders), []
        spoil = lambda module, _, output: output * math.nan if rank and len(seen) == 1 else None  # noqa: E731
        task.model.decoder.final_layer_norm.register_forward_hook(spoil)
        run = sl.train(task, tmp_path, progress=lambda row: seen.append(weights(task.model)), **CALL)
        assert_same_weights(seen[0], seen[1])
        return run.history["loss"].isna().tolist()

    assert together(work) == [[False, True, False, False]] * 2


def test_a_signal_to_one_process_saves_and_ends_all(folders, tmp_path):
    def work(rank):
        warn = lambda row: rank and row["step"] == 3 and os.kill(os.getpid(), signal.SIGUSR1)  # noqa: E731
        sl.train(build("chat", folders), tmp_path, progress=warn, **CALL)

    assert [ending.code for ending in on_ranks(work)] == [128 + signal.SIGUSR1] * 2
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-3"]


def test_processes_that_were_called_differently_are_refused(folders, tmp_path):
    for error in on_ranks(lambda rank: sl.train(build("chat", folders), tmp_path, seed=rank, **CALL)):
        assert isinstance(error, sl.InputError) and "seed: 0 and 1" in str(error)


def test_the_first_process_prepares_and_the_others_get_its_result_or_its_error():
    def work(rank):
        def slowly():
            time.sleep(0.5)
            return sl.prepare_once(lambda: f"made by {rank}")

        made = sl.prepare_once(slowly)
        with pytest.raises(sl.InputError, match=r"absent\.txt"):
            sl.prepare_once(lambda: sl.read_documents("absent.txt"))
        return made, sl.prepare_once(lambda: None)

    assert together(work, ranks=3) == [("made by 0", None)] * 3


def test_a_process_that_cannot_see_the_firsts_temporary_files_prepares_its_own(folders):
    def work(rank):
        def prepare():
            task = build("denoising", folders)
            shutil.rmtree(temporary_folder())  # as it would seem from another machine
            return task, rank

        task, maker = sl.prepare_once(prepare)
        return maker, task.describe()

    (first, described), (second, again) = together(work)
    assert (first, second, described) == (0, 1, again)


def as_srun(rank, ranks):
    names = {"PROCID": rank, "LOCALID": rank, "NTASKS": ranks, "JOB_ID": 7, "STEP_ID": 0, "NNODES": 1}
    return {f"SLURM_{name}": value for name, value in names.items()}


def test_sruns_variables_are_enough(folders, alone, tmp_path):
    def work(rank):
        sl.train(build("chat", folders), tmp_path, **CALL)
        return torch.distributed.get_rank()

    assert together(work, launcher=as_srun) == [0, 1]
    assert_same_training(sl.load_run(tmp_path), alone("chat"))


def test_sruns_missing_variables_are_named(folders, tmp_path):
    variables = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_JOB_ID": "7"}
    error = Process(lambda: sl.train(build("chat", folders), tmp_path), variables).outcome()
    assert "lacks SLURM_LOCALID, SLURM_NTASKS, SLURM_JOB_NODELIST (or MASTER_ADDR)." in str(error)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[07-08,11]", "gpu07"),
        ("a1,b[2-3]", "a1"),
        ("rack[1-2]-n[003,005]", "rack1-n003"),
        ("solo", "solo"),
    ],
)
def test_the_tasks_meet_on_the_first_node(nodes, first):
    variables = {name: str(value) for name, value in as_srun(5, 8).items()}
    found = torch_variables(variables | {"SLURM_NNODES": "2", "SLURM_JOB_NODELIST": nodes})
    assert (found["MASTER_ADDR"], found["RANK"], found["WORLD_SIZE"]) == (first, "5", "8")


@pytest.mark.parametrize(
    "variables",
    [
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_ID": "0", "RANK": "3"},
    ],
    ids=["batch script", "shell", "one task", "torchrun within srun"],
)
def test_a_process_that_slurm_started_alone_waits_for_nobody(variables):
    assert torch_variables({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"} | variables) == {}


def test_ddp_exchanges_during_the_last_backward_pass_and_pickles_nothing(folders, tmp_path):
    def work(rank):
        task, events = build("chat", folders), []
        buckets._BUCKET_BYTES, dist = 1, torch.distributed

        def noting(call, *given, **options):
            events.append("bucket" if options.get("async_op") else call.__name__)
            return call(*given, **options)

        dist.all_reduce, dist.all_gather_object = (
            partial(noting, each) for each in (dist.all_reduce, dist.all_gather_object)
        )
        first_layer = task.model.model.layers[0].input_layernorm.weight
        first_layer.register_hook(lambda _: events.append("backward ends"))
        sl.train(task, tmp_path, progress=lambda row: events.append(row["step"]), **CALL | {"eval_every": 4})
        return events[events.index(1) : events.index(2)]

    for events in together(work):
        *earlier, last = (place for place, event in enumerate(events) if event == "backward ends")
        assert earlier and earlier[-1] < events.index("bucket") < last
        assert "all_gather_object" not in events


def test_ddp_leaves_a_dropped_layer_alone_as_one_process_does(tiny_folder, tmp_path):
    folder, call = tiny_folder("m2m100"), CALL | {"weight_decay": 0.1}

    def train(name):
        task = translation(folder, "m2m100")
        task.model.get_encoder().layerdrop = 1.0
        before = weights(task.model.get_encoder().layers)
        sl.train(task, tmp_path / name, **call)
        assert_same_weights(weights(task.model.get_encoder().layers), before)

    together(lambda rank: train("two"))
    train("one")
    assert_alike(*(sl.load_run(tmp_path / name) for name in ("two", "one")))


@pytest.mark.parametrize(
    ("fsdp", "room", "shares"), [(False, 0, [3, 2]), (True, 2**40, [3, 2]), (True, 0, [5, 5])]
)
def test_processes_share_the_validation_outputs_if_each_has_room(
    folders, alone, tmp_path, fsdp, room, shares
):
    def work(rank):
        task, sizes = build("translation", folders), set()
        strategy.free_memory, predict = lambda device: room + rank, task.predict

        def watched(rows):
            sizes.add(len(rows))
            # Processes that generate together must size their batches from one figure.
            assert len(rows) < 5 or free_memory(torch.device("cpu")) == room
            return predict(rows)

        task.predict = watched
        sl.train(task, tmp_path, fsdp=fsdp, **CALL)
        return sizes

    assert together(work) == [{size} for size in shares]
    assert_same_training(sl.load_run(tmp_path), alone("translation"))
