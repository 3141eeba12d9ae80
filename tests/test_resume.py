import shutil
import signal

import pytest
import torch
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, interrupt_at, timeless, translation, weights

import seqlab as sl
from seqlab.runs import checkpoint as checkpoints
from seqlab.training import snapshots

CALL = {"steps": 12, "batch_tokens": 200, "eval_every": 4}


@pytest.fixture(scope="module")
def new_task(tiny_folder):
    def build(**options):
        options = {"valid": PAIRS[:3], "generation": {"max_new_tokens": 3}, **options}
        return translation(tiny_folder("t5"), dropout=0.1, **options)

    return build


@pytest.fixture(scope="module")
def assert_as_if_unbroken(new_task, tmp_path_factory):
    task = new_task()
    unbroken = sl.train(task, tmp_path_factory.mktemp("unbroken"), **CALL)

    def check(resumed_task, folder):
        run = sl.train(resumed_task, folder, **CALL)
        assert_same_weights(weights(resumed_task.model), weights(task.model))
        for each in (run, sl.load_run(folder)):
            assert timeless(each).equals(timeless(unbroken))
            assert each.validation.equals(unbroken.validation)
            assert (each.status, each.metrics) == ("finished", unbroken.metrics)

    return check


@pytest.mark.parametrize("step", [1, 4, 7, 12])
def test_an_interrupt_stops_at_a_step_boundary(new_task, assert_as_if_unbroken, tmp_path, step):
    task, passes = new_task(), []

    def interrupt_mid_update(module, inputs, output):
        passes.extend([True] * module.training)
        if module.training and len(passes) == step:
            signal.raise_signal(signal.SIGINT)

    task.model.encoder.register_forward_hook(interrupt_mid_update)
    handler = signal.getsignal(signal.SIGINT)
    run = sl.train(task, tmp_path, **CALL)
    assert (run.status, len(run.history)) == ("stopped", step)
    assert signal.getsignal(signal.SIGINT) is handler
    assert len(sl.Translator(run.model_dir).translate(["Hello"], max_new_tokens=2)) == 1
    assert_as_if_unbroken(new_task(), tmp_path)


def test_a_second_interrupt_stops_at_once_and_the_last_checkpoint_stands(
    new_task, assert_as_if_unbroken, tmp_path
):
    task, rows = new_task(), []

    def interrupt_twice(module, inputs, output):
        for _ in range(2 * (len(rows) == 7)):
            signal.raise_signal(signal.SIGINT)

    with task.model.encoder.register_forward_hook(interrupt_twice), pytest.raises(KeyboardInterrupt):
        sl.train(task, tmp_path, save_every=3, progress=rows.append, **CALL)
    assert_as_if_unbroken(task, tmp_path)


def test_an_error_in_the_users_callback_loses_no_update(new_task, assert_as_if_unbroken, tmp_path):
    with pytest.raises(ZeroDivisionError):
        sl.train(new_task(), tmp_path, progress=lambda row: 1 / (5 - row["step"]), **CALL)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-5"]
    assert_as_if_unbroken(new_task(), tmp_path)


def test_a_failed_save_keeps_the_checkpoint_before(new_task, assert_as_if_unbroken, tmp_path, monkeypatch):
    def fill_the_disk(row):
        if row["step"] == 5:
            monkeypatch.setattr(
                checkpoints, "_record_digest", lambda _: (_ for _ in ()).throw(OSError("full"))
            )

    with pytest.raises(OSError, match="full"):
        sl.train(new_task(), tmp_path, save_every=3, progress=fill_the_disk, **CALL)
    monkeypatch.undo()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-3"]
    with (tmp_path / "history.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    assert_as_if_unbroken(new_task(), tmp_path)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(new_task, assert_as_if_unbroken, tmp_path, capsys):
    sl.train(new_task(), tmp_path, save_every=2, progress=interrupt_at(7), **CALL)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-6", "step-7"]
    newest = tmp_path / "checkpoints/step-7/weights.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4] + b"\1\2\3\4")
    assert_as_if_unbroken(new_task(), tmp_path)
    assert "step-7 is damaged" in capsys.readouterr().err


def test_checkpoints_are_also_taken_by_time(new_task, tmp_path):
    sl.train(new_task(valid=None), tmp_path, steps=3, checkpoint_minutes=0)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-2", "step-3"]


def test_a_finished_run_is_not_trained_again(new_task, assert_as_if_unbroken, tmp_path):
    sl.train(new_task(), tmp_path, **CALL)
    assert_as_if_unbroken(new_task(), tmp_path)
    rows = []
    sl.train(new_task(), tmp_path, progress=rows.append, **CALL)
    assert rows == []


def test_another_folder_starts_from_the_initial_weights(new_task, assert_as_if_unbroken, tmp_path):
    task = new_task()
    sl.train(task, tmp_path / "first", steps=3, lr=0.1)
    assert_as_if_unbroken(task, tmp_path / "second")


def test_without_the_initial_weights_another_folder_is_refused(new_task, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_has_room", lambda size: False)
    task = new_task(valid=None)
    sl.train(task, tmp_path / "first", steps=1)
    with pytest.raises(sl.InputError, match="To continue from the trained weights"):
        sl.train(task, tmp_path / "second", steps=1)


def test_a_snapshot_stores_tied_weights_once_and_restores_frozen_ones(new_task):
    model = new_task().model.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    snapshot = snapshots.Snapshot(model, also=before)
    assert len(snapshot.layout) == len(list(model.parameters())) < len(before)
    for each in model.parameters():
        each.zero_()
    snapshot.restore(model)
    assert_same_weights(model.state_dict(), before)


@pytest.mark.parametrize(
    ("task_options", "options", "difference"),
    [
        ({}, {"lr": 0.5}, "lr: was .*, now 0.5"),
        ({}, {"seed": 1}, "seed: was 0, now 1"),
        ({}, {"steps": 1}, "2 are done"),
        ({"pairs": PAIRS[::-1]}, {}, "training data: was"),
        ({"valid": None}, {}, "validation data: was"),
        ({"tgt_lang": "fr"}, {}, "tgt_lang: was 'de', now 'fr'"),
    ],
)
def test_a_changed_call_is_refused_with_the_difference(new_task, tmp_path, task_options, options, difference):
    sl.train(new_task(), tmp_path, progress=interrupt_at(2), **CALL)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(sl.InputError, match=difference):
        sl.train(new_task(**task_options), tmp_path, **CALL | options)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_changed_schedule_function_is_refused(new_task, tmp_path):
    task = new_task(valid=None)
    sl.train(task, tmp_path, steps=4, schedule=lambda step: 1e-3, progress=interrupt_at(2))
    with pytest.raises(sl.InputError, match=r"schedule: gave 0\.001 for update 1"):
        sl.train(task, tmp_path, steps=4, schedule=lambda step: 2e-3)


def test_more_steps_train_longer_with_the_choices_made_at_first(new_task, tmp_path, capsys):
    task = new_task(valid=None)
    first = sl.train(task, tmp_path, steps=10, micro_batch_tokens=99, batch_tokens=64, precision="bf16")
    task.model.shared.weight.data *= 9  # would give another default rate for the table
    longer = sl.train(task, tmp_path, steps=30)
    assert longer.history["step"].tolist() == list(range(1, 31))
    assert longer.settings == first.settings | {"steps": 30, "schedule_steps": 30}
    assert longer.metrics["step"] == 30
    assert "planned for 10 updates" in capsys.readouterr().err


def test_a_folder_with_other_files_is_never_used(new_task, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(sl.InputError, match=r"holds other files, such as 'thesis\.txt'"):
        sl.train(new_task(), tmp_path, steps=1)
    with pytest.raises(sl.InputError, match="Cannot make the folder"):
        sl.train(new_task(), tmp_path / "thesis.txt", steps=1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(new_task, tmp_path):
    sl.train(new_task(valid=None), tmp_path, steps=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(sl.InputError, match="cannot be resumed"):
        sl.train(new_task(valid=None), tmp_path, steps=2)
    assert len(sl.load_run(tmp_path).history) == 2


def test_two_runs_cannot_share_a_folder(new_task, tmp_path):
    with pytest.raises(sl.InputError, match="Another run is training"):
        sl.train(new_task(), tmp_path, steps=1, progress=lambda row: sl.train(new_task(), tmp_path, steps=1))


def test_frozen_weights_stay_and_are_not_stored(new_task, tmp_path):
    task = new_task(valid=None)
    task.model.encoder.block.requires_grad_(False)
    before = weights(task.model)
    sl.train(task, tmp_path, steps=2, schedule="constant")
    changed = {name for name, after in weights(task.model).items() if not torch.equal(after, before[name])}
    assert changed == {name for name in before if not name.startswith("encoder.block")}
    assert b"encoder.block" not in (tmp_path / "checkpoints/step-2/weights.safetensors").read_bytes()


def test_another_runs_model_or_other_dropout_is_refused(tiny_folder, tmp_path):
    one, other = (
        sl.train(translation(tiny_folder("t5")), tmp_path / str(steps), steps=steps) for steps in (1, 2)
    )
    sl.train(translation(one.model_dir), tmp_path / "next", steps=1)
    with pytest.raises(sl.InputError, match="model: was"):
        sl.train(translation(other.model_dir), tmp_path / "next", steps=1)
    with pytest.raises(sl.InputError, match="dropout: was"):
        sl.train(translation(one.model_dir, dropout=0.3), tmp_path / "next", steps=1)


def test_the_digest_taken_from_memory_is_the_files(tmp_path):
    numbers = torch.arange(12.0).view(3, 4)
    kinds = [torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.float32]
    tensors = {f"{index}": (numbers + index).to(kind) for index, kind in enumerate(kinds)}
    tensors |= {"turned": numbers.T, "step": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    for content in (tensors, {}):
        assert checkpoints._write_tensors(content, tmp_path / "file") == checkpoints._digest(
            tmp_path / "file"
        )
