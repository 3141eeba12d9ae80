from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_chat import counting, examples, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_tasks import losses_of
from transformers import AutoTokenizer

import seqlab as sl
from seqlab.batching.packing import best_fit, plan_packed
from seqlab.models.isolation import isolating_arguments
from seqlab.training.objective import Objective

FAMILIES = [
    ("llama", "eager", {}),
    ("llama", "sdpa", {}),
    ("qwen3", "sdpa", {}),
    ("mistral", "sdpa", {"sliding_window": 5}),
    ("gemma2", "eager", {"sliding_window": 5}),
    ("phi3", "sdpa", {}),
    ("gpt2", "sdpa", {}),
]


def task_of(family, attention=None, options=None, **task_options):
    model = tiny_model(tiny_tokenizer(), family, attention, **options or {})
    return tiny_chat_task(model=model, max_length=96, **task_options)


def test_examples_stay_whole():
    assert best_fit(np.array([3, 5, 4]), 8).tolist() == [0, 0, 1]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(30, 50), st.integers(50, 200))
def test_a_plan_has_each_example_once_within_both_limits(lengths, width, budget):
    lengths = np.array(lengths)
    plan = plan_packed(lengths, width=width, batch_tokens=budget, seed=0, epoch=0)
    updates = [plan[number] for number in range(len(plan))]
    assert sorted(each for rows in updates for row in rows for each in row) == list(range(len(lengths)))
    sizes = [[lengths[row].sum() for row in rows] for rows in updates]
    assert max(map(max, sizes)) <= width and max(map(sum, sizes)) <= budget


def test_batches_are_a_function_of_seed_epoch_and_position():
    task = tiny_chat_task(counting(48), max_length=96)

    def lines(**options):
        updates = task.updates(**{"batch_tokens": 200, "seed": 0, "epoch": 0} | options)
        return [batch.sides["text"].notes["lines"].tolist() for batch in updates]

    assert lines()[2:] == lines(start=2) and lines(seed=1) != lines() != lines(epoch=1)
    assert examples(task) == examples(tiny_chat_task(counting(48), pack=False))


def test_alpaca_fills_its_rows(data):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    task = tiny_chat_task(data / "chat/alpaca.json", tokenizer=tokenizer, max_length=1024)
    updates = list(task.updates(batch_tokens=4096, seed=0, epoch=0))
    fill = sum(batch.tokens for batch in updates) / (1024 * sum(map(len, updates)))
    assert task.report.kept == 999 and fill >= 0.97 and task.report.fill == pytest.approx(fill)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda each: "-".join(each[:2]))
def test_packed_loss_and_gradients_are_those_of_each_example_alone(family):
    task = task_of(*family)
    model, [batch] = task.model, task.batches(batch_tokens=4096)
    assert len(batch["input_ids"]) < 6 and "attention_mask" not in batch

    def outcome(loss):
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    alone = 0
    for ids, labels in examples(task).values():
        own = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        alone += own * sum(label != -100 for label in labels)
    count = (batch["labels"] != -100).sum()
    expected = outcome(alone / count)
    torch.testing.assert_close(outcome(model(**batch).loss), expected, atol=1e-5, rtol=1e-4)
    [update] = task.updates(batch_tokens=4096, seed=0, epoch=0)
    trained = losses_of(Objective(task), update)["token"].total
    torch.testing.assert_close(outcome(trained / count), expected, atol=1e-5, rtol=1e-4)


def check_that_neighbours_are_blind(task):
    batch = next(task.batches(batch_tokens=4096))
    second = int((batch["position_ids"][0] == 0).nonzero()[1])
    before = task.model(**batch).logits
    batch["input_ids"][0, :second] = 7
    after = task.model(**batch).logits
    assert torch.equal(before[0, second:], after[0, second:]) and torch.equal(before[1:], after[1:])
    assert not torch.equal(before[0, :second], after[0, :second])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_changing_an_example_leaves_its_neighbours_alone(attention):
    check_that_neighbours_are_blind(task_of("llama", attention))


def test_flash_attention_is_told_every_edge():
    model = tiny_model(tiny_tokenizer())
    model.config._attn_implementation_internal = "flash_attention_2"
    arguments = isolating_arguments(model, torch.tensor([[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]))
    assert [end - start for start, end in pairwise(arguments["cu_seq_lens_q"].tolist())] == [3, 2, 4, 1]
    assert arguments["cu_seq_lens_k"].dtype == torch.int32 and arguments["max_length_q"] == 4


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_leaks_gets_padding(family, capsys):
    task = task_of(family)
    assert "Examples are padded, not packed" in capsys.readouterr().err
    [batch] = task.batches(batch_tokens=4096)
    assert len(batch["attention_mask"]) == 12 and task.model(**batch).loss.isfinite()


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(sl.InputError, match="left to right"):
        task_of("bert")
