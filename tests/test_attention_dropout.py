import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from seqlab.models.cpu_kernels import FastDropout


def inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, 3, 6, 6, generator=generator, dtype=dtype, requires_grad=True) for _ in range(4)]


@pytest.mark.parametrize("kind", ["none", "causal", "padding", "bias", "unscaled"])
def test_attention_and_its_gradients_equal_torchs_when_nothing_is_dropped(kind):
    *parts, bias = inputs(torch.float64)  # how float32 rounds depends on the processor
    options = {
        "none": {},
        "causal": {"is_causal": True},
        "padding": {"attn_mask": torch.arange(6) < torch.tensor([6, 2]).view(2, 1, 1, 1)},
        "bias": {"attn_mask": bias},
        "unscaled": {"scale": 1.0},
    }[kind]
    leaves = parts + [bias] * (kind == "bias")
    expected = attend(*parts, **options)
    with FastDropout(np.random.SeedSequence(0)):
        found = attend(*parts, dropout_p=1e-9, **options)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected))
    )


def test_attention_weights_are_dropped_at_the_rate_asked():
    zeros, identity = torch.zeros(8, 4, 50, 50), torch.eye(50).expand(8, 4, 50, 50)
    with FastDropout(np.random.SeedSequence(0)):
        weights = attend(zeros, zeros, identity, dropout_p=0.2)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 50 / 0.8])
    assert (weights == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_wholly_masked_row_stays_finite_in_bf16(hidden):
    parts = [each.bfloat16() for each in inputs()[:3]]
    with FastDropout(np.random.SeedSequence(0)):
        assert attend(*parts, torch.full((6, 6), hidden), 0.1).isfinite().all()
