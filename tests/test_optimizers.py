import pytest
import torch
from tiny_tasks import assert_same_weights, interrupt_at, sgd, translation, weights

import seqlab as sl
from seqlab.training.optimizers import rms

ENCODER, DECODER = (f"{side}.block.0.layer.0.SelfAttention.v.weight" for side in ("encoder", "decoder"))
NORM = "decoder.final_layer_norm.weight"


@pytest.fixture
def task(tiny_folder):
    return translation(tiny_folder("t5"))


def first_step(task, folder, **options):
    """The largest change in each tensor. Adam's first step moves a weight by exactly its rate."""
    before = weights(task.model)
    sl.train(task, folder, steps=1, schedule="constant", precision="fp32", **options)
    return {name: float((after - before[name]).abs().max()) for name, after in weights(task.model).items()}


def test_a_large_embedding_table_gets_a_rate_to_match(task, tmp_path):
    typical = torch.tensor([rms(each) for each in task.model.parameters() if each.ndim > 1]).quantile(0.5)
    task.model.shared.weight.data *= 50 * typical / rms(task.model.shared.weight)
    moved = first_step(task, tmp_path, lr=1e-3)
    assert moved["shared.weight"] == pytest.approx(0.05, rel=0.05)
    assert moved[ENCODER] == pytest.approx(1e-3, rel=0.01)


def test_small_embeddings_and_a_user_who_says_no_get_the_plain_rate(task, tiny_folder, tmp_path):
    bart = first_step(translation(tiny_folder("bart"), "bart"), tmp_path / "bart", lr=1e-3)
    plain = first_step(task, tmp_path / "t5", lr=1e-3, scale_embeddings=False)
    assert [bart["model.shared.weight"], plain["shared.weight"]] == pytest.approx([1e-3] * 2, rel=0.01)


def test_groups_by_pattern_and_by_attribute_get_their_own_rate(task, tmp_path):
    task.model.get_parameter(NORM)._optim = {"lr": 5e-3}
    task.model.get_parameter(ENCODER)._optim = {"lr": 7e-3}  # a pattern outranks it
    moved = first_step(
        task, tmp_path, lr=1e-3, groups={"encoder.block.*": {"lr": 1e-4}, "shared.*": {"lr": 0}}
    )
    assert [moved[name] for name in (ENCODER, DECODER, NORM)] == pytest.approx([1e-4, 1e-3, 5e-3], rel=0.01)
    assert moved["shared.weight"] == 0


def test_slowing_the_encoder_leaves_the_table_that_it_shares_with_the_decoder(task, tmp_path):
    moved = first_step(task, tmp_path, lr=1e-3, groups={"encoder.*": {"lr": 1e-5}})
    assert moved["shared.weight"] > 1e-3


def test_a_users_optimizer_keeps_its_own_decay(task, tmp_path):
    made = []

    def factory(groups, lr):
        made.append(torch.optim.AdamW(groups, lr=lr, weight_decay=0.25))
        return made[0]

    first_step(task, tmp_path, optimizer=factory)
    assert {group["weight_decay"] for group in made[0].param_groups} == {0.25}


def test_groups_get_their_own_decay(task, tmp_path):
    for parameter in task.model.parameters():
        parameter.register_hook(lambda gradient: gradient * 0)
    task.model.get_parameter(DECODER)._optim = {"weight_decay": 0.0}
    before = weights(task.model)
    first_step(task, tmp_path, lr=0.1, weight_decay=0.1, groups={"encoder.block.*": {"weight_decay": 0.5}})
    kept = {name: float(after.norm() / before[name].norm()) for name, after in weights(task.model).items()}
    names = [ENCODER, DECODER, DECODER.replace(".v.", ".k."), NORM, "shared.weight"]
    assert [kept[name] for name in names] == pytest.approx([0.95, 1, 0.99, 1, 0.99])


def test_rms_adamw_moves_each_tensor_by_a_share_of_its_size(task, tmp_path):
    sizes = {name: rms(each) for name, each in task.model.named_parameters()}
    moved = first_step(task, tmp_path, optimizer="rms-adamw", lr=0.01)
    for name in (ENCODER, NORM, "shared.weight"):
        assert moved[name] == pytest.approx(0.01 * sizes[name], rel=0.01)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "rms-adamw", sgd, torch.optim.RMSprop])
def test_every_optimizer_learns_and_resumes_exactly(task, tmp_path, optimizer):
    options = {
        "steps": 8,
        "optimizer": optimizer,
        "batch_tokens": 10_000,
        "schedule": lambda step: 3e-3 / (1 + step),
    }
    unbroken = sl.train(task, tmp_path / "unbroken", **options)
    expected = weights(task.model)
    sl.train(task, tmp_path / "broken", progress=interrupt_at(3), **options)
    sl.train(task, tmp_path / "broken", **options)
    assert_same_weights(weights(task.model), expected)
    assert unbroken.history["loss"].iloc[-1] < unbroken.history["loss"].iloc[0]
    assert unbroken.history["lr"].tolist() == [3e-3 / (1 + step) for step in range(8)]


def test_a_schedule_object_brings_its_length(task, tmp_path):
    curve = sl.schedule("wsd", lr=1e-3, warmup=0.2, steps=5)
    assert sl.train(task, tmp_path, schedule=curve).history["lr"].tolist() == [
        curve(step) for step in range(5)
    ]
