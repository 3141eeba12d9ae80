import gc
import json
import math
import weakref

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, translation, weights

import seqlab as sl
from seqlab.distributed.processes import hardware
from seqlab.models.precision import Hardware, automatic_precision
from seqlab.training.progress import ProgressBar


@pytest.fixture
def task(tiny_folder):
    return translation(tiny_folder("t5"))


@pytest.fixture
def validated(tiny_folder):
    return translation(tiny_folder("t5"), valid=PAIRS[:5], generation={"max_new_tokens": 4})


def saved_weights(run):
    return weights(hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir))


def test_training_sees_exactly_the_previewed_batches_and_rates(task, tmp_path):
    seen, rows = [], []
    task.model.encoder.register_forward_pre_hook(
        lambda module, _, inputs: (
            seen.append(sorted(inputs["input_ids"].tolist())) if module.training else None
        ),
        with_kwargs=True,
    )
    run = sl.train(
        task, tmp_path, epochs=2, batch_tokens=200, seed=3, lr=1e-3, warmup=2, progress=rows.append
    )
    preview = [batch for epoch in (0, 1) for batch in task.batches(batch_tokens=200, seed=3, epoch=epoch)]
    assert seen == [sorted(batch["input_ids"].tolist()) for batch in preview]
    real = [int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum()) for batch in preview]
    assert run.history["tokens"].tolist() == real
    curve = sl.schedule("cosine", lr=1e-3, warmup=2, steps=len(preview))
    assert run.history["lr"].tolist() == [curve(step) for step in range(len(preview))]
    assert rows == run.history.to_dict("records")
    assert run.status == "finished"


def test_without_validation_the_folder_holds_the_last_model(task, tmp_path):
    run = sl.train(task, tmp_path, steps=3)
    assert_same_weights(saved_weights(run), weights(task.model))
    assert run.validation.empty
    assert run.metrics["step"] == 3


def test_a_stored_run_reads_back_and_shows_itself(validated, tmp_path):
    run = sl.train(validated, tmp_path, steps=4, eval_every=2)
    stored = sl.load_run(tmp_path)
    assert stored.history.equals(run.history)
    assert stored.validation["step"].tolist() == [0, 2, 4]
    assert (stored.status, stored.metrics, stored.settings) == ("finished", run.metrics, run.settings)
    assert sorted(stored.outputs["line"]) == [1, 2, 3, 4, 5]
    assert repr(stored).startswith("Run finished at update 4 of 4")
    assert "data:image/png" in stored._repr_html_()
    assert len(stored.plot().axes) == 3
    stored_kinds = {path.suffix for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"}
    assert stored_kinds == {".json", ".jsonl", ".md", ".safetensors", ".yaml"}


def test_the_best_model_is_kept_and_patience_stops_the_run(validated, tmp_path):
    scores, at_step = iter([99, 10, 30, 20, 25, 90]), {}
    validated.score = lambda outputs: {"chrf": next(scores)}

    def remember(row):
        at_step[row["step"]] = weights(validated.model)

    run = sl.train(validated, tmp_path, steps=50, eval_every=1, patience=2, progress=remember)
    assert (run.status, len(run.history)) == ("early_stopped", 4)
    assert (run.metrics["step"], run.metrics["chrf"]) == (2, 30)
    assert_same_weights(saved_weights(run), at_step[2])


def test_validation_loss_weighs_every_label_alike_and_is_not_smoothed(validated, tiny_folder, tmp_path):
    [whole] = translation(tiny_folder("t5"), pairs=PAIRS[:5]).batches(batch_tokens=10_000)
    expected = validated.model(**whole).loss.item()
    run = sl.train(validated, tmp_path, steps=1, batch_tokens=60, label_smoothing=0.3, precision="fp32")
    assert run.validation["loss"][0] == pytest.approx(expected, rel=1e-5)


def test_validation_works_in_pieces_whatever_its_size(tiny_folder, tmp_path):
    def widest_pass(rows):
        task = translation(tiny_folder("t5"), valid=PAIRS[:1] * rows, generation={"max_new_tokens": 2})
        sizes = []
        task.model.decoder.register_forward_hook(lambda _, __, out: sizes.append(out[0].numel()))
        sl.train(task, tmp_path / str(rows), steps=1, batch_tokens=300)
        return max(sizes)

    assert widest_pass(1000) == widest_pass(40)


def test_gradients_are_clipped(task, tmp_path):
    before = weights(task.model)
    options = {"schedule": "constant", "optimizer": torch.optim.SGD, "lr": 1.0}
    run = sl.train(task, tmp_path, steps=1, clip_norm=0.01, **options)
    moved = torch.cat([(after - before[name]).flatten() for name, after in weights(task.model).items()])
    assert run.history["grad_norm"][0] > 0.01
    assert moved.norm() == pytest.approx(0.01, rel=0.01)


def test_a_loss_that_is_not_finite_changes_no_weight_and_is_reported(task, tmp_path, capsys):
    at_step = {0: weights(task.model)}

    def poison(module, inputs, output):
        return output * math.nan if len(at_step) == 2 else output

    def remember(row):
        at_step[row["step"]] = weights(task.model)

    task.model.decoder.final_layer_norm.register_forward_hook(poison)
    run = sl.train(task, tmp_path, steps=3, schedule="constant", progress=remember)
    assert_same_weights(at_step[2], at_step[1])
    assert all(tensor.isfinite().all() for tensor in at_step[3].values())
    assert not torch.equal(at_step[3]["shared.weight"], at_step[2]["shared.weight"])
    assert sl.load_run(tmp_path).history["loss"].isna().tolist() == [False, True, False]
    assert "Update 2 changed no weight" in capsys.readouterr().err
    assert run.status == "finished"


def test_a_loss_that_stays_not_finite_ends_the_run(task, tmp_path):
    task.model.decoder.final_layer_norm.register_forward_hook(lambda _, __, output: output * math.inf)
    with pytest.raises(sl.InputError, match="not finite in 20 updates"):
        sl.train(task, tmp_path, steps=100)
    assert sl.load_run(tmp_path).status == "failed"


@pytest.mark.parametrize(
    ("device", "t5", "nllb"),
    [
        (Hardware("cuda", "T4", 0, native_bf16=False), "fp32", "fp16"),
        (Hardware("cuda", "A100", 0, native_bf16=True), "bf16", "bf16"),
        (Hardware("cpu", "CPU", 0, native_bf16=False), "fp32", "fp32"),
    ],
)
def test_automatic_precision(device, t5, nllb):
    assert automatic_precision(hf.T5Config(), device) == automatic_precision(hf.MT5Config(), device) == t5
    assert automatic_precision(hf.M2M100Config(), device) == nllb


@pytest.mark.parametrize(("major", "native"), [(7, False), (8, True)])
def test_emulated_bf16_does_not_count(monkeypatch, major, native):
    card = type("Card", (), {"name": "GPU", "total_memory": 1, "major": major})
    state = type("State", (), {"device": torch.device("cuda")})
    monkeypatch.setattr("seqlab.distributed.processes.processes", lambda: state)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    assert hardware().native_bf16 is native


def test_one_process_trains_in_several_precisions_and_keeps_its_own_state(task, tmp_path):
    own = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(7)
    state = torch.get_rng_state()
    try:
        exact, mixed = (sl.train(task, tmp_path / each, steps=2, precision=each) for each in ("fp32", "bf16"))
        assert own.mixed_precision == "no"
    finally:
        AcceleratorState._reset_state()
    assert 0 < abs(exact.history["loss"][0] - mixed.history["loss"][0]) < 0.1
    assert torch.equal(torch.get_rng_state(), state)


def test_half_precision_weights_are_widened(task, tmp_path, capsys):
    task.model.bfloat16()
    sl.train(task, tmp_path, steps=1)
    assert task.model.dtype == torch.float32
    assert "to float32" in capsys.readouterr().err


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_kept_error_keeps_no_activations_and_a_retry_works(task, tmp_path, error):
    activations = []

    def fail(module, inputs, output):
        if module.training:
            activations.append(weakref.ref(output))
            raise error

    with task.model.decoder.final_layer_norm.register_forward_hook(fail), pytest.raises(error) as kept:
        sl.train(task, tmp_path, steps=2)
    gc.collect()
    assert kept.value.__traceback__
    assert {each() for each in activations} == {None}
    assert sl.train(task, tmp_path, steps=2, batch_tokens=100).status == "finished"


def test_a_display_that_fails_does_not_end_training(task, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ProgressBar, "on_update", lambda *_: 1 / 0)
    assert sl.train(task, tmp_path, steps=3).status == "finished"
    assert capsys.readouterr().err.count("goes on without") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 2, "epochs": 1}, "not both"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"lr": 0}, "above 0"),
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"schedule": lambda step: 1e-3, "lr": 1e-3}, "Leave out lr="),
        ({"schedule": lambda step: None}, "rate at step 0"),
        ({"optimizer": "AdamW"}, "Did you mean 'adamw'"),
        ({"precision": "bfloat16"}, "Unknown precision"),
        ({"label_smoothing": 1}, "below 1"),
        ({"patience": 2}, "valid="),
        ({"groups": {"encoder": {"lr": 1e-4}}}, "matches no trainable parameter"),
        ({"groups": {"encoder.*": {"rate": 1e-4}}}, "Unknown group option"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_folder_usable(task, tmp_path, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.train(task, tmp_path, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_a_run_from_a_newer_seqlab_is_refused(task, tmp_path):
    sl.train(task, tmp_path, steps=1)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(sl.InputError, match="Upgrade seqlab"):
        sl.load_run(tmp_path)
    with pytest.raises(sl.InputError, match="holds no run"):
        sl.load_run(tmp_path / "model")
