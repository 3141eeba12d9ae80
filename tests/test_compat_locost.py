import os
import random
import subprocess
import sys
from copy import deepcopy
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_models import PAIRS
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import seqlab as sl
from seqlab import compat
from seqlab.compat import (
    DataCollator,
    compute_loss,
    decode_batch_labels,
    eval_rouge,
    get_optimizer,
    get_scheduler,
    get_special_lr_params,
    read_slurm_env,
    seed_everything,
)

STEPS = [0, 5, 10, 20, 40, 55, 100, 150]
COMMON = {"num_warmup_steps": 10, "num_training_steps": 100, "lr_end": 1e-6}
ROWS = [
    {"input_ids": [5, 6, 7, 8, 9, 1], "attention_mask": [1] * 6, "labels": [7, 8, 1]},
    {"input_ids": [5, 1], "attention_mask": [1, 1], "labels": [1]},
]


@pytest.fixture
def tokenizer(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder("t5"))


def parameter(**own):
    weights = torch.nn.Parameter(torch.ones(2, 2))
    if own:
        weights._optim = own
    return weights


def rates(name, steps, **options):
    optimizer = torch.optim.SGD([{"params": [parameter()]}, {"params": [parameter()], "lr": 2e-3}], lr=1e-3)
    scheduler, seen = get_scheduler(name, optimizer=optimizer, **options), []
    for _ in range(max(steps) + 1):
        rate, doubled = (group["lr"] for group in optimizer.param_groups)
        assert doubled == pytest.approx(2 * rate)
        seen.append(rate)
        optimizer.step()
        scheduler.step()
    return pytest.approx([seen[step] for step in steps], rel=1e-5)


def as_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def test_the_package_is_lazy_and_reached_from_seqlab():
    code = "import sys, seqlab as sl; print('eval_rouge' in dir(sl.compat), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
    assert not hasattr(compat, "eval_bleu")


@pytest.mark.parametrize(
    ("name", "arguments"),
    {
        "get_scheduler": "scheduler_name kwargs",
        "get_cosine_schedule_with_warmup": "optimizer num_warmup_steps num_training_steps num_cycles "
        "last_epoch lr_end kwargs",
        "get_inverse_power_schedule_with_warmup": "optimizer num_warmup_steps num_training_steps "
        "num_plateau_steps lr_plateau power last_epoch kwargs",
        "get_longt5_scheduler": "optimizer num_warmup_steps last_epoch kwargs",
        "get_constant_schedule": "optimizer last_epoch kwargs",
        "get_constant_schedule_with_warmup": "optimizer num_warmup_steps last_epoch kwargs",
        "get_optimizer": "optimizer_name",
        "DataCollator": "tokenizer model padding max_length pad_to_multiple_of label_pad_token_id "
        "return_tensors truncate",
        "decode_batch_labels": "tokenizer batch_labels",
        "eval_rouge": "list_predictions list_targets n_print reduce",
        "compute_loss": "model eval_dataloader",
    }.items(),
)
def test_arguments_keep_upstreams_names_and_order(name, arguments):
    assert list(signature(getattr(compat, name)).parameters) == arguments.split()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("cosine", {}, [0, 5e-4, 1e-3, 9.69876e-4, 7.5025e-4, 5.005e-4, 1e-6, 1e-6]),
        ("square-root", {}, [0, 5e-4, 1e-3, 7.07107e-4, 5e-4, 4.26401e-4, 3.16228e-4, 3.16228e-4]),
        ("t5", {}, [1e-3, 1e-3, 1e-3, 7.23747e-4, 5.1797e-4, 4.43203e-4, 3.30017e-4, 2.69903e-4]),
        ("constant", {}, [1e-3] * 8),
        ("constant-warmup", {}, [0, 5e-4] + [1e-3] * 6),
        (
            "square-root",
            {"num_plateau_steps": 10, "lr_plateau": 2e-4},
            [2e-4, 2e-4, 0, 1e-3, 5.7735e-4, 4.71405e-4, 3.33333e-4, 3.33333e-4],
        ),
    ],
)
def test_schedules_give_the_published_rates(name, options, expected):
    assert rates(name, STEPS, **COMMON, **options) == expected


def test_a_whole_cosine_cycle_returns_to_the_peak():
    assert rates("cosine", [55, 100, 101], **COMMON, num_cycles=1) == [1e-6, 1e-3, 1e-6]


def test_square_root_needs_no_end_and_no_warmup():
    assert rates("square-root", [40, 160], num_warmup_steps=10) == [5e-4, 2.5e-4]
    assert rates("square-root", [100, 150], num_warmup_steps=0, num_training_steps=100) == [1e-4, 1e-4]


def test_cosine_takes_no_end_rate_and_spare_options():
    assert rates("cosine", [10, 100], **COMMON | {"lr_end": None}, power=0.5) == [1e-3, 1e-6]


def test_t5_resumes_from_last_epoch_or_from_a_saved_state():
    optimizer = torch.optim.SGD([{"params": [parameter()], "initial_lr": 1e-3}], lr=1e-3)
    resumed = get_scheduler("t5", optimizer=optimizer, last_epoch=19, **COMMON)
    assert resumed.get_last_lr() == pytest.approx([7.23747e-4], rel=1e-5)
    loaded = get_scheduler("t5", optimizer=optimizer, **COMMON)
    loaded.load_state_dict(resumed.state_dict())
    assert loaded.get_last_lr() == resumed.get_last_lr()


def test_unknown_names_are_refused():
    with pytest.raises(sl.InputError, match="Did you mean 'cosine'"):
        get_scheduler("cosin")
    with pytest.raises(sl.InputError, match="Did you mean 'adamw'"):
        get_optimizer("adam")


@pytest.mark.parametrize(
    ("name", "defaults"),
    {
        "adamw": {"betas": (0.9, 0.999), "weight_decay": 0},
        "adafactor": {"clip_threshold": 1, "scale_parameter": False, "relative_step": False, "beta1": None},
    }.items(),
)
def test_optimizers_load_and_step(name, defaults):
    weights = parameter()
    optimizer = get_optimizer(name)([weights], lr=0.1)
    assert {key: optimizer.defaults[key] for key in defaults} == defaults
    weights.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weights.data, torch.full((2, 2), 0.9))
    assert get_optimizer(name)([weights], 0.1, weight_decay=0.2).defaults["weight_decay"] == 0.2


def test_adamw_takes_complex_parameters():
    weights = torch.nn.Parameter(torch.ones(1, dtype=torch.cfloat))
    weights.real.sum().backward()
    get_optimizer("adamw")([weights], lr=0.1).step()
    assert weights.item() == pytest.approx(0.9)


def test_special_parameters_are_told_from_normal_ones():
    a, b, c, d = (
        parameter(),
        parameter(special_lr=True),
        parameter(weight_decay=0),
        parameter(special_lr=True),
    )
    found = get_special_lr_params(torch.nn.ParameterList([a, b, c, d.requires_grad_(False)]))
    assert [list(map(id, each)) for each in found] == [[id(b)], [id(a), id(c)]]


def test_a_parameters_own_settings_apply_unless_its_group_sets_them():
    plain, own, overruled = parameter(), parameter(lr=0.01, weight_decay=0.0), parameter(lr=0.01)
    groups = [{"params": [plain, own]}, {"params": overruled, "lr": 0.2}]
    sum(each.sum() for each in (plain, own, overruled)).backward()
    get_optimizer("adamw")(groups, lr=0.1, weight_decay=0.5).step()
    assert [each[0, 0].item() for each in (plain, own, overruled)] == pytest.approx([0.85, 0.99, 0.7])


def test_a_parameters_own_rate_applies_in_training(tiny_folder, tmp_path):
    task = sl.Summarization(tiny_folder("t5"), PAIRS)
    held, free = (side.final_layer_norm.weight for side in (task.model.encoder, task.model.decoder))
    held._optim = {"lr": 0.0}
    sl.train(task, tmp_path, steps=1, schedule="constant", optimizer=get_optimizer("adamw"))
    assert (held == 1).all()
    assert (free != 1).any()


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("tensors", ["pt", "np"])
def test_the_collator_gives_the_published_batches_and_changes_no_row(kind, tensors, tokenizer, tiny_folder):
    rows = [{name: kind(values) for name, values in row.items()} for row in deepcopy(ROWS)]
    model = AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5"))
    cut = DataCollator(tokenizer, model, max_length=4, truncate=True)(rows, tensors)
    assert isinstance(cut["labels"], torch.Tensor if tensors == "pt" else np.ndarray)
    assert as_lists(cut) == {
        "input_ids": [[5, 6, 7, 1], [5, 1, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "labels": [[7, 8, 1], [1, -100, -100]],
        "decoder_input_ids": [[0, 7, 8], [0, 1, 0]],
    }
    assert as_lists(DataCollator(tokenizer, pad_to_multiple_of=4, return_tensors=tensors)(rows)) == {
        "input_ids": [[5, 6, 7, 8, 9, 1, 0, 0], [5, 1, 0, 0, 0, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]],
        "labels": [[7, 8, 1, -100], [1, -100, -100, -100]],
    }
    assert [{name: list(values) for name, values in row.items()} for row in rows] == ROWS


def test_the_collator_pads_on_the_tokenizers_side_and_to_max_length(tokenizer):
    tokenizer.padding_side = "left"
    batch = as_lists(DataCollator(tokenizer, padding="max_length", max_length=7, label_pad_token_id=-1)(ROWS))
    assert (batch["input_ids"][1], batch["labels"][1]) == ([0, 0, 0, 0, 0, 5, 1], [-1, -1, 1])


def test_the_collator_truncates_without_labels_and_asks_for_a_length(tokenizer):
    batch = DataCollator(tokenizer, max_length=3, truncate=True)([{"input_ids": [5, 6, 7, 1]}])
    assert as_lists(batch) == {"input_ids": [[5, 6, 1]], "attention_mask": [[1, 1, 1]]}
    with pytest.raises(sl.InputError, match="max_length"):
        DataCollator(tokenizer, truncate=True)


@pytest.mark.parametrize("unlabelled", [0, 1])
def test_the_collator_refuses_a_batch_with_only_some_labels(tokenizer, unlabelled):
    examples = [{"input_ids": [5, 1], "labels": [7, 1]} for _ in range(2)]
    del examples[unlabelled]["labels"]
    with pytest.raises(sl.InputError, match=f"Example {unlabelled} of this batch.* has no labels"):
        DataCollator(tokenizer)(examples)


def test_compute_loss_is_the_mean_of_every_batch_without_dropout():
    class Echo(torch.nn.Dropout):
        def forward(self, losses):
            assert not torch.is_grad_enabled()
            return SimpleNamespace(loss=super().forward(losses).mean())

    model = Echo(p=1.0)
    batches = [{"losses": torch.full((rows,), loss)} for rows, loss in [(1, 2.0), (1, 4.0), (9, 6.0)]]
    assert compute_loss(model, batches) == 4
    assert model.training
    with pytest.raises(sl.InputError, match="no batches"):
        compute_loss(model, [])


def test_decoding_skips_padding_and_splits_sentences_with_no_download(tokenizer):
    ids = tokenizer("Cats sleep. Dogs run.").input_ids
    labels = torch.tensor([[*ids, -100, 0], [-100] * (len(ids) + 2)])
    assert decode_batch_labels(tokenizer, labels) == ["Cats sleep.\nDogs run.", ""]


def test_rouge_gives_the_published_figures():
    table = [
        ("the cat sat on the mat", "the cat is on the mat", 0.833333, 0.6, 0.833333, 0.755556),
        ("a b\nc d", "c d\na b", 1, 0.666667, 1, 0.888889),
        ("a b c d", "c d a b", 1, 0.666667, 0.5, 0.722222),
        ("Café, CATS!", "caf cat", 0.5, 0, 0.5, 0.333333),
        ("", "a", 0, 0, 0, 0),
    ]
    predictions, references, *columns = zip(*table, strict=True)
    expected = dict(zip(["rouge1", "rouge2", "rougeLsum", "mean-rouge"], columns, strict=True))
    per_pair = {name: pytest.approx(list(column), abs=1e-6) for name, column in expected.items()}
    assert eval_rouge(predictions, references, reduce=False) == per_pair
    means = {name: np.mean(column) for name, column in expected.items()}
    assert eval_rouge(predictions, references) == pytest.approx(means, abs=1e-6)


def test_rouge_scores_other_scripts_and_refuses_bad_lists(capsys):
    assert eval_rouge(["привет мир"], ["Привет мир"], n_print=9)["mean-rouge"] == 1
    assert capsys.readouterr().out == "Reference: Привет мир\n\nPrediction: привет мир\n\n"
    for predictions, references in [([], []), (["a", "b"], ["a"])]:
        with pytest.raises(sl.InputError):
            eval_rouge(predictions, references)


def test_slurm_variables_are_read_in_order(monkeypatch):
    for name, value in {"PROCID": 5, "LOCALID": 1, "NTASKS": 8, "GPUS_ON_NODE": 4, "NNODES": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert read_slurm_env() == (5, 1, 8, 4, 2)
    monkeypatch.delenv("SLURM_NNODES")
    with pytest.raises(KeyError, match="SLURM_NNODES"):
        read_slurm_env()


def test_seeding_repeats_draws_stops_benchmarking_and_says_what_it_cannot_seed(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)

    def draws(*seed):
        seed_everything(*seed)
        return [random.random(), np.random.random(), torch.rand(1).item()]

    assert not set(draws(1)) & set(draws())
    assert draws() == draws(42)
    assert os.environ["PYTHONHASHSEED"] == "42"
    assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (True, False)
    assert capsys.readouterr().err.count("start Python with PYTHONHASHSEED") == sys.flags.hash_randomization
