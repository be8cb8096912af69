"""Bring a block's weights to the device for one call, on ComfyUI's streams and in its memory.

ComfyUI's layers fetch for themselves, one after the other into the same buffer. A graph needs all at once.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from qinductor import reporting
from qinductor.checkpoints.formats.comfy import FP8_FORMATS
from qinductor.integrations.comfyui import linears, loras

_PATCH = "weight_lowvram_function"


class Fetcher:
    def __init__(self) -> None:
        self._factors: dict[nn.Module, tuple[list[Any], loras.Factors | None]] = {}

    def clear(self) -> None:
        self._factors.clear()

    @contextmanager
    def fetched(
        self, block: nn.Module, layers: Sequence[Any], like: Tensor
    ) -> Iterator[dict[nn.Module, linears.Fetched]]:
        """The tensors of the modules whose own cannot be used as they are. ``layers`` get stand-ins."""
        from comfy import model_management

        paged = [module for module in block.modules() if hasattr(module, "_v")]  # under dynamic VRAM
        others = [x for x in layers if x not in paged and not _is_ready(x, like)]
        with ExitStack() as stack:
            if late := [module for module in paged if not hasattr(module, "_prefetch")]:
                from comfy import model_prefetch, ops

                stack.callback(model_prefetch.cleanup_prefetched_modules, None, late)
                stack.enter_context(
                    _joined(ops.cast_modules_with_vbar(late, None, like.device, None, True), like)
                )
            # Any other linear layer stays ComfyUI's own, and fetches and patches for itself.
            ours = [module for module in paged if module in layers or not hasattr(module, "in_features")]
            found = {module: self._paged_in(module, like) for module in ours}
            if others:
                # The streams take turns, so that this copy runs beside the block before.
                stream = model_management.get_offload_stream(like.device)
                found |= {layer: self._copied(layer, like, stream) for layer in others}
                stack.enter_context(_joined(stream, like))
            yield found

    def _paged_in(self, module: Any, like: Tensor) -> linears.Fetched:
        """ComfyUI merges LoRAs into a weight once if it finds a place for it, and otherwise on each call."""
        from comfy.ops import resolve_cast_module_with_vbar

        has_place, patch = module._prefetch["signature"] is not None, getattr(module, _PATCH, None)
        is_wrapped = bool(module.weight_function or module.bias_function)
        factors = self._loras(module, [patch], like) if patch and not (has_place or is_wrapped) else None
        held = getattr(module.weight, "_model_dtype", module.weight.dtype)  # on the device, LoRAs included
        dtype = held if _is_quantized(module) and not is_wrapped else like.dtype
        setattr(module, _PATCH, None if factors else patch)
        try:
            weight, bias = resolve_cast_module_with_vbar(
                module, dtype, like.device, like.dtype, like.dtype, True
            )
        finally:
            setattr(module, _PATCH, patch)
        return linears.Fetched(weight, bias, factors, lasts=has_place and not is_wrapped)

    def _copied(self, layer: Any, like: Tensor, stream: Any) -> linears.Fetched:
        from comfy.model_management import cast_to
        from comfy.ops import cast_bias_weight

        if not _is_quantized(layer):
            reporting.warn(
                "ComfyUI fetches or patches some float weights on every step, so they are quantized on every "
                "step too. Load a quantized file, as `qinductor convert` or `quantize_` and `save` write.",
                strict=False,
            )
        factors = self._loras(layer, [*layer.weight_function], like)
        if layer.bias_function or (layer.weight_function and not factors):  # which ComfyUI applies in float
            dtype = like.dtype if layer.weight_function else layer.weight.dtype
            return linears.Fetched(
                *cast_bias_weight(layer, dtype=dtype, device=like.device, bias_dtype=like.dtype)
            )
        copy = partial(cast_to, dtype=None, device=like.device, non_blocking=True, stream=stream)
        bias = None if layer.bias is None else copy(layer.bias)
        if not linears.is_quantized_tensor(layer.weight):
            return linears.Fetched(copy(layer.weight), bias, factors)
        # ComfyUI pins only the codes. Copying a scale would make the host wait for all that the stream has.
        parts = {
            name: copy(x.pin_memory() if stream is not None and x.is_cpu and name != "weight" else x)
            for name, x in linears.parts_of(layer, layer.weight).items()
        }
        return linears.Fetched(layer.weight, bias, factors, parts=parts)

    def _loras(self, layer: Any, functions: list[Any], like: Tensor) -> loras.Factors | None:
        """For a quantized weight, which ComfyUI would decode in order to patch it."""
        if not _is_quantized(layer) or getattr(layer, "pre_quant_scale", None) is not None:
            return None
        if layer not in self._factors or self._factors[layer][0] != functions:
            self._factors[layer] = functions, loras.factors_of(functions, layer.weight.shape, like)
        return self._factors[layer][1]


@contextmanager
def _joined(stream: Any, like: Tensor) -> Iterator[None]:
    """The block waits for the stream's copies, and the stream's next copies wait for the block."""
    from comfy.model_management import current_stream, sync_stream

    sync_stream(like.device, stream)
    try:
        yield
    finally:
        if stream is not None:
            stream.wait_stream(current_stream(like.device))


def _is_ready(layer: Any, like: Tensor) -> bool:
    is_here = all(x is None or x.device == like.device for x in (layer.weight, layer.bias))
    return is_here and not (layer.weight_function or layer.bias_function)


def _is_quantized(layer: Any) -> bool:
    weight = layer.weight
    return hasattr(layer, "in_features") and (
        linears.is_quantized_tensor(weight) or weight.dtype in FP8_FORMATS
    )
