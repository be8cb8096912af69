"""The strongest ways to run a diffusers model without qinductor. Each changes the model in place."""

import re
from typing import Any

import torch

_MODULATION = re.compile(r"norm|_mod\b|modulation|adaln", re.IGNORECASE)
# The models in which one GEMM for q, k and v makes torchao faster.
_FUSES_QKV = ("FluxTransformer2DModel", "WanTransformer3DModel")


def inductor_bf16(model: Any) -> None:
    model.compile_repeated_blocks()


def torchao_fp8(model: Any) -> None:
    """FP8 by row, in each layer of a block that is at least 1024 wide and no modulation."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def is_taken(layer: torch.nn.Module, name: str) -> bool:
        wide = isinstance(layer, torch.nn.Linear) and min(layer.weight.shape) >= 1024
        return wide and not _MODULATION.search(name)

    if type(model).__name__ in _FUSES_QKV:
        model.fuse_qkv_projections()
    # torchao's own Inductor settings compile for over five minutes to gain under 1%.
    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    for block in [block for block in model.modules() if type(block).__name__ in model._repeated_blocks]:
        quantize_(block, config, filter_fn=is_taken)
    model.compile_repeated_blocks()


def sdnq_int8(model: Any) -> None:
    from sdnq import sdnq_post_load_quant

    sdnq_post_load_quant(model, weights_dtype="int8", use_quantized_matmul=True)
    model.compile_repeated_blocks()
