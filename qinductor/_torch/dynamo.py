"""Dynamo: its graph, its frames and its guards."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame, maybe_mark_dynamic
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext, compile_context
from torch._guards import tracing as tracing_context
from torch._higher_order_ops.out_dtype import out_dtype
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import maybe_get_fake_mode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

__all__ = [
    "HigherOrderOperator",
    "apart_from_this_graph",
    "as_at_top_level",
    "call_on_reset",
    "copy_graph",
    "count_results",
    "describe_op",
    "ends_in_graph_break",
    "fakes_like",
    "fetches_object",
    "guard",
    "hint",
    "int_mm_operands",
    "is_erased",
    "is_hooked",
    "is_static",
    "mark_sourceless",
    "mark_static",
    "overload_of",
    "parameters_of",
    "real_tensors",
    "reset_cuda_graphs",
    "room_for_graphs",
    "source_of",
    "trace_to_aten",
    "tracing",
    "uncompiled",
    "with_dynamic_rows",
    "with_own_cache",
]


@contextmanager
def tracing(*values: Any) -> Iterator[None]:
    """Compute on fake tensors as Dynamo did when it made those among ``values``."""
    mode = next(filter(None, map(maybe_get_fake_mode, tree_leaves(values))))
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


@contextmanager
def real_tensors() -> Iterator[None]:
    """Compute on real tensors, exactly, while a graph is being compiled."""
    with unset_fake_temporarily(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def apart_from_this_graph() -> Iterator[None]:
    """Compile and run another graph, on real tensors, while Dynamo waits for this one."""
    with tracing_context(None), compile_context(None), unset_fake_temporarily(), torch.no_grad():
        yield


def hint(size: Any) -> int:
    """A traced size as it is in the call being compiled. Adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def trace_to_aten(function: Callable[..., Any], *fakes: Any) -> Graph:
    with tracing(fakes):
        return make_fx(function)(*fakes).graph


def int_mm_operands(target: Any, args: Sequence[Any]) -> Sequence[Any] | None:
    """The operands of ``out_dtype(mm, int32, a, b)``, a traced form of ``_int_mm``."""
    return (
        args[2:]
        if target is out_dtype and tuple(args[:2]) == (torch.ops.aten.mm.default, torch.int32)
        else None
    )


def fakes_like(traced: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Example inputs for the backend, whose fake mode is not the one that Dynamo traced with."""
    with TracingContext.get().fake_mode or nullcontext():
        return [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in traced]


class OpInfo(NamedTuple):
    namespace: str = ""
    name: str = ""
    writes: bool = False  # to an argument


def describe_op(target: Any) -> OpInfo:
    """The names are empty unless the target is in ``torch.ops``."""
    if isinstance(target, OpOverloadPacket):
        schemas = [getattr(target, overload)._schema for overload in target.overloads()]
    elif isinstance(target, OpOverload):
        schemas = [target._schema]
    else:
        return OpInfo()
    namespace, name = schemas[0].name.split("::")
    return OpInfo(namespace, name, any(schema.is_mutable for schema in schemas))


def overload_of(op: Any) -> OpOverload | None:
    """The operator behind what ``torch.library.custom_op`` returned, or behind a name in ``torch.ops``."""
    op = getattr(op, "_opoverload", op)
    op = getattr(op, "default", None) if isinstance(op, OpOverloadPacket) else op
    return op if isinstance(op, OpOverload) else None


def parameters_of(op: OpOverload) -> list[Any]:
    return list(op._schema.arguments)


def count_results(op: OpOverload) -> int:
    return len(op._schema.returns)


def fetches_object(node: Any) -> bool:
    """Whether a node of Dynamo's graph stands for a stream or an event that exists before the graph runs."""
    return isinstance(node, Node) and node.target is get_external_object_by_index


def is_erased(node: Node) -> bool:
    return node._erased


def copy_graph(gm: GraphModule) -> GraphModule:
    """A copy to edit, since Dynamo reads its own graph again after the backend returns."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(gm.graph, copies))
    for node in gm.graph.find_nodes(op="placeholder"):
        copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)
    result = GraphModule(gm, graph)
    # Without these, AOTAutograd forgets which inputs are static.
    result.meta = copy.copy(gm.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(gm, name):
            setattr(result, name, getattr(gm, name))
    return result


def source_of(placeholder: Node) -> str:
    """The Python expression by which Dynamo reaches an input."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source.name if source else placeholder.name


def is_static(placeholder: Node) -> bool:
    """Whether an input is a parameter, a buffer or another tensor that a module holds."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def mark_sourceless(placeholder: Node) -> None:
    """For an input that Dynamo does not know of."""
    placeholder._dynamo_source = None


def mark_static(placeholder: Node) -> None:
    """Let CUDA graphs read a new input where it lies."""
    mark_sourceless(placeholder)
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def ends_in_graph_break(gm: GraphModule) -> bool:
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def call_on_reset(backend: Any) -> None:
    """Have the next ``torch.compiler.reset()`` call ``backend.reset``; each reset forgets its backends."""
    eval_frame.cached_backends.setdefault(id(backend), backend)


def guard(holds: Callable[[], bool], description: str) -> None:
    """Have Dynamo use the graph that is being compiled only in calls for which something holds."""

    def install(builder: Any, _: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    if TracingContext.try_get():  # a backend may be called without Dynamo
        install_guard(GlobalStateSource().make_guard(install))


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def with_own_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, and counts them against its limit, by code object. Closures share theirs."""
    function.__code__ = function.__code__.replace()
    return function


def room_for_graphs(count: int) -> Any:
    """A context in which Dynamo compiles a function at least so many times before it gives up."""
    return dynamo_config.patch(recompile_limit=max(count, dynamo_config.recompile_limit))


def is_hooked(module: torch.nn.Module) -> bool:
    """Removing a replaced ``forward`` may leave the class's own among the module's attributes."""
    replaced = getattr(module.forward, "__func__", None) is not type(module).forward
    return bool(replaced or module._forward_hooks or module._forward_pre_hooks)


def with_dynamic_rows(matrix: torch.Tensor) -> torch.Tensor:
    marked = matrix.detach()
    maybe_mark_dynamic(marked, 0)
    return marked


@contextmanager
def as_at_top_level() -> Iterator[None]:
    """Let an op's kernel call compiled code. Autograd has been switched off on the way to the kernel."""
    keys = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        keys = keys.remove(getattr(torch.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys), torch.no_grad():
        yield


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
