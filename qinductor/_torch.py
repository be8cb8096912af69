"""Every private name of torch that qinductor uses, and the differences between torch 2.11 and 2.16."""

import copy
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, eval_frame, maybe_mark_dynamic
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.utils import counters
from torch._guards import TracingContext, compile_context
from torch._guards import tracing as tracing_context
from torch._higher_order_ops.out_dtype import out_dtype
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder, ir, list_mode_options
from torch._inductor.codecache import PersistentCache, write_atomic
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.lowering import cat as lower_cat
from torch._inductor.lowering import empty_strided, register_lowering
from torch._inductor.lowering import to_dtype_bitcast as bitcast
from torch._inductor.pattern_matcher import CallFunctionVarArgs
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.select_algorithm import (
    AlgorithmSelectorCache,
    ExternKernelChoice,
    SymbolicGridFn,
    TritonTemplate,
    TritonTemplateKernel,
    autotune_select_algorithm,
    texpr,
)
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import maybe_get_fake_mode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import Mod

__all__ = [
    "CustomGraphPass",
    "ExternKernelChoice",
    "HigherOrderOperator",
    "Mod",
    "SymbolicGridFn",
    "TritonTemplate",
    "TritonTemplateKernel",
    "V",
    "benchmarker",
    "bitcast",
    "cache_dir",
    "compile_fx",
    "empty_strided",
    "inductor_config",
    "ir",
    "list_mode_options",
    "lower_cat",
    "register_lowering",
    "texpr",
    "tree_map_only",
    "write_atomic",
]

hold_gpu = torch.cuda._sleep
int_mm = torch._int_mm
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
scaled_mm = torch._scaled_mm
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


# Tensors


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark the storage. The clone is dropped at once, so the write that clears the mark copies nothing."""
    torch._lazy_clone(tensor.detach())


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def before_multi_tensor_writes(notify: Callable[[Sequence[torch.Tensor]], None]) -> torch.library.Library:
    """While the result lives, the in-place ``_foreach`` and fused optimizer ops tell what they will write."""
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    def kernel(op: OpOverload, keys: Any, written: Any, *args: Any, **kwargs: Any) -> Any:
        notify(written)
        return op.redispatch(keys & below, written, *args, **kwargs)

    for name in dir(torch):
        if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                library.impl(op, partial(kernel, op), "BackendSelect", with_keyset=True)
    return library


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def is_subclass(fake: torch.Tensor) -> bool:
    """Whether a traced value stands for something other than a plain, strided tensor."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(fake)
    return type(fake) is not torch._subclasses.FakeTensor or wrapped or fake.layout != torch.strided


def parts_of(tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors that a subclass wraps, by attribute; none for any other value."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []
    return {name: getattr(tensor, name) for name in names if isinstance(getattr(tensor, name), torch.Tensor)}


def with_parts(tensor: Any, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    names, context = tensor.__tensor_flatten__()
    inner = {name: parts.get(name, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def local_shard(dtensor: Any) -> torch.Tensor:
    """The very tensor that a DTensor wraps, where ``to_local`` may give a view of it."""
    return dtensor._local_tensor


def tensor_without_memory(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call writes to, those in lists included."""
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    return tree_leaves([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


# Dynamo's graph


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


def describe_op(target: Any) -> tuple[str, str, bool] | None:
    """The namespace and name of a ``torch.ops`` operator and whether it writes to an argument."""
    if isinstance(target, OpOverloadPacket):
        schemas = [getattr(target, overload)._schema for overload in target.overloads()]
    elif isinstance(target, OpOverload):
        schemas = [target._schema]
    else:
        return None
    namespace, name = schemas[0].name.split("::")
    return namespace, name, any(schema.is_mutable for schema in schemas)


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


class CompiledCall(NamedTuple):
    model: torch.nn.Module | None  # what `torch.compile` was given, if that is a module or its method
    after_graph_break: bool


def frames() -> Iterator[FrameType]:
    """The stack, innermost first."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def compiled_call() -> CompiledCall:
    """The call of a compiled function during which the present graph was captured."""
    torch_folder = os.path.dirname(torch.__file__) + os.sep
    entry = ("compile_wrapper", eval_frame.__file__)
    after_graph_break = False
    for frame in frames():
        file = frame.f_code.co_filename
        if (frame.f_code.co_name, file) == entry:
            break
        if file == convert_frame.__file__:
            after_graph_break = False  # the frames so far were the compiler's
        elif not file.startswith(torch_folder):
            after_graph_break = True  # the user's code, running because it could not be captured
    else:
        return CompiledCall(None, False)
    function = frame.f_locals.get("fn")
    owners = (function, getattr(function, "__wrapped__", None))
    model = next((m for f in owners if isinstance(m := getattr(f, "__self__", f), torch.nn.Module)), None)
    return CompiledCall(model, after_graph_break)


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


# Inductor


def setting(name: str, patches: Mapping[str, Any]) -> Any:
    """The value that one of Inductor's settings has under ``patches``."""
    return patches[name] if name in patches else getattr(inductor_config, name)


def safe_defaults(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that keep clear of Inductor's known faults, unless the user asks otherwise."""
    # torch 2.11 allocates the result of a `cat` again in each partition of a CUDA graph that writes to it,
    # and so loses the earlier pieces. 2.16 does not.
    faulty = torch.__version__ < "2.16" and setting("triton.cudagraphs", patches)
    return (
        {"graph_partition": False} if faulty and not setting("custom_should_partition_ops", patches) else {}
    )


def inductor_counters() -> Counter[str]:
    """Inductor stores what a compilation adds to these with its result, and adds it again on a cache hit."""
    return counters["inductor"]


def is_plain_view(node: Node) -> bool:
    """Whether a node of the ATen graph is a view that means the same whatever its input's strides are."""
    op = node.target
    return isinstance(op, OpOverload) and op.is_view and op.namespace == "aten" and "strided" not in op.name()


def is_attention(node: Node) -> bool:
    """Whether a node of the ATen graph is one of the kernels behind ``scaled_dot_product_attention``."""
    return isinstance(node.target, OpOverload) and node.target.name().startswith("aten::_scaled_dot_product_")


def inline_call(node: Node, function: Callable[..., Any]) -> None:
    """Replace a node of the ATen graph by the trace of ``function`` on the node's arguments."""
    match = CallFunctionVarArgs(node.target).match(node)
    # Tracing counts a function's parameters, those with defaults too.
    match.replace_by_example(lambda *args: function(*args), node.args, run_functional_passes=False)


def bound_arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, those left at their defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def named_arguments(node: Node) -> dict[str, Any]:
    """The traced values of ``bound_arguments``."""
    return dict(torch.fx.map_arg(bound_arguments(node), lambda operand: operand.meta["val"]))


def traced_sizes(result: int = 0) -> list[Any]:
    """The sizes of a result of the op that is being lowered."""
    return convert_shape_to_inductor(tensors_in(V.graph.current_node.meta["val"])[result].shape)


def example_tensor(node: Any) -> torch.Tensor:
    """A tensor for timing that stands for the whole buffer behind an IR node."""
    return AlgorithmSelectorCache.benchmark_example_value(node)


def autotune(
    name: str, choices: Sequence[Any], inputs: Sequence[Any], layout: Any, generators: dict[int, Any]
) -> tuple[Any, int]:
    """The output of the fastest choice, and that choice's position."""
    built = []

    def build(position: int, output_node: Callable[[], Any]) -> Any:
        built.append((output_node(), position))
        return built[-1][0]

    # Releases differ in whether the selector tells its choice, but all build the winner's output alone.
    for position, choice in enumerate(choices):
        choice.output_node = partial(build, position, choice.output_node)
    with (
        # Under that dispatcher a torch call takes 10 µs, and a small library GEMM is timed by its launch.
        no_python_dispatcher(),
        # Precompile in threads. The worker processes of torch 2.11 use another ptxas than this process, which
        # would find none of their binaries in Triton's cache and compile them all again, one by one.
        inductor_config.patch(compile_threads=1),
        # Only Inductor's own kinds of choice can be sent to another process.
        inductor_config.patch(autotune_in_subproc=False, pipeline_max_autotune_gemm=False),
    ):
        # A choice deferred to the scheduler loses its mutated inputs, and with them a kernel's second output.
        autotune_select_algorithm(
            name, list(choices), list(inputs), layout, input_gen_fns=generators, return_multi_template=False
        )
    return built[-1]


def cached_timings(name: str, problem: str, choices: Sequence[Any], measure: Callable[[Any], Any]) -> Any:
    """Each choice's time from the autotuner's cache on disk, or else from ``measure(choices)``."""
    return PersistentCache().lookup(list(choices), name, problem, measure)


def also_writes(output: Any, buffer: Any) -> None:
    """Tell Inductor that the extern kernel behind ``output`` writes one of its inputs as well."""
    kernel = V.graph.get_buffer(output.get_name())
    kernel.mutation_outputs.append(
        ir.MutationOutput(ir.NoneLayout(device=buffer.get_device()), buffer, kernel)
    )


def cxx_compiler() -> str | None:
    try:
        return cpp_builder.get_cpp_compiler()
    except (InvalidCxxCompiler, RuntimeError):
        return None
