"""Enter an op of your own in the race for qinductor's INT8 GEMM.

    python examples/registered_op.py

The op here is plain PyTorch, so it runs anywhere and seldom wins. An op that a C++ or CUDA extension
defines with TORCH_LIBRARY is registered in the same way, as `torch.ops.your_library.your_op`.
"""

from typing import Any

import torch
from torch import Tensor

import qinductor


# It declares only those arguments of qinductor::scaled_mm that it reads, under the same names.
@torch.library.custom_op("example::int8_linear", mutates_args=())
def int8_linear(x: Tensor, w: Tensor, operands: list[Tensor], dtype: torch.dtype) -> Tensor:
    x_scales, w_scales, bias = operands
    return (x.float() @ w.float().T * x_scales * w_scales + bias).to(dtype)


@int8_linear.register_fake
def _(x: Tensor, w: Tensor, operands: list[Tensor], dtype: torch.dtype) -> Tensor:
    return x.new_empty([*x.shape[:-1], w.shape[0]], dtype=dtype)


def accepts(call: Any) -> bool | str:
    if call.x.dtype != torch.int8:
        return "it multiplies INT8 codes"
    # The recipe is the GEMM's epilogue. In this one t0 is the product, and the others are `operands`.
    return call.recipe == "rescale(t0, t1, t2, t3)" or "it has a bias and no other epilogue"


def register() -> Any:
    return qinductor.register_candidate("scaled_mm", int8_linear, accepts)


if __name__ == "__main__":
    register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = torch.nn.Linear(1024, 1024, device=device), torch.randn(64, 1024, device=device)
    with torch.no_grad():
        torch.compile(layer, backend="qinductor", options={"scheme": "int8"})(x)
    print(qinductor.report())
