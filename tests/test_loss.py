import numpy as np
import pytest
import torch
import transformers as hf
from tiny_chat import counting, tiny_chat_task
from tiny_models import FAMILIES
from tiny_tasks import TwoLosses, losses_of, sgd, translation, weights
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import seqlab as sl
from seqlab.losses import lm_head
from seqlab.losses.cross_entropy import loss_from_logits
from seqlab.models.cpu_kernels import FastDropout
from seqlab.training.objective import Objective
from seqlab.training.probes import low_memory_loss_is_exact

ONE_PLAIN_STEP = {"steps": 1, "lr": 1.0, "schedule": "constant", "optimizer": sgd, "clip_norm": None}
ONE_PLAIN_STEP |= {"precision": "fp32"}


def first_update(task):
    return next(task.updates(batch_tokens=10_000, seed=0, epoch=0))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def own_loss(task, inputs, smoothing):
    """The loss from the labels alone: the model derives its own decoder inputs."""
    outputs = task.model(**{name: value for name, value in inputs.items() if name != "decoder_input_ids"})
    if not smoothing:
        return outputs.loss
    logits = outputs.logits.transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, inputs["labels"], label_smoothing=smoothing)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_fast_loss_and_gradients_are_the_models_own(tiny_folder, family, smoothing, monkeypatch):
    monkeypatch.setattr(lm_head, "_NARROWEST_SLICE", 9)
    task = translation(tiny_folder(family), family, pairs=[("Hello", "Ẹ káàárọ̀"), ("a b c", "ɓa " * 40)])
    batch = first_update(task)
    assert low_memory_loss_is_exact(task, batch)
    inputs, count = batch.tensors(), int(task.counts(batch)["token"].sum())
    own = own_loss(task, inputs, smoothing)
    expected = gradients(task.model, own)
    for low_memory in (True, False):
        objective = Objective(task, smoothing=smoothing, low_memory=low_memory).train()
        task.model.eval()  # layer drop is random
        loss = losses_of(objective, batch)["token"].total / count
        torch.testing.assert_close(loss, own)
        torch.testing.assert_close(gradients(task.model, loss), expected, rtol=1e-4, atol=1e-5)


def test_real_t5_has_its_own_loss_and_gradients():
    task = sl.Translation(
        "google-t5/t5-small", [("Thank you", "Ẹ ṣé"), ("Hi", "Báwo ni o")], src_lang="en", tgt_lang="yo"
    )
    batch = first_update(task)
    own = own_loss(task, batch.tensors(), 0.0)
    fast = losses_of(Objective(task).eval(), batch)["token"].total / task.counts(batch)["token"].sum()
    torch.testing.assert_close(fast, own)
    torch.testing.assert_close(gradients(task.model, fast), gradients(task.model, own), rtol=1e-3, atol=1e-4)


def test_under_bf16_the_gradients_differ_only_by_rounding(tiny_folder):
    task = translation(tiny_folder("bart"), "bart")
    batch = first_update(task)
    with torch.autocast("cpu", torch.bfloat16):
        own = own_loss(task, batch.tensors(), 0.0)
        fast = losses_of(Objective(task).eval(), batch)["token"].total / task.counts(batch)["token"].sum()
    ours, theirs = (
        torch.cat([*map(torch.flatten, gradients(task.model, each).values())]) for each in (fast, own)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def assert_takes_the_models_own_step(task, folder, **options):
    inputs, before = first_update(task).tensors(), weights(task.model)
    loss = task.model(**inputs).loss
    expected = gradients(task.model, loss)
    run = sl.train(task, folder, batch_tokens=10_000, **ONE_PLAIN_STEP, **options)
    moved = {name: before[name] - after for name, after in weights(task.model).items() if name in expected}
    torch.testing.assert_close(moved, expected, rtol=1e-3, atol=1e-5)
    assert run.history["loss"][0] == pytest.approx(loss.item(), rel=1e-5)
    return run


@pytest.mark.parametrize("options", [{"micro_batch_tokens": 1}, {}, {"gradient_checkpointing": True}])
def test_an_update_is_the_same_however_it_is_split(tiny_folder, tmp_path, options):
    task = translation(tiny_folder("t5"), pairs=[("a", "a"), ("b", "a b c d e f g h i")])
    assert_takes_the_models_own_step(task, tmp_path, **options)
    assert not any(getattr(module, "gradient_checkpointing", False) for module in task.model.modules())


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_several_losses_each_have_their_own_count(tiny_folder, tmp_path, micro_batch_tokens):
    task = TwoLosses(translation(tiny_folder("t5")).tokenizer)
    row = assert_takes_the_models_own_step(
        task, tmp_path, micro_batch_tokens=micro_batch_tokens
    ).history.iloc[0]
    assert row["loss"] == pytest.approx(row["loss_token"] + row["loss_next"])
    assert row["loss_token"] == pytest.approx((12 * row["loss_long"] + 3 * row["loss_short"]) / 15)
    assert row["accuracy_next"] in (0, 0.25, 0.5, 0.75, 1)


def test_a_model_that_changes_its_logits_gets_its_own_loss_and_a_notice(tiny_folder, tmp_path, capsys):
    task = translation(tiny_folder("t5"))
    task.model.lm_head.register_forward_hook(lambda layer, inputs, logits: torch.tanh(logits))
    assert_takes_the_models_own_step(task, tmp_path)
    assert "own loss, which is slower" in capsys.readouterr().err


def test_the_output_layer_forms_no_logits(tiny_folder, tmp_path):
    task, sizes = translation(tiny_folder("t5")), []
    task.model.lm_head.register_forward_hook(lambda layer, inputs, logits: sizes.append(logits.numel()))
    sl.train(task, tmp_path, steps=3)
    assert len(sizes) > 3
    assert np.count_nonzero(sizes) == 1  # the comparison at the start


def test_fast_dropout_has_the_rate_scale_and_gradient_of_dropout():
    values = torch.ones(200_001, requires_grad=True)
    with FastDropout(np.random.SeedSequence(0)):
        first, second = (torch.nn.functional.dropout(values, 0.2) for _ in range(2))
        assert torch.nn.Dropout(0.2).eval()(values) is values
    first.sum().backward()
    assert set(first.tolist()) == {0, 1.25}
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.04, abs=0.003)
    assert torch.equal(values.grad, first)


@pytest.mark.parametrize("causal", [False, True])
def test_short_bf16_attention_is_torchs_own_but_for_rounding(causal):
    states = torch.randn(3, 2, 4, 37, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    options = {"is_causal": True} if causal else {"attn_mask": torch.arange(37).expand(37, 37) % 5 > 0}
    expected = torch.nn.functional.scaled_dot_product_attention(*states, **options)
    with FastDropout(np.random.SeedSequence(0)):
        found = torch.nn.functional.scaled_dot_product_attention(*states.bfloat16(), **options)
    assert "Flash" not in found.grad_fn.name()
    slopes = [torch.autograd.grad(each.float().square().sum(), states)[0] for each in (found, expected)]
    for ours, theirs in ((found, expected), slopes):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def output_layer(positions=12, width=8, vocabulary=50):
    chance = torch.Generator().manual_seed(0)
    shapes = (1, positions, width), (vocabulary, width), (vocabulary,)
    tensors = [torch.randn(shape, generator=chance, requires_grad=True) for shape in shapes]
    return tensors, torch.randint(vocabulary, (1, positions), generator=chance)


def plain_gradients(tensors, labels, smoothing=0.0):
    loss = loss_from_logits(torch.nn.functional.linear(*tensors), labels, smoothing)
    return torch.autograd.grad(loss.total, tensors)


@pytest.fixture
def narrow_slices(monkeypatch):
    monkeypatch.setattr(lm_head, "_NARROWEST_SLICE", 2)
    monkeypatch.setattr(lm_head, "_KEPT_BYTES", 0)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_slices_with_no_room_to_be_kept_are_computed_again(narrow_slices, monkeypatch, smoothing):
    (tensors, labels), score, calls = output_layer(), lm_head._score, []
    monkeypatch.setattr(lm_head, "_score", lambda *given: calls.append(1) or score(*given))
    total = lm_head.loss_from_hidden(*tensors, labels, smoothing).total
    slices = len(calls)
    found = torch.autograd.grad(total, tensors)
    assert 1 < slices < len(calls) < 2 * slices
    torch.testing.assert_close(found, plain_gradients(tensors, labels, smoothing))


def test_the_tables_gradient_adds_up_over_passes_in_one_block_of_memory(narrow_slices):
    (tensors, labels), kept, places = output_layer(), lm_head.TableGradient(), set()
    table, once = tensors[1], plain_gradients(tensors, labels)[1]
    for passes in (2, 1):
        table.grad = None
        for _ in range(passes):
            lm_head.loss_from_hidden(*tensors, labels, gradient=kept).total.backward()
        torch.testing.assert_close(table.grad, passes * once)
        places.add(table.grad.data_ptr())
    assert len(places) == 1


def test_labels_that_are_all_but_certain_keep_their_small_gradient_in_bf16(narrow_slices):
    table, labels = torch.eye(16).requires_grad_(), torch.arange(16)[None]
    tensors = [(10 * torch.eye(16)[None]).requires_grad_(), table, torch.zeros(16, requires_grad=True)]
    with torch.autocast("cpu", torch.bfloat16):
        total = lm_head.loss_from_hidden(*tensors, labels).total
    found, expected = torch.autograd.grad(total, table)[0], plain_gradients(tensors, labels)[1]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_a_pass_without_labels_adds_nothing(narrow_slices):
    tensors, labels = output_layer()
    loss = lm_head.loss_from_hidden(*tensors, torch.full_like(labels, -100))
    assert loss.total == loss.correct == 0
    assert not any(each.any() for each in torch.autograd.grad(loss.total, tensors))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(("scale", "cap"), [(0.25, None), (1.0, 2.0), (3.0, 5.0)])
def test_scaled_and_capped_logits_at_listed_positions(narrow_slices, smoothing, scale, cap):
    tensors, labels = output_layer()
    labels[0, ::3] = -100
    logits = torch.nn.functional.linear(*tensors) * scale
    plain = loss_from_logits(cap * torch.tanh(logits / cap) if cap else logits, labels, smoothing)
    index = lm_head.LabelIndex(torch.arange(1, 12), torch.zeros(11, dtype=torch.long), rows=1)
    fast = lm_head.loss_from_hidden(*tensors, labels, smoothing, scale=scale, cap=cap, index=index)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each.total, tensors) for each in (fast, plain)))


def test_a_cap_that_new_weights_do_not_reach_is_still_found(capsys):
    task = tiny_chat_task()
    task.model.lm_head.register_forward_hook(lambda layer, inputs, logits: 30 * torch.tanh(logits / 30))
    assert not low_memory_loss_is_exact(task, first_update(task))
    assert "with large logits" in capsys.readouterr().err


def test_a_model_whose_attention_has_no_fp32_is_checked_and_validated_in_16_bits(tmp_path):
    def like_flash(module, query, key, value, *rest, **options):
        assert value.dtype != torch.float32
        return sdpa_attention_forward(module, query, key, value, None)

    hf.AttentionInterface.register("like_flash", like_flash)
    task = tiny_chat_task(valid=counting(3), pack=False, scored_rows=0)
    task.model.config._attn_implementation = "like_flash"
    assert len(sl.train(task, tmp_path, steps=1, precision="bf16").validation) == 2
