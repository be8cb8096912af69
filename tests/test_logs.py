"""The log shows each pass's time, matches and graph, and only when it is asked for."""

import logging
import re
import subprocess
import sys

import pytest
import torch
from helpers import compiled, without_interpreter
from torch import nn

from qinductor import logs, passes


def compile_a_block():
    block = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    compiled(lambda x: block(x))(torch.randn(20, 32))


@pytest.fixture(autouse=True)
def _restore_the_level():
    level = logs.log.level
    yield
    logs.log.setLevel(level)


def test_every_pass_is_logged_with_its_matches(caplog, monkeypatch):
    monkeypatch.setenv("QINDUCTOR_LOG", "passes")
    compile_a_block()
    lines = dict(x.getMessage().split(": ", 1) for x in caplog.records if x.name == "qinductor")
    assert list(lines)[: len(passes.PASSES)] == [run.__name__ for run in passes.PASSES]
    assert all(re.match(r"\d+\.\d ms, \+\d+ -\d+ nodes", line) for line in lines.values())
    assert lines["quantize_linears"].endswith("nodes, 1 x int8 linear")
    assert lines["absorb_producers"].endswith("+0 -1 nodes, 1 x norm+quantize")
    assert lines["normalize_rope"].endswith("+0 -0 nodes")


def test_the_graph_is_logged_after_each_pass_that_changed_it(caplog, monkeypatch):
    monkeypatch.setenv("QINDUCTOR_LOG", "graphs")
    compile_a_block()
    graphs = dict(text.split(":\n", 1) for text in caplog.messages if text.startswith("the graph"))
    assert "functional.layer_norm" in graphs["the graph from Dynamo"]
    assert "'rotate(layer_norm(t0" in graphs["the graph after absorb_producers"]
    assert "the graph after normalize_rope" not in graphs


def test_a_program_that_logs_everything_gets_nothing(caplog):
    with caplog.at_level(logging.DEBUG):
        compile_a_block()
    assert [record for record in caplog.records if record.name == "qinductor"] == []


def test_a_bad_value_is_named():
    with pytest.raises(ValueError, match="QINDUCTOR_LOG='all': must be passes or graphs"):
        logs.configure({"QINDUCTOR_LOG": "all"})


@pytest.mark.slow
@pytest.mark.parametrize("variable", [{"TORCH_LOGS": "+qinductor"}, {"QINDUCTOR_LOG": "graphs"}])
def test_either_variable_prints_to_stderr(variable):
    code = """if True:
        import torch
        layer = torch.nn.Linear(32, 32).requires_grad_(False)
        torch.compile(layer, backend="qinductor", options={"min_features": 0})(torch.randn(20, 32))
    """
    environ = without_interpreter(**variable)
    result = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True)
    assert result.stderr.count("1 x int8 linear") == 1, result.stderr
    assert "torch.ops.qinductor.scaled_mm" in result.stderr
