"""ComfyUI loads this file when the repository lies in its ``custom_nodes`` folder.

Python does too, for ``import qinductor`` beside a clone of that name. Both get the package within, which
therefore need not be installed.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

if __name__ == "qinductor" or "qinductor" not in sys.modules:
    _spec = importlib.util.spec_from_file_location(
        "qinductor", Path(__file__).parent / "qinductor/__init__.py"
    )
    sys.modules["qinductor"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["qinductor"])


def __getattr__(name: str) -> Any:
    if name not in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        raise AttributeError(name)
    return getattr(importlib.import_module("qinductor.integrations.comfyui.nodes"), name)
