import os
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import qinductor
from qinductor import passes
from qinductor.cuda import nvrtc
from qinductor.ops import fused
from qinductor.options import Options

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# What quantizing both operands of one layer leaves, in dB, less a margin for the worst of many rows.
SQNR = {"fp8": 24, "int8": 35}


def compiled(model, dynamic=None, fullgraph=True, **options):
    options = {"min_features": 0, **options}
    return torch.compile(model, backend="qinductor", dynamic=dynamic, fullgraph=fullgraph, options=options)


def compiler_log(source):
    """With a driver, NVRTC has a cache of its own since 12.9, and logs nothing for what it finds there."""
    uncached = (b"--no-cache",) * (nvrtc._version() >= (12, 9))
    with mock.patch.object(nvrtc, "_OPTIONS", nvrtc._OPTIONS + uncached):
        return nvrtc.build(source)[1]


class Rewriter:
    """A backend that runs the passes, then the rewritten graph eagerly: each op by its definition."""

    def __init__(self, model, dynamic=None, selector=None, **options):
        self.options, self.selector = Options.read({"min_features": 0, **options}, {}), selector
        self.run = torch.compile(model, backend=self.backend, fullgraph=True, dynamic=dynamic)
        self.graphs = []

    def backend(self, gm, example_inputs):
        rewritten = passes.rewrite(gm, example_inputs, self.options, self.selector)
        self.graphs.append(rewritten)
        return rewritten.inputs.adapt(rewritten.gm)

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    @property
    def fusions(self):
        return dict(self.graphs[-1].context.fusions)

    @property
    def layers(self):
        return {layer.name: layer.scheme or layer.reason for layer, _ in self.graphs[-1].context.layers}

    @property
    def ops(self):
        """The qinductor ops of the last graph, in order, each with its recipe."""
        calls = [node for node in self.graphs[-1].gm.graph.nodes if node.target in fused.DEFINITIONS]
        recipes = [next((arg for arg in node.args if isinstance(arg, str)), "") for node in calls]
        return [(node.target._opname, recipe) for node, recipe in zip(calls, recipes, strict=True)]


def without_interpreter(**variables):
    """The environment for a new process in which Triton compiles."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables


def cloned(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def sqnr(actual, expected, dim=None):
    """Signal to noise, in dB: of the whole tensor, or of the worst slice along ``dim``."""
    assert actual.shape == expected.shape
    signal, noise = expected.double(), actual.double() - expected.double()
    ratio = signal.square().sum(dim) / noise.square().sum(dim).clamp(min=1e-300)
    return (10 * ratio.log10()).min().item()


def assert_rows_close(actual, expected, decibels):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if expected.numel():
        assert sqnr(actual, expected, -1) >= decibels


def assert_block_agrees(run, block, arguments, residuals, decibels):
    """Compares what the block adds to its input, since the residual stream would hide errors."""
    theirs, ours = cloned(arguments), cloned(arguments)
    for actual, expected, residual in zip(run(*ours), block(*theirs), residuals, strict=True):
        assert actual.dtype == expected.dtype
        assert sqnr(actual.float() - residual, expected.float() - residual, -1) > decibels
    assert sqnr(ours[0], theirs[0]) > decibels  # ComfyUI's blocks write to it


def schemes():
    return [layer.scheme for layer in qinductor.report().layers]


def fusions():
    """Without those that only an H100 makes."""
    found = qinductor.report().fusions
    return {name: count for name, count in found.items() if not name.startswith(("ssb_", "gemm+norm"))}


def assert_ran_on_kernels():
    choices = [kernel.choice for kernel in qinductor.report().kernels]
    assert choices
    assert not [choice for choice in choices if "definition" in choice and "no rows" not in choice]
