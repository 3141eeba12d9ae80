"""The faster layers give the model's own loss and gradients, as nearly as bf16 does."""

import pytest
import torch
from tiny_chat import WORDS, tiny_model, tiny_tokenizer

import seqlab as sl
from seqlab.batching.collate import Layout, collate
from seqlab.models import cpu_llama
from seqlab.models.families import FAMILIES
from seqlab.training.objective import Objective


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each.has_llama_layers])
def test_the_error_is_that_of_bf16(family, checkpointing, monkeypatch):
    tokenizer, calls, attend = tiny_tokenizer(), [], cpu_llama._attend
    window = {"sliding_window": 5} if family == "mistral" else {}
    model = tiny_model(tokenizer, family, "sdpa", initializer_range=0.15, **window).train()
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data.uniform_(0.5, 1.5)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    texts = [" ".join(WORDS[:count] * 2) for count in range(1, 13)]
    task = sl.CausalLM(model, texts, tokenizer=tokenizer, max_length=24, extend=False)
    batch = collate(next(task.updates(batch_tokens=4096, seed=0, epoch=0)), Layout()).to(model.device)
    monkeypatch.setattr(cpu_llama, "_MOST_KEYS_FOR_PLAIN_PRODUCTS", 16)
    monkeypatch.setattr(cpu_llama, "_attend", lambda *given: calls.append(1) or attend(*given))

    def gradient(precision, shortcuts):
        objective = Objective(task, precision=precision)
        objective.cpu_shortcuts = shortcuts
        with objective.prepared_for(batch):
            loss = objective(batch)["token"].total
            return [loss, *(each.to_dense() for each in torch.autograd.grad(loss, model.parameters()))]

    exact, plain = gradient("fp32", False), gradient("bf16", False)
    for wanted, found in zip(exact, gradient("fp32", True), strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()
    assert not calls
    fast = gradient("bf16", True)
    assert calls and not any("forward" in vars(module) for module in model.modules())
    for wanted, usual, found in zip(exact, plain, fast, strict=True):
        assert (found - wanted).norm() <= 2 * (usual - wanted).norm() + 1e-3 * wanted.norm()
