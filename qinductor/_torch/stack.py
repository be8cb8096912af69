"""The call during which a graph is compiled or run, as Python's stack tells it, and the modules in it."""

import inspect
import os
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.guards import install_guard
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.fx import Node

__all__ = [
    "CompiledCall",
    "compiled_call",
    "compiled_parts",
    "frames",
    "guard_module",
    "is_never_traced",
    "modules_behind",
    "outermost_call",
]

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class CompiledCall(NamedTuple):
    model: nn.Module | None = None  # what `torch.compile` was given, if that is a module or its method
    after_graph_break: bool = False
    # Whether the code being compiled is the compiled function's own, and not that of one which it calls.
    at_top: bool = True
    callers: tuple[nn.Module, ...] = ()  # the modules whose calls are under way around it, outermost last
    function: Any = None


def frames() -> Iterator[FrameType]:
    """The stack, innermost first."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_entry(frame: FrameType) -> bool:
    return (frame.f_code.co_name, frame.f_code.co_filename) == ("compile_wrapper", eval_frame.__file__)


def _module_called(frame: FrameType) -> nn.Module | None:
    module = frame.f_locals.get("self") if frame.f_code.co_name in ("_call_impl", "forward") else None
    return module if isinstance(module, nn.Module) else None


def compiled_call() -> CompiledCall:
    """The call of a compiled function during which the present graph was captured, or runs."""
    stack = frames()
    running: list[str] = []  # the model's functions that run because they could not be captured whole
    captured = ""
    for frame in stack:
        if _is_entry(frame):
            break
        code = frame.f_code
        if code.co_filename == convert_frame.__file__:
            running.clear()  # the frames so far were the compiler's
            if code.co_name == "_compile":
                captured = getattr(frame.f_locals.get("code"), "co_name", "")
        elif not code.co_filename.startswith(_TORCH_FOLDER) or code.co_name == "forward":
            running.append(code.co_name)
    else:
        return CompiledCall()
    function = frame.f_locals.get("fn")
    owners = (function, getattr(function, "__wrapped__", None))
    model = next((m for f in owners if isinstance(m := getattr(f, "__self__", f), nn.Module)), None)
    depth = sum(not name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX) for name in (*running, captured))
    called = (module for module in map(_module_called, stack) if module is not None and module is not model)
    callers = tuple(dict.fromkeys(m for m in called if not isinstance(m, eval_frame.OptimizedModule)))
    return CompiledCall(model, bool(running), depth <= 1, callers, function)


def outermost_call() -> object | None:
    """A value that stays the same until the outermost call of a module or a compiled function returns."""
    calls = [frame for frame in frames() if _is_entry(frame) or _module_called(frame) is not None]
    # A frame takes no weak reference, and a strong one would keep the call's tensors.
    return calls[-1].f_locals.setdefault("qinductor call", object()) if calls else None


def compiled_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in a model that ``torch.compile`` was given, or that were compiled in place."""
    if isinstance(model, eval_frame.OptimizedModule):
        yield model._orig_mod
    elif model._compiled_call_impl is not None:
        yield model
    else:
        for child in model.children():
            yield from compiled_parts(child)


def is_never_traced(module: nn.Module) -> bool:
    """Whether Dynamo ends its graph at a call of the module, and runs all of that call eagerly."""
    recurrent = isinstance(module, nn.RNNBase) and not getattr(dynamo_config, "allow_rnn", False)
    return recurrent or any(
        getattr(call, "_torchdynamo_disable", False) and getattr(call, "_torchdynamo_disable_recursive", True)
        for call in (module.forward, module.__call__)
    )


def modules_behind(placeholder: Node) -> list[tuple[nn.Module, Any]]:
    """The modules through which Dynamo reached an input, innermost first, each with its source."""
    source, found = getattr(placeholder, "_dynamo_source", None), []
    if source is None or not TracingContext.try_get():  # a backend may be called without Dynamo
        return []
    output = InstructionTranslator.current_tx().output
    scope = {"L": output.local_scope, "G": output.global_scope}
    while source := getattr(source, "base", None):
        try:
            value = eval(source.name, scope)
        except Exception:
            continue  # it is spelled with a helper of Dynamo's guards
        if isinstance(value, nn.Module):
            found.append((value, source))
    return found


def guard_module(source: Any, holds: Callable[[Any], bool], description: str) -> None:
    """Have Dynamo use the graph only in calls for which something holds of the module at a source."""

    def install(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [description], None)

    install_guard(source.make_guard(install))
