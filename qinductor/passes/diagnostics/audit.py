"""The warnings that hold of a model and not of one graph: of idle options, and of bytes left in float.

A model may be many graphs, and nothing tells which is the last. So their findings add up as they run, until
every compiled part of the model has run to its end or, failing that, until the model is called again.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from qinductor import _torch, reporting
from qinductor.passes.analysis.matrices import rows_outside_graphs
from qinductor.passes.context import Context
from qinductor.passes.diagnostics.idle import describe, idle_options, skip_label
from qinductor.reporting import Kernel, Layer

# Stands among the labels of idle options for the other warning.
MOST_BYTES = "most bytes"

_since_reset: tuple[reporting.Report | None, dict[Hashable, "_Audit"]] = None, {}


def audited(run: Callable[..., Any], context: Context, kernels: Mapping[int, Kernel]) -> Callable[..., Any]:
    """A compiled graph, which gives the model's warnings if it turns out to be the last."""
    call, idle = context.call, idle_options(context, {**context.kernels, **kernels})
    root = call.callers[-1] if call.callers else call.model
    parts = {id(part) for part in _torch.compiled_parts(root)} if call.callers and root is not None else set()
    is_alone = not call.callers or parts == {id(call.model)}
    is_only_graph = is_alone and context.is_whole_call
    key = _key(call.function if root is None else root, context, by_identity=is_only_graph)
    audit = _audits().setdefault(key, _Audit(context.options.strict))
    # What is left in float on purpose counts as taken.
    rows = [replace(x, scheme="float") if x.name in context.exemptions else x for x, _ in context.layers]
    audit.explained = set(context.explained) if is_only_graph else audit.explained | context.explained
    if is_only_graph:
        audit.add(idle, rows)
        audit.conclude()
    if audit.is_over:
        return run
    if is_alone and call.model is not None:  # the names of all its layers are known
        globs: dict[str, list[str]] = {
            label: [] for glob in context.options.own_skips if (label := skip_label(glob)) in idle
        }
        audit.warn_of(globs)
        audit.expect(call.model)
    ends_part = call.at_top and not context.ends_in_break

    def run_and_audit(*args: Any) -> Any:
        if not audit.is_over:
            audit.saw(args)
            audit.ran(idle, rows, None if is_alone else parts, ends_part=ends_part)
        return run(*args)

    return run_and_audit


def _audits() -> dict[Hashable, "_Audit"]:
    """Those since ``torch.compiler.reset()``, which also starts a new report."""
    global _since_reset
    if _since_reset[0] is not reporting.current():
        _since_reset = reporting.current(), {}
    return _since_reset[1]


def _key(root: Any, context: Context, *, by_identity: bool) -> Hashable:
    """Models of one class share their graphs, and so must share what is known of them."""
    kind = getattr(root, "__code__", None) or type(root)
    size = sum(1 for _ in root.modules()) if hasattr(root, "modules") else 0
    identity = weakref.ref(root) if by_identity and root is not None else None
    return identity, id(kind), size, repr(context.options)


class _Audit:
    def __init__(self, strict: bool) -> None:
        self.is_over = False
        self.explained: set[str] = set()  # the idle options that another warning accounts for
        self._strict = strict
        self._idle: dict[str, list[str]] | None = None
        self._rows: list[Layer] = []
        self._runs = 0
        self._finished: set[int] = set()
        self._first_calls: dict[int, object] = {}  # by thread
        self._unseen: dict[int, Layer] | None = None  # by the identity of the weight

    def expect(self, model: nn.Module) -> None:
        """Dynamo may give up on a function, and the layers that it calls are then in no graph."""
        if self._unseen is None:
            self._unseen = rows_outside_graphs(model)

    def saw(self, inputs: Sequence[Any]) -> None:
        for given in inputs if self._unseen else ():
            (self._unseen or {}).pop(id(given), None)

    def add(self, idle: Mapping[str, list[str]], rows: list[Layer]) -> None:
        """An option is idle if it is so in every graph. A graph's weights count anew in each run."""
        known = idle if self._idle is None else self._idle
        self._idle = {
            label: [*dict.fromkeys([*known[label], *idle[label]])] for label in known if label in idle
        }
        self._rows += [replace(row, graph=self._runs) for row in rows]
        self._runs += 1

    def ran(
        self, idle: Mapping[str, list[str]], rows: list[Layer], parts: set[int] | None, *, ends_part: bool
    ) -> None:
        call = _torch.outermost_call()
        is_called_again = self._first_calls.setdefault(threading.get_ident(), call) is not call
        self.add(idle, rows)
        if ends_part:
            self._finished.add(id(_torch.compiled_call().model))
        is_last = ends_part and (parts is None or (bool(parts) and parts <= self._finished))
        if is_last or is_called_again:
            self.conclude()

    def warn_of(self, idle: Mapping[str, list[str]]) -> None:
        if idle := {label: reasons for label, reasons in idle.items() if label not in self.explained}:
            reporting.warn(describe(idle), strict=self._strict)
            self.explained.update(idle)

    def conclude(self) -> None:
        """Under ``strict`` it is never over, so that each call raises."""
        report, unseen, self._unseen = reporting.current(), self._unseen or {}, {}
        told = {layer.name for layer in report.layers} if unseen else ()
        report.layers += [replace(x, graph=report.graphs - 1) for x in unseen.values() if x.name not in told]
        self.warn_of(self._idle or {})
        if MOST_BYTES not in self.explained and (message := reporting.most_bytes_left(self._rows)):
            reporting.warn(message, strict=self._strict, advice=reporting.MOST_BYTES_ADVICE)
        self.is_over, self._rows = True, []
