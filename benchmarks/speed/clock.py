"""What is measured of a run, and of the machine."""

import resource
import sys
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16() -> bool:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter()


@dataclass
class Clock:
    """Started with a call of so many `updates`, and told of the real tokens in each as it ends."""

    updates: int
    unsteady: int
    started: float = field(default_factory=now)
    tokens: list[Any] = field(default_factory=list)
    marks: list[float] = field(default_factory=list)

    def tick(self, tokens: Any, *, is_done: bool = False) -> None:
        """Only the two ends of the steady part wait for the device, unless the update `is_done`."""
        self.tokens.append(tokens)
        if len(self.tokens) in (self.unsteady, self.updates):
            self.marks.append(perf_counter() if is_done else now())

    def figures(self) -> dict[str, float]:
        (steady_from, steady_to), ended, tokens = self.marks, now(), [int(each) for each in self.tokens]
        return {
            "updates": len(tokens),
            "tokens": sum(tokens),
            "seconds": ended - self.started,
            "start": steady_from - self.started,
            "steady": sum(tokens[self.unsteady :]) / (steady_to - steady_from),
            "saving": ended - steady_to,
            "peak": peak_bytes(),
        }


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_bytes() -> int:
    """On the GPU if there is one, and else of the whole process."""
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_host_bytes()


def matmul_rate(dtype: torch.dtype, quick: bool) -> float:
    """Operations a second in a square product: the best of ten."""
    size = 128 if quick else 8192 if torch.cuda.is_available() else 1536
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=DEVICE)
    times = []
    for _ in range(10):
        started = now()
        torch.mm(left, right.T, out=product)
        times.append(now() - started)
    return 2 * size**3 / min(times)


def weights_by_role(model: torch.nn.Module) -> dict[str, int]:
    """How many weights of linear layers multiply each token of the "input", "target" and "labels"."""
    weights = dict.fromkeys(("input", "target", "labels"), 0)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            reads_source = any(part in name for part in ("EncDecAttention.", "encoder_attn."))
            if layer is model.get_output_embeddings() or name.startswith("cls."):
                role = "labels"
            elif "decoder" in name and not (reads_source and name.endswith((".k", ".v", "k_proj", "v_proj"))):
                role = "target"
            else:
                role = "input"
            weights[role] += layer.weight.numel()
    return weights
