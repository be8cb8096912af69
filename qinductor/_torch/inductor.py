"""Inductor: its settings, lowerings and autotuner."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder, ir, list_mode_options
from torch._inductor.codecache import write_atomic
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.lowering import cat as lower_cat
from torch._inductor.lowering import empty_strided, fallback_handler, register_lowering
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
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._sympy.functions import Mod

from qinductor._torch.tensors import tensors_in

__all__ = [
    "REPEATABLE",
    "CustomGraphPass",
    "ExternKernelChoice",
    "Mod",
    "SymbolicGridFn",
    "TritonTemplate",
    "TritonTemplateKernel",
    "V",
    "also_writes",
    "autotune",
    "benchmarker",
    "bitcast",
    "borrowed",
    "bound_arguments",
    "cache_dir",
    "compile_fx",
    "cxx_compiler",
    "empty_strided",
    "example_tensor",
    "fallback_handler",
    "inductor_config",
    "inductor_counters",
    "inline_call",
    "ir",
    "is_attention",
    "is_plain_view",
    "list_mode_options",
    "lower_cat",
    "named_arguments",
    "register_lowering",
    "safe_defaults",
    "setting",
    "texpr",
    "traced_sizes",
    "write_atomic",
]


def setting(name: str, patches: Mapping[str, Any]) -> Any:
    """The value that one of Inductor's settings has under ``patches``."""
    return patches[name] if name in patches else getattr(inductor_config, name)


# Inductor would time the tiles of its own reductions, and with them the order of their sums. Its setting
# `deterministic` would stop our autotuning as well.
REPEATABLE = {
    "test_configs.force_filter_reduction_configs": True,
    "dynamic_scale_rblock": False,
    # An untimed tile can triple the time of a short sum, as over experts. Unrolled, a sum needs no tile.
    "unroll_reductions_threshold": 17,
}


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
    op: Any = getattr(node.target, "default", node.target)  # Dynamo's graph may name no overload
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def named_arguments(node: Node) -> dict[str, Any]:
    """The traced values of ``bound_arguments``."""
    return dict(torch.fx.map_arg(bound_arguments(node), lambda operand: operand.meta["val"]))


def traced_sizes(result: int = 0) -> list[Any]:
    """The sizes of a result of the op that is being lowered."""
    return convert_shape_to_inductor(tensors_in(V.graph.current_node.meta["val"])[result].shape)


# A tensor for timing that stands for the whole buffer behind an IR node.
example_tensor = AlgorithmSelectorCache.benchmark_example_value


def autotune(
    name: str,
    choices: Sequence[Any],
    inputs: Sequence[Any],
    layout: Any,
    generators: dict[int, Any],
    check: Callable[[int], None],
) -> tuple[Any, int]:
    """The output of the fastest choice, and that choice's position. ``check`` may refuse it by raising."""
    built = []

    def build(position: int, output_node: Callable[[], Any]) -> Any:
        check(position)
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


def also_writes(output: Any, buffer: Any) -> None:
    """Tell Inductor that the extern kernel behind ``output`` writes one of its inputs as well."""
    kernel = V.graph.get_buffer(output.get_name())
    kernel.mutation_outputs.append(
        ir.MutationOutput(ir.NoneLayout(device=buffer.get_device()), buffer, kernel)
    )


def borrowed(op: OpOverload, function: str, owner: Any, key: int, *others: Any) -> Any:
    """Lower an op to ``function(owner, key)``, whose result Inductor treats as an aligned view."""
    result = ir.FallbackKernel.create(op, owner, key, *others)
    kernel = result.inputs[0] if isinstance(result, ir.MultiOutput) else result
    kernel.python_kernel_name, kernel.codegen_kwargs = function, lambda **_: []
    kernel.codegen_args = lambda: [kernel.inputs[0].codegen_reference(), repr(key)]
    kernel.alias_names.append(kernel.inputs[0].get_name())
    V.graph.unaligned_buffers.discard(result.get_name())
    result.codegen_size_asserts = result.codegen_alignment_asserts = lambda wrapper: None
    return ir.TensorBox.create(result)


def cxx_compiler() -> str | None:
    try:
        return cpp_builder.get_cpp_compiler()
    except (InvalidCxxCompiler, RuntimeError):
        return None
