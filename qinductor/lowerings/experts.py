"""Lower ``grouped_mm``."""

from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch, hardware
from qinductor.lowerings import choices, verify
from qinductor.lowerings.buffers import contiguous_layout, dense, hint, view_in
from qinductor.lowerings.select import lowering, select, triton_choice
from qinductor.ops import experts, fused
from qinductor.ops.packing import Packing
from qinductor.templates import gemm


@lowering(experts.grouped_mm)
def grouped_mm(*args: Any) -> Any:
    call = dict(zip((p.name for p in _torch.parameters_of(experts.grouped_mm)), args, strict=True))
    settings = {name: call.pop(name) for name in ("count", "dtype", "fast_accum", "site", "packing")}
    count, dtype, fast_accum, site, packing = settings.values()
    given = {name: dense(x) for name, x in call.items() if x is not None}
    (m, n), k, codes = _torch.traced_sizes(), int(given["x"].get_size()[1]), given["x"].get_dtype()
    layout = contiguous_layout(given["x"].get_device(), dtype, [m, n])
    target, blocks = hardware.target_of(layout.device), "w_blocks" in given and not packing
    promoted = codes.itemsize == 1 and fused.promotes_sums(codes, fast_accum)
    each = -(-hint(m) // count) if "ends" in given else 1
    problem = gemm.Problem(
        each, int(n), k, dtype, promoted or blocks, 0, codes.itemsize, blocks, bool(packing)
    )
    offered = {
        str(config): triton_choice(
            config.template,
            [*given.values()],
            layout,
            mutated=0,
            tma=False,
            call_sizes=[m, count if "ends" in given else m],
            GIVEN=tuple(name.upper() for name in given),
            N=int(n),
            K=k,
            COUNT=count,
            PADDED_COUNT=1 << (count - 1).bit_length(),
            ACC_TYPE="tl.int32" if codes == torch.int8 else "tl.float32",
            FAST_ACCUM=blocks or not promoted,
            WEIGHT_ONLY=codes.itemsize > 1,
            PACKING=repr(astuple(Packing.parse(packing))) if packing else None,
            RECIPE="'None'",
            PTX=bool(target.sm),
            **config.constants(),
        )
        for config in gemm.grouped_candidates(target, problem)
    }

    def compare(value: verify.Values, out: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [out], [experts.grouped_mm(**{name: value(given.get(name)) for name in call}, **settings)]

    routing = {"ends": hint(m), "experts": count - 1, "rows": hint(given["x"].get_size()[0]) - 1}
    examples = {at: partial(_rising_to, routing[name]) for at, name in enumerate(given) if name in routing}
    oracle = verify.Oracle(compare, [*map(given.get, ("x_scales", "w_scales", "w_blocks"))])
    variant = f"{fast_accum} {packing} {[*given]}"
    output, winner = select("grouped_mm", variant, offered, [*given.values()], layout, oracle, examples)
    choices.record(site, "grouped_mm", "", layout.size, winner + ", weight-only" * (codes.itemsize > 1))
    return output


def _rising_to(last: int, node: Any) -> Tensor:
    """A routing for the autotuner. As in real ones, about half of the groups are longer than the mean."""
    buffer = _torch.example_tensor(node)
    numbers = view_in(buffer, node)
    places = torch.arange(1, len(numbers) + 1)
    numbers.copy_((places * last // len(numbers) - (len(numbers) - places) % 2).clamp(min=0))
    return buffer
