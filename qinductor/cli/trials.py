"""What ``qinductor doctor --check`` runs: small models, on kernels that are checked, beside float."""

import copy
import textwrap
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qinductor import hardware, reporting
from qinductor.autotune import timer
from qinductor.backend import backend
from qinductor.inplace import quantize_
from qinductor.ops import check

# Against the same weights in float. FP8 leaves 25, and a wrong kernel about none.
_LEAST_DECIBELS = 18


class Block(nn.Module):
    """A block of a diffusion transformer, without the residual stream that would hide its errors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, -1, 128)).unbind(2)
        q, k = (F.rms_norm(heads, (128,)) for heads in (q, k))
        attention = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        gate, up = self.up(F.layer_norm(x, x.shape[-1:])).chunk(2, -1)
        return self.out(attention.transpose(1, 2).flatten(2)) + self.down(F.silu(gate) * up)


def _cases(device: torch.device) -> Iterator[tuple[str, nn.Module, tuple[int, ...], dict[str, Any]]]:
    target = hardware.target_of(device)
    width, tokens = (2048, 4000) if target.is_gpu else (128, 40)
    block, shape = Block(width).to(device, torch.bfloat16), (1, tokens, width)
    yield "int8", block, shape, {"scheme": "int8"}
    if not target.is_gpu:
        return
    if target.fp8:
        yield "fp8", block, shape, {"scheme": "fp8"}
    yield "int8 attention", block, shape, {"attention": "int8"}
    yield "one token", block, (1, 1, width), {}
    for scheme in ("asym_w4a8_int8", "nvfp4"):
        yield scheme, quantize_(copy.deepcopy(block), scheme=scheme), shape, {}
    convolution = nn.Sequential(nn.SiLU(), nn.Conv2d(256, 256, 3, padding=1)).to(device, torch.bfloat16)
    yield "convolution", convolution, (1, 256, 128, 128), {"conv": True}


def run(device: torch.device) -> bool:
    """Print a row for each case, and then the kernels. Returns whether all were right."""
    rows, details = [], list[str]()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", reporting.QinductorWarning)
        for name, model, shape, options in _cases(device):
            torch.compiler.reset()
            try:
                *times, fault = _try(model, torch.randn(shape, device=device).bfloat16(), options)
            except Exception as error:  # whatever this card's compiler or driver makes of a kernel
                times, fault = ["", ""], f"failed: {textwrap.shorten(repr(error), 300)}"
            rows.append([name, *times, fault or "right"])
            report = reporting.report()
            details += dict.fromkeys(f"{name}: {kernel.op} on {kernel.choice}" for kernel in report.kernels)
            details += (f"{name}: warning: {message}" for message in report.warnings)
    print(reporting.table([f"case on {device}", "eager, ms", "qinductor, ms", "result"], rows))
    print("", *details, sep="\n")
    return all(row[-1] == "right" for row in rows)


def _try(model: nn.Module, x: Tensor, options: dict[str, Any]) -> tuple[str, str, str | None]:
    options = {"check_kernels": True, "fx_graph_cache": False, "min_features": 0, **options}
    compiled = torch.compile(model, backend=backend, options=options)
    fault = check.fault([compiled(x)], [model(x)], _LEAST_DECIBELS)
    if any("is dropped" in message for message in reporting.report().warnings):
        fault = fault or "a kernel was dropped"
    eager, ours = (timer.milliseconds(partial(call, x), x.device) for call in (model, compiled))
    return f"{eager:.3f}", f"{ours:.3f}", fault
