"""The graph that Dynamo is tracing, for functions that it runs meanwhile."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule

__all__ = ["before_backend", "graph_so_far", "leave_uncompiled", "reset_version"]


def _output() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def graph_so_far() -> Graph:
    return _output().graph


def before_backend(check: Callable[[GraphModule], None]) -> None:
    """Have the finished graph checked, once."""
    if check not in _output().register_finalizer_fns:
        _output().add_graph_finalizer(check)


def leave_uncompiled(why: str) -> NoReturn:
    """The function then runs eagerly, or with ``fullgraph`` this is an error."""
    # After `Unsupported`, Dynamo would compile as much of the function as it can, and run the rest.
    errors, must_compile = torch._dynamo.exc, _output().root_tx.one_graph
    error = errors.Unsupported if must_compile else errors.SkipFrame
    raise error(f"qinductor: this function cannot be compiled, since {why}")


def reset_version(fake: torch.Tensor) -> None:
    torch._C._autograd._unsafe_set_version_counter((fake,), (0,))
