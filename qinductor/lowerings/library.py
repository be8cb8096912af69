"""Library GEMMs as choices, each followed by one pass for the primitives that the library cannot do."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import _torch
from qinductor._torch import ir
from qinductor.hardware import Target
from qinductor.lowerings.buffers import scratch, view_in
from qinductor.lowerings.select import sealed
from qinductor.ops import fused

_INT_MM_FEWEST_ROWS = 17


def _matrix(dense: Tensor, rows: int, columns: int) -> Tensor:
    """``view``, at half the cost. A model of many small layers takes the time of its launches."""
    return _torch.reinterpret(dense, (rows, columns), (columns, 1))


def _as_extern_kernel(gemm: Callable[..., None]) -> Any:
    """Cached code calls a library GEMM by name, so it must exist even when no lowering runs."""

    def call(x: Tensor, w: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        n, k = w.shape
        if m := out.numel() // n:
            gemm(_matrix(x, m, k), w, *args, out=_matrix(out, m, n), **kwargs)
        return out

    return _torch.ExternKernelChoice(call, name=f"qinductor_{gemm.__name__}")


@_as_extern_kernel
def fp8_mm(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    *,
    fast_accum: bool,
    out: Tensor,
) -> None:
    (m, k), n = x.shape, w.shape[0]
    w, scales = _torch.reinterpret(w, (k, n), (1, k)), (_matrix(x_scales, m, 1), _matrix(w_scales, 1, n))
    _torch.scaled_mm(x, w, *scales, bias, out_dtype=out.dtype, use_fast_accum=fast_accum, out=out)


@_as_extern_kernel
def int8_mm(x: Tensor, w: Tensor, *, out: Tensor) -> None:
    if len(x) >= _INT_MM_FEWEST_ROWS:
        _torch.int_mm(x, w.t(), out=out)
    else:
        out.copy_(_torch.int_mm(F.pad(x, (0, 0, 0, 32 - len(x))), w.t())[: len(x)])


@_as_extern_kernel
def decoded_mm(x: Tensor, w: Tensor, *operands: Tensor, scaled: bool, out: Tensor) -> None:
    """The operands are the weight's scales if it is ``scaled``, then the bias if there is one."""
    weight = fused.decode(w, operands[0] if scaled else None, x.dtype).t()
    if len(operands) > scaled:
        torch.addmm(operands[-1], x, weight, out=out)
    else:
        torch.mm(x, weight, out=out)


def accepts(target: Target, codes: torch.dtype, n: int, k: int, output: torch.dtype) -> bool:
    """Whether a library multiplies codes by codes."""
    if codes == torch.int8:
        # The pass that follows has no matrix instruction, so it runs wherever Triton does.
        return target.triton is not None and n % 8 == 0 and k % 8 == 0
    if sys.platform == "win32":  # its torch is built without `_scaled_mm`'s scales for each row
        return False
    outputs = (torch.bfloat16, torch.float16) if target.sm == 90 else (torch.bfloat16,)
    return target.is_gpu and codes == target.fp8 and output in outputs and n % 16 == 0 and k % 16 == 0


class LibraryChoice(ir.ChoiceCaller):
    """A library's GEMM and the pass over its product, timed together against kernels with an epilogue.

    ``make_pass`` turns the buffer that holds the product into a template's choice.
    ``build`` compiles a GEMM that is not compiled yet.
    """

    def __init__(
        self,
        gemm: Any,
        inputs: Sequence[Any],
        make_pass: Callable | None = None,
        build: Callable | None = None,
    ) -> None:
        self._gemm, self._make_pass, self._build = gemm, make_pass, build
        self._pass = make_pass(scratch(gemm.layout)) if make_pass else None
        super().__init__(gemm.name, list(inputs), (self._pass or gemm).layout, description="library GEMM")

    def precompile(self) -> None:
        if self._build:
            self._build()
        if self._pass:
            self._pass.precompile()

    def benchmark(self, *buffers: Tensor, out: Tensor) -> float:
        by_name = dict(zip(_buffer_names(self), buffers, strict=True))
        operands = [view_in(by_name[node.get_name()], node) for node in self._gemm.input_nodes]
        gemm, kwargs = self._gemm.to_callable(), self._gemm.kwargs
        product, run_pass = out, None
        if self._pass:
            product = torch.empty_like(out, dtype=self._gemm.layout.dtype)
            _, *others = _buffer_names(self._pass)
            run_pass = self._pass.bmreq.make_run_fn(product, *map(by_name.__getitem__, others), out=out)

        def run() -> None:
            gemm(*operands, **kwargs, out=product)
            if run_pass:
                run_pass()

        return _torch.benchmarker.benchmark(run, device=out.device)

    def output_node(self) -> Any:
        product = self._gemm.output_node()
        if self._make_pass is None:
            return product
        return sealed(self._make_pass(ir.ExternKernel.realize_input(product)).output_node())

    def hash_key(self) -> str:
        return "-".join(choice.hash_key() for choice in (self._gemm, self._pass) if choice)

    def call_name(self) -> str:
        return self.name

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "extern", "kernel_call_name": self.name}


def _buffer_names(choice: Any) -> list[str]:
    """Views of one buffer reach a kernel as one argument."""
    return list(dict.fromkeys(node.get_name() for node in choice.input_nodes))
