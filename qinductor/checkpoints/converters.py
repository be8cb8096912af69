"""The functions with which diffusers and transformers turn a maker's tensors into a model's."""

import copy
import importlib
from functools import partial
from typing import Any

from torch import Tensor, nn

from qinductor.checkpoints import libraries
from qinductor.checkpoints.pieces import Converter
from qinductor.modules import banks
from qinductor.modules.precision import library_of


def converter_of(model: nn.Module) -> Converter | None:
    own = libraries.models_in(model).get("")
    if library_of(type(own)) == "transformers":
        return partial(_as_transformers_does, own)
    if own is None:
        return None
    known = importlib.import_module("diffusers.loaders.single_file_model").SINGLE_FILE_LOADABLE_CLASSES
    kind = next((base.__name__ for base in type(own).__mro__ if base.__name__ in known), None)
    convert = kind and known[kind]["checkpoint_mapping_fn"]
    return (lambda tensors: convert(checkpoint=tensors, config=dict(own.config))) if convert else None


def _as_transformers_does(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted = dict.fromkeys(map(banks.float_name, model.state_dict()), True)
    results, pending = {}, dict[str, Any]()
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted or pattern is None:
            results[name if name in wanted else key] = tensors[key]
        else:
            pending[name] = pending.get(name) or copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, tensors[key])
    for name, converter in pending.items():
        made = converter.convert(name, model=model, config=model.config)
        results |= {own: x[0] if isinstance(x, list) else x for own, x in made.items()}
    return results
