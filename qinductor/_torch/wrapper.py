"""The Python code in which Inductor launches its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.wrapper import WrapperLine, pexpr
from torch._inductor.virtualized import V

from qinductor._torch.inductor import also_writes

__all__ = ["launched_between", "write_into"]


@dataclass
class _If(WrapperLine):
    condition: str

    def codegen(self, code: Any) -> None:
        code.writeline(f"if {self.condition}:")
        code.do_indent()


class _EndIf(WrapperLine):
    def codegen(self, code: Any) -> None:
        code.do_unindent()


@contextmanager
def launched_between(size: Any, above: int | None, up_to: int | None) -> Iterator[None]:
    """The templates and extern kernels that are lowered in the block run only if a size lies in a range."""

    def conditional(write_launch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        lower, upper = "" if above is None else f"{above} < ", "" if up_to is None else f" <= {up_to}"
        V.graph.wrapper_code.writeline(_If(f"{lower}{pexpr(V.graph.sizevars.simplify(size))}{upper}"))
        write_launch(*args, **kwargs)
        V.graph.wrapper_code.writeline(_EndIf())

    def with_conditional_launch(make_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kernel, render = make_kernel(*args, **kwargs)
        kernel.call_kernel = partial(conditional, kernel.call_kernel)
        return kernel, render

    first = len(V.graph.operations)
    yield
    operations: list[Any] = [] if above is None and up_to is None else V.graph.operations[first:]
    for operation in operations:
        if isinstance(operation, ir.TritonTemplateBuffer):
            operation.make_kernel_render = partial(with_conditional_launch, operation.make_kernel_render)
        elif isinstance(operation, ir.ExternKernelOut):
            operation.codegen = partial(conditional, operation.codegen)


def write_into(output: Any, buffer: Any) -> None:
    """If an extern kernel is behind ``output``, give it a buffer as its ``out``. Its own is then empty."""
    kernel = V.graph.get_buffer(output.get_name())
    if not isinstance(kernel, ir.TritonTemplateBuffer):
        kernel.output_view = buffer
        kernel.layout = ir.FixedLayout(buffer.get_device(), buffer.get_dtype(), [0], [1])
        also_writes(output, buffer)
