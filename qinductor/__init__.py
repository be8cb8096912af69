"""A ``torch.compile`` backend that runs existing models in FP8, INT8 or FP4.

    model = torch.compile(model, backend="qinductor")

The names exported here are the public interface. Everything else is internal, and
``docs/internals/architecture.md`` has a map of it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qinductor import ops
from qinductor.integrations import pretrained as _pretrained
from qinductor.integrations.pretrained.config import QinductorConfig
from qinductor.reporting import CheckpointError, QinductorError, QinductorWarning, report

if TYPE_CHECKING:
    from qinductor.checkpoints.load import load_
    from qinductor.checkpoints.reader import read_checkpoint
    from qinductor.checkpoints.save import save
    from qinductor.inplace import quantize_
    from qinductor.layouts import Layout, register_layout
    from qinductor.ops.registry import register_candidate
    from qinductor.plans import Plan
    from qinductor.quality.comparison import compare
    from qinductor.quality.planning import plan
    from qinductor.spike.schedule import SpikeSchedule

# These import Inductor, which takes seconds, and so are looked up at their first use.
_HOMES = {
    "Layout": "layouts",
    "Plan": "plans",
    "SpikeSchedule": "spike.schedule",
    "compare": "quality.comparison",
    "load_": "checkpoints.load",
    "plan": "quality.planning",
    "quantize_": "inplace",
    "read_checkpoint": "checkpoints.reader",
    "register_candidate": "ops.registry",
    "register_layout": "layouts",
    "save": "checkpoints.save",
}

__all__ = [
    "CheckpointError",
    "Layout",
    "Plan",
    "QinductorConfig",
    "QinductorError",
    "QinductorWarning",
    "SpikeSchedule",
    "compare",
    "load_",
    "ops",
    "plan",
    "quantize_",
    "read_checkpoint",
    "register_candidate",
    "register_layout",
    "report",
    "save",
]

_pretrained.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))
