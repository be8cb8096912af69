"""The log of the passes: each one's time and matches at INFO, and the graph that it leaves at DEBUG.

``TORCH_LOGS=qinductor`` and ``TORCH_LOGS=+qinductor`` set those levels, and so does ``QINDUCTOR_LOG``.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.fx import Graph

_LEVELS = {"passes": logging.INFO, "graphs": logging.DEBUG}

log = logging.getLogger("qinductor")
# A program that logs at INFO, as ComfyUI does, has not asked for this log.
log.setLevel(log.level or logging.WARNING)


def configure(environ: Mapping[str, str]) -> None:
    if not (wanted := environ.get("QINDUCTOR_LOG", "").strip().lower()):
        return
    if wanted not in _LEVELS:
        raise ValueError(f"qinductor: QINDUCTOR_LOG={wanted!r}: must be {' or '.join(_LEVELS)}")
    log.setLevel(_LEVELS[wanted])
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


@contextmanager
def logged(name: str, graph: Graph, matches: Callable[[], Counter[str]] = Counter) -> Iterator[None]:
    """Log the pass that runs inside. ``matches`` counts what all passes so far have matched."""
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    earlier, text, before, start = matches(), str(graph), set(graph.nodes), time.perf_counter()
    yield
    milliseconds, after = 1e3 * (time.perf_counter() - start), set(graph.nodes)
    found = "".join(f", {count} x {match}" for match, count in (matches() - earlier).items())
    log.info(
        "%s: %.1f ms, +%d -%d nodes%s", name, milliseconds, len(after - before), len(before - after), found
    )
    if log.isEnabledFor(logging.DEBUG) and str(graph) != text:
        log_graph(f"after {name}", graph)


def log_graph(title: str, graph: Graph) -> None:
    if log.isEnabledFor(logging.DEBUG):
        log.debug("the graph %s:\n%s\n", title, graph.python_code("self").src.strip())
