"""The matrices that qinductor puts into a model while its library loads the rest."""

import glob
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from qinductor.checkpoints import folders, in_memory, matching
from qinductor.checkpoints.load import load_
from qinductor.checkpoints.reader import Checkpoint
from qinductor.inplace.decisions import decide
from qinductor.inplace.quantizer import Quantizer
from qinductor.layouts.serialized import FLOATS
from qinductor.layouts.weight import Value, matrix_shape
from qinductor.modules import banks, holder
from qinductor.modules.precision import prefixes_of
from qinductor.modules.slots import by_tie, fill, slots_of
from qinductor.plans import FLOAT, Plan
from qinductor.reporting import CheckpointError, Intended, warn_now

DeviceMap = Mapping[str, Any] | str | None


class Loader:
    """A model that was saved quantized is loaded as it is, whatever the options would do on this machine."""

    def __init__(
        self,
        model: nn.Module,
        options: Mapping[str, Any],
        files: Sequence[str],
        device_map: DeviceMap,
        *,
        tied: Collection[str] = (),
    ) -> None:
        quantizer, slots = Quantizer.read(options), slots_of(model)
        values: dict[str, Value] = {
            name: torch.empty(0, device="meta") for name, slot in slots.items() if slot.dtype in FLOATS
        }
        self.stored: dict[str, Value] = {}
        self.part_keys: set[str] = set()  # what the files have of the stored layers
        if files:
            self._read_headers(_contents([*map(Path, files)]), model)
        if self.stored:
            plan = quantizer.options.plan
            # With `bits` it counts as measured, and so its entries for the stored layers draw no warning.
            floats = plan and Plan(dict.fromkeys(plan.layers, FLOAT), bits=16)
            quantizer = Quantizer(replace(quantizer.options, scheme="none", plan=floats))
        elif not quantizer.has_scheme:
            why = "the files have none, and the `quantization_config` has no scheme"
            warn_now(f"no layer is quantized ({why})", strict=quantizer.options.strict)
        places = device_map.values() if isinstance(device_map, Mapping) else [device_map or "cpu"]
        on_gpu = torch.cuda.is_available() and any(str(place) not in ("cpu", "disk") for place in places)
        targets = {
            name: replace(slot, device=torch.device("cuda" if on_gpu else "cpu"))
            for name, slot in slots.items()
        }
        exempt = dict.fromkeys(
            set(tied) - self.stored.keys(), Intended("tied to another layer when it is loaded")
        )
        self._decisions = decide("from_pretrained", quantizer, model, targets, values | self.stored, exempt)
        self._device_map: Mapping[str, Any] = {}
        self._done: set[str] = set()
        holder.adapt_libraries()

    def _read_headers(self, contents: folders.Contents, model: nn.Module) -> None:
        keys, checkpoint = {*contents[1]}, Checkpoint(contents[0][0], contents)
        if not checkpoint.layers:
            return
        self._match = match = matching.best_match(checkpoint, model, slots_of(model), None)
        # The library might take codes that have the name of a float weight for one.
        if unplaced := [
            x for x in checkpoint.layers.keys() - match.sources.keys() if f"{x}_codes" not in keys
        ]:
            raise CheckpointError(
                f"qinductor: {checkpoint.path}: the model has no place for {folders.some(sorted(unplaced))}"
            )
        names = (
            name for name in match.pieces if any(x.source in checkpoint.layers for x in match.pieces[name])
        )
        self.stored = {name: match.read(name, "meta") for name in names}
        stems = tuple(name.removesuffix("weight") for name in checkpoint.layers)
        self.part_keys = {key for key in keys if key.startswith(stems) and key not in checkpoint}
        self.part_keys |= checkpoint.layers.keys()

    @property
    def names(self) -> set[str]:
        return self._decisions.layouts.keys() | self.stored.keys()

    def takes(self, name: str) -> bool:
        return name in self._decisions.layouts or name in self.stored

    def bytes_a_weight(self, name: str) -> float:
        slot, layout = self._decisions.slots[name], self._decisions.layouts.get(name)
        order = self._decisions.quantizer.order_of(slot)
        if layout is None or order is None:
            return slot.dtype.itemsize
        n, k = matrix_shape(slot.shape, order, bool(slot.bank_order))
        return layout.nbytes(n, k) / (n * k)

    def place(self, device_map: DeviceMap) -> None:
        """accelerate reads what it offloads to disk from the library's own files, which have no codes."""
        self._device_map = device_map if isinstance(device_map, Mapping) else {}
        for name in (name for name in self.names if self._place_of(name) == "disk"):
            if name in self.stored:
                raise ValueError(
                    f"qinductor: the device map puts the quantized {name} on disk. Load the model without "
                    "one, and then call `accelerate.dispatch_model` or `enable_group_offload`."
                )
            del self._decisions.layouts[name]
            self._decisions.reasons[name] = Intended("the device map puts it on disk")

    def _place_of(self, name: str) -> Any:
        modules = (name, *(prefix.rstrip(".") for prefix in reversed(prefixes_of(name))))
        return next((self._device_map[module] for module in modules if module in self._device_map), "cpu")

    def put(self, name: str, given: Tensor | None = None) -> None:
        """Give the model one of the ``names``. Unless it is among the ``stored``, it must be ``given``."""
        slot, device = self._decisions.slots[name], torch.device(self._place_of(name))
        with torch.inference_mode(False), torch.no_grad():
            if name in self.stored or given is None:
                value = self._match.read(name, device)
            elif given.shape == slot.shape:
                value = given.to(device, slot.dtype)
            else:
                shapes = f"{list(given.shape)}, and the model's has {list(slot.shape)}"
                raise CheckpointError(f"qinductor: {name} has the shape {shapes}")
            fill([slot], self._decisions.converted(name, value))
        if name not in self._decisions.layouts:
            slot.value._is_hf_initialized = True  # type: ignore[union-attr]
        self._done.add(name)

    def finish(self) -> None:
        """Also takes the matrices that the library has loaded or made up without asking."""
        with self._decisions.carried_out():
            for name in sorted(self.names - self._done):
                self.put(name, cast(Tensor, self._decisions.slots[name].value))


def _contents(paths: list[Path]) -> folders.Contents:
    """Of pickled files, only those that qinductor saved matter."""
    if paths[0].suffix == ".safetensors":
        return folders.read_files(paths)
    mapped = (
        torch.load(path, "cpu", mmap=True, weights_only=True) for path in paths if zipfile.is_zipfile(path)
    )
    tensors = {name: x for shard in mapped for name, x in shard.items()}
    return in_memory.contents_of(
        tensors if any(x.endswith("weight_codes") for x in tensors) else {}, paths[0]
    )


def load_single_file(
    model: nn.Module, file: Checkpoint, dtype: torch.dtype, options: Mapping[str, Any]
) -> None:
    """A tensor that the model has no place for is no error in diffusers."""
    if spare := matching.unused(matching.best_match(file, model, slots_of(model), None), model):
        warn_now(f"the model has no place for {folders.some(spare)}", strict=options.get("strict", False))
    given = {"scheme": "none" if file.layers else "auto", **options}
    load_(model, file, dtype=dtype, ignore=[*map(glob.escape, spare)], **given)


def dequantize_(model: nn.Module) -> nn.Module:
    for tied in by_tie({name: slot for name, slot in slots_of(model).items() if slot.is_quantized}):
        slots = [*tied.values()]
        fill(slots, slots[0].module.weight.clone())  # type: ignore[operator]
    banks.restore_floats(model)
    return model
