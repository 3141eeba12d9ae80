"""The collator's layouts: few shapes, the model's own loss and gradients, and nothing that would wait."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import tiny_models
import torch
from gpu_path import flash, lengths
from hypothesis import given
from hypothesis import strategies as st
from tiny_chat import counting, examples, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_encoders import ENCODERS, config_of, documents, tokenizer_of
from tiny_jobs import JOBS, build
from tiny_tasks import losses_of, translation
from torch._subclasses import FakeTensorMode

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.batching.batch import Batch, input_side, micro_batches
from seqlab.batching.collate import FLAT, PADDED, Layout, collate
from seqlab.models import attention
from seqlab.models.families import FAMILIES
from seqlab.models.weights import _copy
from seqlab.training.objective import Objective
from seqlab.training.passes import weighted_losses
from seqlab.training.probes import gpu_layouts, low_memory_loss_is_exact

CPU = torch.device("cpu")
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma3_text": {"sliding_window": 5, "final_logit_softcapping": 0.2},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 4.0},
    "cohere2": {"logit_scale": 4.0, "sliding_window": 5},
    "gemma2": {"final_logit_softcapping": 0.2, "sliding_window": 5},
    "gpt2": {},
    "bloom": {},
}
ENCODER_DECODERS = [*tiny_models.FAMILIES, *tiny_models.SUMMARY_FAMILIES]


def task_of(family, tiny_folder, **options):
    if family in DECODERS:
        model = tiny_model(tiny_tokenizer(), family, initializer_range=0.2, **DECODERS[family])
        return tiny_chat_task(counting(7), model=model, max_length=96, **options)
    if family in ENCODERS:
        config = config_of(family, initializer_range=0.2)
        return sl.MaskedLM(config, documents(4, most_sentences=3), tokenizer=tokenizer_of(family), **options)
    pairs = [*tiny_models.PAIRS[:5], ("a <pad> b", "c <pad> d")]
    if family in tiny_models.FAMILIES:
        return translation(tiny_folder(family), family, pairs=pairs)
    return sl.Summarization(tiny_folder(family), pairs[:5])


def first_update(task):
    return next(task.updates(batch_tokens=4096, seed=0, epoch=0))


def own_losses(task, batch):
    """Each row's summed loss from the model's own forward pass, with no padding and no neighbour."""

    def summed(inputs):
        return task.model(**inputs).loss * (inputs["labels"] != NO_LOSS).sum()

    if isinstance(task, sl.Chat):
        alone = {
            line: summed({"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])})
            for line, (ids, labels) in examples(task).items()
        }
        return torch.stack([sum(alone[line] for line in batch.lines_in(row)) for row in range(len(batch))])
    return torch.stack([summed(batch.take(np.array([row])).tensors()) for row in range(len(batch))])


def gradients(model, loss):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in (*ENCODER_DECODERS, *ENCODERS, *DECODERS)] + [("llama", {"pack": False})],
)
def test_every_layout_gives_the_models_own_loss_and_gradients(gpu_path, tiny_folder, family, options):
    task = task_of(family, tiny_folder, **options)
    batch, entry = first_update(task), FAMILIES.get(task.model.config.model_type)
    assert low_memory_loss_is_exact(task, batch)
    layouts = gpu_layouts(task, batch, CPU, "bf16")
    assert [each.name for each in layouts] == [FLAT] * bool(entry and entry.positions) + [PADDED]
    own = own_losses(task, batch)
    expected = gradients(task.model, own.sum())
    for layout in (Layout(), *layouts):
        loss = losses_of(Objective(task).eval(), batch, layout)["token"]
        torch.testing.assert_close(loss.by_row[: len(batch)], own.detach(), rtol=1e-4, atol=1e-4)
        assert not loss.by_row[len(batch) :].any()
        assert (gradients(task.model, loss.total) - expected).norm() < 2e-4 * expected.norm()


def test_every_family_with_a_flat_layout_or_scaled_logits_is_tested_above():
    claiming = {
        name for name, each in FAMILIES.items() if each.positions or each.logit_factor or each.logit_divisor
    }
    assert claiming <= {*DECODERS, *ENCODERS, "m2m_100"}


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=70), st.integers(0, 1), st.sampled_from([PADDED, FLAT])
)
def test_a_layout_keeps_each_label_once_and_with_its_row(sizes, shift, name):
    sizes, random = np.array(sizes), np.random.default_rng(len(sizes))
    ids = 1 + np.arange(len(sizes) * sizes.max()).reshape(len(sizes), -1)
    columns = np.arange(sizes.max())
    labels = np.where(
        (shift <= columns) & (columns < sizes[:, None]) & (random.random(ids.shape) < 0.3), ids, NO_LOSS
    )
    batch = Batch({"text": input_side(ids, sizes, labels=labels)}, np.arange(len(sizes)))
    laid = collate(batch, Layout(name=name, label_shift=shift, limits=(70,)))
    shifted = np.pad(laid.inputs["labels"][:, shift:], [(0, 0), (0, shift)], constant_values=NO_LOSS)
    found, owners = shifted.ravel()[laid.index["labelled"]], laid.index["owners"]
    assert found[found != NO_LOSS].tolist() == labels[labels != NO_LOSS].tolist()
    assert owners[found != NO_LOSS].tolist() == np.nonzero(labels != NO_LOSS)[0].tolist()
    assert owners.max() < laid.rows >= len(sizes)
    if name == FLAT:
        assert lengths(laid.index["source_edges"])[: len(sizes)] == sizes.tolist()
        assert laid.index["source_edges"][-1] == laid.inputs["input_ids"].size
    else:
        assert laid.inputs["input_ids"].shape[1] <= 70
    parts = micro_batches(batch, tokens=100, padded=False)
    assert max(part.tokens for part in parts) <= 100 and sum(map(len, parts)) == len(sizes)


def test_an_epoch_of_mafand_has_few_shapes_and_little_padding(data):
    languages = {"src_lang": "en", "tgt_lang": "yor"}
    pairs = sl.read_parallel(data / "translation/mafand-en-yor/train.json", **languages)
    task = sl.Translation("google-t5/t5-small", pairs, **languages)
    updates = list(task.updates(batch_tokens=4096, seed=0, epoch=0))
    for name in (PADDED, FLAT):
        laid = [collate(batch, Layout(name=name)) for batch in updates]
        places = sum(each.inputs["input_ids"].size + each.inputs["labels"].size for each in laid)
        assert len({each.shape for each in laid}) <= 64
        assert sum(batch.tokens for batch in updates) / places >= 0.75


CASES = [*((job, PADDED) for job in JOBS), ("chat", FLAT), ("nllb", FLAT), ("nllb", PADDED), ("bert", FLAT)]


def prepared(case, name, folders, tiny_folder, monkeypatch):
    task = build(case, folders, dropout=0.1) if case in JOBS else task_of(case, tiny_folder)
    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    batch = first_update(task)
    (layout,) = (each for each in gpu_layouts(task, batch, CPU, "bf16") if each.name == name)
    return task, list(task.counts(batch)), collate(batch, layout)


def one_pass(task, names, batch, device, **options):
    objective = Objective(task, smoothing=0.1, in_place=True, **options).train()
    with objective.prepared_for(batch):
        total, _ = weighted_losses(objective, names, batch, torch.ones(len(names), device=device))
        total.backward()
    assert task.model.get_input_embeddings().weight.grad is not None


def pass_on_meta(task, names, batch, monkeypatch):
    task.model = _copy(task.model.train(), lambda tensor: tensor.to("meta"), {})
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # this device has no autocast
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: ExitStack())
    one_pass(task, names, batch.to(torch.device("meta")), "meta")


@pytest.mark.parametrize(("case", "name"), CASES)
def test_a_pass_runs_on_tensors_that_have_no_values(
    case, name, folders, tiny_folder, monkeypatch, host_draws
):
    """Any wait for the device would raise. The flat layout calls torch's real FlashAttention operator."""
    task, names, batch = prepared(case, name, folders, tiny_folder, monkeypatch)
    real, mode = task.model, FakeTensorMode()
    task.model = _copy(real, mode.from_tensor, {})
    laid = batch.to(CPU).map(mode.from_tensor)
    with mode:
        one_pass(task, names, laid, CPU, precision="bf16")
    # transformers skips some of its waits on fake tensors, and none on meta ones.
    task.model = real
    pass_on_meta(task, names, batch, monkeypatch)


def test_the_exact_layout_does_wait_so_the_test_above_can_fail(folders, monkeypatch):
    task = build("translation", folders)
    with pytest.raises(RuntimeError, match="meta tensors"):
        pass_on_meta(task, ["token"], collate(first_update(task), Layout()), monkeypatch)


@pytest.mark.parametrize(("case", "name"), CASES)
def test_a_pass_compiles_as_one_graph(case, name, folders, tiny_folder, monkeypatch):
    task, names, batch = prepared(case, name, folders, tiny_folder, monkeypatch)
    monkeypatch.setattr(attention, "_flash", flash)
    objective, batch, graphs = Objective(task).eval(), batch.to(CPU), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    forward = partial(weighted_losses, objective, names, batch, torch.ones(len(names)))
    with objective.prepared_for(batch):
        totals = [run()[0] for run in (torch.compile(forward, fullgraph=True, backend=backend), forward)]
    assert len(graphs) == 1
    torch.testing.assert_close(*totals)
    torch.testing.assert_close(*(gradients(task.model, total) for total in totals))
