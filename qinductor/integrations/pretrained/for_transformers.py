"""The quantizer that transformers calls. It is the last of the operations on each matrix that is loaded."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer

if TYPE_CHECKING:  # it imports Inductor, which a program that only imports transformers need not wait for
    from qinductor.integrations.pretrained.loader import Loader


class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True
    quantization_config: Any
    _loader: "Loader | None" = None

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        from qinductor.integrations.pretrained.loader import Loader

        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        files, options = given.get("checkpoint_files") or (), self.quantization_config.options
        with torch.device("cpu"):  # transformers is still building on the `meta` device
            self._loader = Loader(model, options, files, given["device_map"], tied=tied)
        self._loader.place(given["device_map"])
        endings = {key.rpartition(".")[2].removeprefix("weight") for key in self._loader.part_keys} - {""}
        ignored = {*(model._keys_to_ignore_on_load_unexpected or ()), *(f"{re.escape(x)}$" for x in endings)}
        model._keys_to_ignore_on_load_unexpected = ignored
        self.pre_quantized = False  # or it would not call `get_quantize_ops`

    def validate_environment(self, *args: Any, **given: Any) -> None:
        if self._loader:
            self._loader.place(given.get("device_map"))

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        return self._loader is not None and self._loader.takes(param_name)

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        is_ours = self._loader and self._loader.takes(param_name)
        return self._loader.bytes_a_weight(param_name) if self._loader and is_ours else param.element_size()

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        from transformers.core_model_loading import WeightRenaming

        return [WeightRenaming(r"_proj_bank\.weight$", "_proj"), *weight_conversions]

    def get_quantize_ops(self) -> "Quantizer":
        return self

    def convert(self, tensors: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """Returns the tensors that are left for transformers to put into the model."""
        for name in [*tensors]:
            if self._loader and self._loader.takes(name):
                given = tensors.pop(name)
                self._loader.put(name, given[0] if isinstance(given, list) else given)
                missing_keys.discard(name)
        return tensors

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        if self._loader:
            self._loader.finish()
        self._loader = None

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        from qinductor.integrations.pretrained.loader import dequantize_

        return dequantize_(model)
