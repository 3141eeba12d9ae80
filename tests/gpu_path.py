"""Stand-ins for the two things that only CUDA has, so that the rest of a GPU's path runs on a CPU."""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqlab.models import attention, precision
from seqlab.training import graphs

aten = torch.ops.aten
WAITS = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.equal.default,
    aten.masked_select.default,
}


def flash(query, key, value, query_edges, key_edges, most_queries, most_keys, dropout, causal, **options):
    """What torch documents of its variable-length FlashAttention, by dense masks and with no wait."""
    assert query_edges.dtype == key_edges.dtype == torch.int32 and query_edges.shape == key_edges.shape
    assert query.dtype == key.dtype == value.dtype and query.shape[-1] % 8 == 0
    rows, columns = torch.arange(len(query))[:, None], torch.arange(len(key))[None]
    row_owners = torch.bucketize(rows, query_edges, right=True)
    column_owners = torch.bucketize(columns, key_edges, right=True)
    mask = row_owners == column_owners
    mask = mask & (rows - query_edges[row_owners - 1] < most_queries)
    mask = mask & (columns - key_edges[column_owners - 1] < most_keys)
    if causal:
        mask = mask & (columns <= rows)
    if "window_size_left" in options:
        mask = mask & (rows - columns <= options["window_size_left"])
    states = (each.transpose(0, 1) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *states, mask, dropout, scale=options["scale"], enable_gqa=True
    ).transpose(0, 1)


def lengths(edges):
    return [end - start for start, end in pairwise(edges.tolist()) if end > start]


class _Tape(TorchDispatchMode):
    """Records operators with their very tensors, as a CUDA graph records kernels with their addresses."""

    def __init__(self):
        super().__init__()
        self.calls, self.changed = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in WAITS:
            raise RuntimeError(f"{operator} is not permitted while a stream is capturing")
        if operator._schema.is_mutable:
            for each in tree_leaves(args[:1]):
                self.changed.setdefault(id(each), (each, each.clone()))
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def undo(self):
        for tensor, before in reversed(self.changed.values()):
            if tensor.shape == before.shape:
                tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        TapeCapturer.replays += 1
        for operator, args, kwargs, result in self.calls:
            if not (operator.is_view or operator is aten._unsafe_view.default):
                again = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if torch.is_tensor(old) and old is not new:
                        old.data.copy_(new)


class TapeCapturer:
    """A replay runs no Python of the pass, reads and writes the memory of its capture, and draws anew."""

    captures = replays = 0

    def rehearse(self, work):
        with _Tape():
            work()

    def capture(self, work):
        TapeCapturer.captures += 1
        with torch.random.fork_rng(), _Tape() as tape:
            outputs = work()
        tape.undo()
        return tape.replay, outputs


def take_gpu_path(patch=setattr):
    patch(precision, "is_asynchronous", lambda device: True)
    patch(attention, "has_flash", lambda device, precision: True)
    patch(attention, "_flash", flash)
    patch(graphs, "Capturer", TapeCapturer)
    TapeCapturer.captures = TapeCapturer.replays = 0
