"""The ops behind the public act-mul functions: ``act(a) * b``, as it is or quantized.

Each is one call of a fused op, which the backend puts in its place. Other backends treat the op as opaque,
and so never meet a fused op that they have not been prepared for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qinductor.ops import codes, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.recipe import Call

ACTIVATIONS = {"silu": prims.silu, "gelu": prims.gelu, "gelu_tanh": prims.gelu_tanh_precise}
MX_GROUP = 32

# "Even" scales: the largest magnitude lands in [3.5, 7), and from 6 on it saturates.
_MXFP4 = QuantSpec.filling(codes.FP4, divisor=3.5, floor=0.0, group=MX_GROUP, mantissa=0)
_SMALLEST_AMAX = 1e-10

FusedCall = tuple[Any, tuple[Any, ...]]

# For each op, a function of a site and the op's arguments that gives the fused op and its arguments.
EXPANSIONS: dict[Any, Callable[..., FusedCall]] = {}


def _op(schema: str) -> Callable[[Callable[..., FusedCall]], Any]:
    def register(expand: Callable[..., FusedCall]) -> Any:
        def definition(*args: Any) -> Any:
            fused_op, arguments = expand(0, *args)
            return fused_op(*arguments)

        name = expand.__name__
        op = torch.library.custom_op(f"qinductor::{name}", definition, mutates_args=(), schema=schema)
        op.register_fake(definition)
        overload = getattr(torch.ops.qinductor, name).default
        EXPANSIONS[overload] = expand
        return overload

    return register


@_op("(Tensor a, Tensor b, ScalarType dtype) -> Tensor")
def silu_mul(site: int, a: Tensor, b: Tensor, dtype: torch.dtype) -> FusedCall:
    """On matrices of ``dtype``. Rounds twice, as eager ``silu(a) * b`` does."""
    activated = Call(prims.rounded, (Call(prims.silu, (a,)),), {"mantissa": prims.MANTISSAS[dtype]})
    return fused.map_rows, (*recipes.encode(Call(prims.multiply, (activated, b))), dtype, [0, 1], site)


@_op("(Tensor a, Tensor b, str activation, ScalarType dtype, int group) -> (Tensor, Tensor)")
def act_mul_quantize(
    site: int, a: Tensor, b: Tensor, activation: str, dtype: torch.dtype, group: int
) -> FusedCall:
    """Nothing is rounded but the codes. FP4 means MXFP4."""
    floor = _SMALLEST_AMAX / codes.largest_code(dtype)
    spec = _MXFP4 if dtype == codes.FP4 else QuantSpec.filling(dtype, group=group, floor=floor)
    product = Call(prims.multiply, (Call(ACTIVATIONS[activation], (a,)), b))
    return fused.quantize, (*recipes.encode(product), dtype, site, spec.text)
