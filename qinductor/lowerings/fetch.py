"""Lower ``fetch`` to a call whose result Inductor frees after its last use, but never reuses."""

from typing import Any

from qinductor import _torch
from qinductor.weights import fetching

# Cached code calls it by name, so it must exist even when no lowering runs.
_PART = _torch.ExternKernelChoice(fetching.part, name="qinductor_fetch")


@_torch.register_lowering(fetching.FETCH, type_promotion_kind=None)
def fetch(ticket: Any, index: int, *form: Any) -> Any:
    return _torch.borrowed(fetching.FETCH, _PART.call_name(), ticket, index, *form)
