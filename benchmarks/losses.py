"""seqlab's loss beside torch's `linear_cross_entropy`, forward and backward."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
from speed.clock import DEVICE, has_bf16, now, peak_bytes
from torch.nn import functional

from seqlab.losses.lm_head import loss_from_hidden

SHAPES = {"t5-small": (1024, 512, 32_128), "NLLB-600M": (512, 1024, 256_206)}  # labels, width, vocabulary
SIDES = ("seqlab", "torch, chunked", "torch, whole logits")


def measure(side: str, labels: int, width: int, vocabulary: int) -> str:
    torch.manual_seed(0)
    labels *= 4 if DEVICE.type == "cuda" else 1
    hidden = torch.randn(labels, width, device=DEVICE, requires_grad=True)
    weight = torch.empty(vocabulary, width, device=DEVICE).normal_(std=0.02).requires_grad_()
    targets, times, before = torch.randint(vocabulary, (labels,), device=DEVICE), [], peak_bytes()
    for _ in range(3):
        weight.grad, started = None, now()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=has_bf16()):
            if side == "seqlab":
                loss = loss_from_hidden(hidden[None], weight, None, targets[None]).total
            else:
                options = torch.nn.LinearCrossEntropyOptions() if "chunked" in side else None
                loss = functional.linear_cross_entropy(
                    hidden, weight, targets, reduction="sum", options=options
                )
        loss.backward()
        times.append(now() - started)
    return f"{median(times):7.3f} s {(peak_bytes() - before) / 1e9:5.2f} GB  loss {loss.item() / labels:.4f}"


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        for side in SIDES if hasattr(functional, "linear_cross_entropy") else SIDES[:1]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{name:10} {side:20} {process.submit(measure, side, *shape).result()}", flush=True)
