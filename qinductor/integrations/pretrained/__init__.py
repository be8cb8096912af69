"""``from_pretrained`` of diffusers and transformers, through their quantizer interfaces.

A saved model names its quantizer, which must be in the library's table by then. Importing a library takes
seconds, so each table is filled in when the program itself imports it.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from qinductor.integrations.pretrained.config import Method, QinductorConfig

_TABLES = {
    f"{library}.quantizers.auto": f"{__name__}.for_{library}" for library in ("diffusers", "transformers")
}


def register() -> None:
    for name in _TABLES.keys() & sys.modules.keys():
        _add_to(sys.modules[name])
    sys.meta_path.insert(0, _Finder())


def _add_to(tables: Any) -> None:
    tables.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.QINDUCTOR.value] = QinductorConfig
    tables.AUTO_QUANTIZER_MAPPING[Method.QINDUCTOR.value] = importlib.import_module(
        _TABLES[tables.__name__]
    ).Quantizer


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _TABLES else None
        if spec:
            run = spec.loader.exec_module

            def run_and_add(module: ModuleType) -> None:
                run(module)
                _add_to(module)

            spec.loader.exec_module = run_and_add
        return spec
