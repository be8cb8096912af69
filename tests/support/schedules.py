"""Which variant of a graph each step of a schedule runs."""

import pytest

from qinductor import lowerings
from qinductor.lowerings.choices import Chosen
from qinductor.ops import key_blocks


@pytest.fixture
def variants(monkeypatch):
    """Leaves out Inductor, and notes each graph that runs."""
    ran = []

    def compile_graph(gm, *_):
        return lambda *inputs: ran.append(gm) or gm(*inputs), Chosen()

    monkeypatch.setattr(lowerings, "compile_graph", compile_graph)
    return ran


def kind_of(gm):
    if gm.graph.find_nodes(op="call_function", target=key_blocks.SELECT_BLOCKS):
        return "s"
    return "r" if gm.graph.find_nodes(op="placeholder")[-1].name.startswith("attended") else "d"


def kinds(ran):
    """Dense, sparse or reusing: a letter for each call since the last look."""
    letters = "".join(map(kind_of, ran))
    ran.clear()
    return letters
