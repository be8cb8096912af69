"""The quantizer that diffusers calls. It takes its matrices out of each shard before diffusers loads it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

if TYPE_CHECKING:  # these import Inductor, which a program that only imports diffusers need not wait for
    from qinductor.checkpoints.reader import Checkpoint
    from qinductor.integrations.pretrained.loader import Loader


class Quantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False
    quantization_config: Any
    _files: Sequence[str] = ()
    _dtype: torch.dtype | None = None
    _loader: "Loader | None" = None
    _single_file: "Checkpoint | None" = None

    def update_torch_dtype(self, torch_dtype: torch.dtype) -> torch.dtype:
        self._dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._files, self._keys = checkpoint_files, loaded_keys
        return loaded_keys

    def _process_model_before_weight_loading(self, model: nn.Module, **given: Any) -> None:
        from qinductor.integrations.pretrained.loader import Loader, load_single_file

        options = self.quantization_config.options
        if self._single_file is not None:
            load_single_file(model, self._single_file, self._dtype or torch.float32, options)
            given["state_dict"].clear()
            return
        self._loader = loader = Loader(model, options, self._files, given["device_map"])
        self._keys[:] = [*(key for key in self._keys if key not in loader.part_keys), *loader.stored]
        self._unread = [*loader.stored]

    def get_special_dtypes_update(self, model: nn.Module, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For ``device_map="auto"``. Narrower codes count as a byte too."""
        return dict.fromkeys(self._loader.names if self._loader else (), torch.int8)

    def validate_environment(self, *args: Any, **given: Any) -> None:
        if self._loader:
            self._loader.place(given.get("device_map"))

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._loader is None:
            return self._open_single_file(state_dict)
        while self._unread:
            self._loader.put(self._unread.pop(0))
        rest = {key: tensor for key, tensor in state_dict.items() if key not in self._loader.part_keys}
        for name in sorted(self._loader.names & rest.keys()):
            self._loader.put(name, rest.pop(name))
        return rest

    def _open_single_file(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """diffusers tells the model by the shapes of a float file, and so gets those. ``load_`` fills it."""
        from qinductor.checkpoints import in_memory, reader

        path = Path("the single file")
        self._single_file = checkpoint = reader.Checkpoint(path, in_memory.contents_of(state_dict, path))
        shapes = {name: checkpoint.read(name, device="meta").shape for name in checkpoint}
        return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}

    def _process_model_after_weight_loading(self, model: nn.Module, **given: Any) -> None:
        if self._loader:
            self._loader.finish()
        self._loader = self._single_file = None

    def _dequantize(self, model: Any) -> nn.Module:
        from qinductor.integrations.pretrained.loader import dequantize_

        config = model.config
        model._internal_dict = type(config)(
            {key: config[key] for key in config if key != "quantization_config"}
        )
        return dequantize_(model)
