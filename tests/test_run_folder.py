"""A run knows its model, deletes only what it wrote, and says what became of its best model."""

import errno
import fcntl
import json
import os
import shutil
import signal
from itertools import count

import pytest
import torch
import transformers as hf
from forked import Process
from safetensors.torch import load_file
from tiny_models import PAIRS
from tiny_tasks import NextToken, interrupt_at, translation

import seqlab as sl
from seqlab.models.precision import Hardware
from seqlab.runs import checkpoint, folders
from seqlab.training import recorder, settings

VALID = {"valid": PAIRS[:3], "generation": {"max_new_tokens": 2}}


@pytest.fixture
def t5(tiny_folder):
    return tiny_folder("t5")


def named(folder):
    return sl.Translation(folder, PAIRS, src_lang="en", tgt_lang="de")


def saved_as(source, folder, change=lambda model: None, **config):
    shutil.copytree(source, folder)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(source, **config)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    return folder


def nudge(model):
    model.encoder.block[0].layer[0].SelfAttention.q.weight[-1, -1] += 0.01


class TestIdentity:
    def test_other_weights_under_the_same_name_are_refused(self, t5, tmp_path):
        one, other = saved_as(t5, tmp_path / "1/final"), saved_as(t5, tmp_path / "2/final", nudge)
        sl.train(named(one), tmp_path / "run", steps=1)
        for steps in (1, 2):
            with pytest.raises(sl.InputError, match=r"initial weights: those of .*2/final"):
                sl.train(named(other), tmp_path / "run", steps=steps)

    def test_another_activation_is_refused(self, t5, tmp_path):
        other = saved_as(
            t5, tmp_path / "2/final", lambda model: model.config.update({"dense_act_fn": "silu"})
        )
        sl.train(named(saved_as(t5, tmp_path / "1/final")), tmp_path / "run", steps=1)
        with pytest.raises(sl.InputError, match=r"config\.dense_act_fn: was .*, now 'silu'"):
            sl.train(named(other), tmp_path / "run", steps=2)

    def test_the_same_model_resumes_under_another_name(self, t5, tmp_path):
        sl.train(named(t5), tmp_path / "run", steps=1)
        assert sl.train(named(saved_as(t5, tmp_path / "moved")), tmp_path / "run", steps=2).step == 2

    def test_a_cell_that_is_run_again_resumes_unless_frozen_weights_changed(self, t5, tmp_path):
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(t5)
        model.encoder.block.requires_grad_(False)
        for steps in (2, 3, 4):
            assert sl.train(named(model), tmp_path, steps=steps, warmup=0).step == steps
        with torch.no_grad():
            nudge(model)
        with pytest.raises(sl.InputError, match="frozen weights"):
            sl.train(named(model), tmp_path, steps=5, warmup=0)

    def test_new_weights_without_a_seed_resume_with_a_notice(self, tmp_path, said):
        sl.train(NextToken(), tmp_path, steps=1)
        (task := NextToken()).model.lm_head.weight.data.normal_()
        assert sl.train(task, tmp_path, steps=2).step == 2
        assert "The run keeps its own" in said()


class TestUsersFiles:
    def test_added_and_edited_files_survive_newer_models(self, t5, tmp_path, said):
        model = sl.train(task := translation(t5), tmp_path, steps=1).model_dir
        added = {
            "LICENSE": "mine",
            ".git/HEAD": "ref",
            "notes/a.safetensors": "weights",
            "README.md": "my card",
        }
        added["config.bak"] = (model / "config.json").read_text()
        for name, text in added.items():
            (model / name).parent.mkdir(exist_ok=True)
            (model / name).write_text(text)
        (model / "generation_config.json").write_text('{"num_beams": 7}')
        (model / "empty").mkdir()
        for steps in (2, 3):
            sl.train(task, tmp_path, steps=steps)
            assert {name: (model / name).read_text() for name in added} == added
            assert f"steps: {steps}" in (model / "README.new.md").read_text()
        assert [path.name for path in model.glob("*.earlier*")] == ["generation_config.earlier.json"]
        assert "7" in (model / "generation_config.earlier.json").read_text()
        assert (model / "empty").is_dir() and "README.md was edited" in said()
        assert sl.Translator(model).translate(["Hello"], max_new_tokens=2)

    def test_a_folder_with_no_list_of_files_loses_nothing_either(self, t5, tmp_path):
        model = sl.train(task := translation(t5), tmp_path, steps=1).model_dir
        before, record = (
            {path.name for path in model.iterdir()},
            json.loads((model / "training.json").read_text()),
        )
        del record["files"]
        (model / "training.json").write_text(json.dumps(record))
        for name in ("LICENSE", "README.md", "config.json"):
            (model / name).write_text("mine")
        sl.train(task, tmp_path, steps=2)
        assert {path.name for path in model.iterdir()} - before == {
            "LICENSE",
            "README.earlier.md",
            "config.earlier.json",
        }
        assert (model / "README.earlier.md").read_text() == "mine"

    def test_a_kill_at_any_rename_loses_no_file(self, t5, tmp_path):
        sl.train(translation(t5), first := tmp_path / "first", steps=1)
        for name in ("LICENSE", "README.md"):
            (first / "model" / name).write_text("mine")

        def die_at(moment, folder):
            rename, moments = os.rename, count()
            os.rename = lambda *paths: os._exit(9) if next(moments) == moment else rename(*paths)
            sl.train(translation(t5), folder, steps=2)

        for moment in range(1, 7):
            folder = shutil.copytree(first, tmp_path / str(moment))
            assert Process(lambda: die_at(moment, folder)).outcome() == 9  # noqa: B023
            model = sl.train(translation(t5), folder, steps=2).model_dir
            assert [(model / name).read_text() for name in ("LICENSE", "README.md")] == ["mine"] * 2
            assert (model / "README.new.md").exists() and not list(model.glob("*earlier*"))

    def test_a_linked_model_and_a_note_in_a_checkpoint_are_kept(self, t5, tmp_path):
        run = sl.train(task := translation(t5), tmp_path / "run", steps=1)
        run.model_dir.rename(elsewhere := tmp_path / "elsewhere")
        run.model_dir.symlink_to(elsewhere)
        before = folders.file_digests(elsewhere)
        (run.folder / "checkpoints/step-1/note.txt").write_text("a good one")
        sl.train(task, run.folder, steps=2, keep_checkpoints=1)
        assert folders.file_digests(elsewhere) == before
        assert (run.folder / "model.earlier").resolve() == elsewhere
        assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == [
            "step-1.kept",
            "step-2",
        ]
        assert (run.folder / "checkpoints/step-1.kept/note.txt").read_text() == "a good one"


class TestDisk:
    def test_replaced_weights_take_no_room_in_a_drives_bin(self, t5, tmp_path, monkeypatch):
        unlink, binned = os.unlink, []

        def to_the_bin(path, **options):
            binned.extend([os.stat(path).st_size] if str(path).endswith(".safetensors") else [])  # noqa: PTH116
            unlink(path, **options)

        monkeypatch.setattr(os, "unlink", to_the_bin)
        for steps in (2, 3):
            sl.train(translation(t5), tmp_path, steps=steps, save_every=1, keep_checkpoints=1)
        assert binned == [0] * 5  # two checkpoints and a model

    def test_weights_that_are_mapped_open_or_linked_are_not_emptied(self, t5, tmp_path):
        run = sl.train(task := translation(t5), tmp_path / "run", steps=1)
        mapped = load_file(run.model_dir / "model.safetensors")
        expected = {name: tensor.clone() for name, tensor in mapped.items()}
        stored = run.folder / "checkpoints/step-1"
        (tmp_path / "backup").hardlink_to(stored / "weights.safetensors")
        with (stored / "optimizer.safetensors").open("rb") as copying:
            sl.train(task, run.folder, steps=2, keep_checkpoints=1)
            assert copying.read() and (tmp_path / "backup").read_bytes()
        torch.testing.assert_close(mapped, expected)

    @pytest.mark.parametrize(("steps", "expected"), [(9, ["step-3", "step-9"]), (5, ["step-5"])])
    def test_the_first_checkpoint_comes_after_a_minute(self, t5, tmp_path, monkeypatch, steps, expected):
        rows = []
        monkeypatch.setattr(recorder, "monotonic", lambda: 40 * len(rows))
        sl.train(translation(t5), tmp_path, steps=steps, progress=rows.append)
        assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == expected

    def test_a_disk_without_locks_is_used_with_a_notice(self, t5, tmp_path, monkeypatch, said):
        def refuse(*_):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

        sl.train(task := translation(t5), tmp_path, steps=1)
        monkeypatch.setattr(fcntl, "flock", refuse)
        assert sl.train(task, tmp_path, steps=2).step == 2
        assert "has no locks" in said()

    @pytest.mark.filterwarnings("ignore:.*flock")
    def test_a_marker_from_another_node_is_explained(self, t5, tmp_path, monkeypatch):
        def refuse(*_):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

        sl.train(task := translation(t5), tmp_path, steps=1)
        (tmp_path / ".lock").write_text("4242\nanother-node\n")
        monkeypatch.setattr(fcntl, "flock", refuse)
        with pytest.raises(sl.InputError, match=f"delete {tmp_path}/.lock"):
            sl.train(task, tmp_path, steps=2)
        (tmp_path / ".lock").unlink()
        assert sl.train(task, tmp_path, steps=2).step == 2

    @pytest.mark.parametrize("where", [(os, "open"), (checkpoint, "save_file")])
    def test_a_read_only_folder_is_named(self, t5, tmp_path, monkeypatch, where):
        def refuse(*given, **options):
            if any(str(each).startswith(str(tmp_path)) for each in given):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return usual(*given, **options)

        usual, task = getattr(*where), translation(t5)
        monkeypatch.setattr(*where, refuse)
        with pytest.raises(sl.InputError, match=f"{tmp_path}.* read-only"):
            sl.train(task, tmp_path, steps=1)


class Scripted(NextToken):
    """Its validation scores are given in advance."""

    scored_rows = 1

    def __init__(self, name, scores):
        super().__init__()
        self.best_by, self._scores, self.report.valid = name, iter(scores), sl.Report(read=1)

    def validation_batches(self, *, batch_tokens):
        return self.updates(batch_tokens=batch_tokens, seed=0, epoch=0, start=2)

    def predict(self, rows):
        return [sl.Output(1, "", "", [""], False)]

    def score(self, outputs):
        return {self.best_by: next(self._scores)}


class TestBestModel:
    @pytest.mark.parametrize(
        ("name", "declared", "best"), [("perplexity", None, 2), ("wobble", True, 2), ("wobble", None, 1)]
    )
    def test_the_task_says_which_way_is_better(self, tmp_path, name, declared, best):
        task = Scripted(name, [5, 9, 3, 4])
        task.lower_is_better = declared
        run = sl.train(task, tmp_path, steps=3, eval_every=1)
        assert run.metrics["step"] == best
        assert sl.load_run(tmp_path).lower_is_better == (best == 2)

    def test_a_model_that_is_worse_than_at_the_start_is_pointed_out(self, tmp_path, said):
        sl.train(Scripted("chrf", [50, 20, 30]), tmp_path, steps=2, eval_every=1)
        run = sl.load_run(tmp_path)
        for shown in (said(), repr(run), run._repr_html_()):
            assert "worse than the model before training: chrf" in shown.replace("chrF++", "chrf")
        assert (
            sl.train(Scripted("chrf", [50, 60]), tmp_path / "better", steps=1, warmup=0, lr=1e-5).notices
            == []
        )

    def test_moving_the_best_model_away_is_said_plainly(self, tmp_path, said):
        run = sl.train(Scripted("chrf", [1, 9, 5]), tmp_path / "run", steps=2, eval_every=1)
        run.model_dir.rename(tmp_path / "best")
        run = sl.train(Scripted("chrf", [4]), run.folder, steps=3, eval_every=1)
        assert "takes its place, even if it is worse" in said()
        assert "from update 1, is no longer in the run's folder. The saved model is from update 3" in repr(
            run
        )

    def test_fewer_steps_resume_from_the_checkpoint_and_not_from_the_log(self, t5, tmp_path, said):
        def train(steps, **options):
            return sl.train(
                translation(t5, **VALID), tmp_path, steps=steps, save_every=4, eval_every=1, **options
            )

        def die(row):
            if row["step"] == 7:
                os.kill(os.getpid(), signal.SIGKILL)

        assert Process(lambda: train(20, progress=die)).outcome() == -signal.SIGKILL
        run = train(5)
        assert "Resuming from update 4 of 5" in said()
        assert run.step == 5 and run.metrics["step"] <= 5


@pytest.mark.parametrize("asked", [{}, {"precision": "bf16", "micro_batch_tokens": 99}])
@pytest.mark.parametrize("released", [False, True])
def test_what_was_chosen_for_one_device_is_chosen_again_on_another(
    t5, tmp_path, monkeypatch, asked, released
):
    def on(native_bf16, tokens):
        monkeypatch.setattr(settings, "hardware", lambda: Hardware("cpu", "a CPU", 10**10, native_bf16))
        monkeypatch.setattr(settings, "_default_pass", lambda *_: tokens)

    on(True, 4000)
    first = sl.train(translation(t5), tmp_path, steps=3, progress=interrupt_at(1), **asked)
    assert first.settings["precision"] == "bf16"
    if released:
        record = json.loads((tmp_path / "run.json").read_text())
        del record["automatic"]
        (tmp_path / "run.json").write_text(json.dumps(record))
    on(False, 1000)
    chosen = sl.train(translation(t5), tmp_path, steps=3, **asked if released else {}).settings
    assert (chosen["precision"], chosen["micro_batch_tokens"]) == (("bf16", 99) if asked else ("fp32", 1000))


@pytest.mark.parametrize("shape", [(1, 3), (4, 3)])
def test_a_column_of_a_tensor_has_bytes(shape):
    column = torch.rand(shape)[:, 1]
    assert bytes(checkpoint.as_bytes(column)) == column.numpy().tobytes()
