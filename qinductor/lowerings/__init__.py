"""Lower qinductor ops in Inductor: each gathers the kernels that accept it, and the autotuner picks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from qinductor import _torch
from qinductor.lowerings import attention, choices, conv, experts, fetch, gemm, rows  # noqa: F401  (lowerings)
from qinductor.lowerings.choices import Chosen
from qinductor.lowerings.prepare import PrepareOps, source_hash
from qinductor.templates.tiles import Pins

__all__ = ["compile_graph", "source_hash"]

# The report tells what won, so the autotuner need not print its tables.
_QUIET = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}


def compile_graph(
    gm: GraphModule,
    inputs: Sequence[Any],
    config: Mapping[str, Any],
    pins: Pins,
    cuda_ops: bool = True,
    check_kernels: bool | None = None,
) -> tuple[Callable[..., Any], Chosen]:
    """Compile with Inductor. Also returns each site's choice, even if a cache served the result."""
    prepare = PrepareOps(pins, _torch.setting("post_grad_custom_pre_pass", config), cuda_ops, check_kernels)
    defaults = {**_QUIET, **_torch.REPEATABLE, **_torch.safe_defaults(config)}
    patches = {**defaults, **config, "post_grad_custom_pre_pass": prepare}
    with choices.collect() as chosen:
        compiled = _torch.compile_fx(gm, inputs, config_patches=patches)
    return compiled, chosen
