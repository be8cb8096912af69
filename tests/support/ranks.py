"""Run a model on two gloo ranks, and print for each how it compares with one process.

python tests/ranks.py FOLDER CASE...
"""

import copy
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from helpers import Rewriter, compiled, sqnr
from models import tiny_flux, tiny_flux_inputs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import qinductor


class Mlp(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.gate, self.up, self.down = nn.Linear(64, hidden), nn.Linear(64, hidden), nn.Linear(hidden, 64)

    def forward(self, x):
        h = self.norm(x)
        return self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def facts(layers, fusions, errors):
    quantized = {layer.name: [layer.in_features, layer.out_features] for layer in layers if layer.scheme}
    return {"quantized": quantized, "fusions": dict(fusions), "decibels": errors}


def rewriter_facts(run, errors):
    context = run.graphs[-1].context
    return facts([layer for layer, _ in context.layers], context.fusions, errors)


def tensor_parallel(mesh):
    """Under Inductor, at several sizes, and with a change to a weight."""
    whole = Mlp()
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)
    run, errors = compiled(model, dynamic=True, scheme="int8"), []
    for tokens, factor in ((20, 1), (20, -2), (27, 1), (33, 1)):
        if factor != 1:
            model.up.weight.data.mul_(factor), whole.up.weight.data.mul_(factor)
        x = torch.randn(2, tokens, 64)
        errors.append(sqnr(run(x), whole(x), -1))
    report = qinductor.report()
    return facts(report.layers, report.fusions, errors) | {"work": [report.graphs, report.quantizations]}


def uneven_and_by_sequence(mesh):
    """DTensors from layer to layer, and shards of 65 and 64 columns."""
    whole, x = Mlp(129), torch.randn(2, 20, 64)
    plan = {
        "norm": SequenceParallel(),
        "gate": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Replicate()),
    }
    run = Rewriter(parallelize_module(copy.deepcopy(whole), mesh, plan), scheme="int8")
    y = run(x.chunk(2, 1)[dist.get_rank()].contiguous())
    return rewriter_facts(run, [sqnr(y, whole(x), -1)])


def diffusers_flux(config, stored=False):
    model, inputs = tiny_flux(1, 1), tiny_flux_inputs(40)
    inputs |= {"encoder_hidden_states": torch.randn(1, 36, 32), "txt_ids": torch.zeros(36, 3)}
    expected, run = model(**inputs)[0], Rewriter(None, scheme="int8")
    if stored:
        qinductor.quantize_(model, scheme="int8", min_features=0)
    # diffusers insists on an accelerator, though all that it then does works on the CPU.
    with (
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("cpu")),
        mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ["cpu"]),
    ):
        model.enable_parallelism(config=config)
    model.compile_repeated_blocks(backend=run.backend)
    error = sqnr(model(**inputs)[0], expected, -1)
    layers = [layer for graph in run.graphs for layer, _ in graph.context.layers]
    return facts(layers, run.graphs[-1].context.fusions, [error])


def diffusers_tensor_parallel(mesh):
    from diffusers import TensorParallelConfig

    return diffusers_flux(TensorParallelConfig(mesh=mesh))


def context_parallel(mesh, stored=False):
    from diffusers import ContextParallelConfig

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    return diffusers_flux(ContextParallelConfig(ulysses_degree=2, mesh=mesh), stored)


def stored_context_parallel(mesh):
    return context_parallel(mesh, stored=True)


def stored_tensor_parallel(mesh):
    said = []
    for call in (
        lambda: parallelize_module(
            qinductor.quantize_(Mlp(), min_features=0), mesh, {"up": ColwiseParallel()}
        ),
        lambda: qinductor.quantize_(
            parallelize_module(Mlp(), mesh, {"up": ColwiseParallel()}), min_features=0
        ),
    ):
        try:
            call()
        except qinductor.QinductorError as error:
            said.append(str(error))
    return said


@torch.no_grad()
def main(rank, folder, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=2)
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for case in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        results[case] = globals()[case](mesh)
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1], sys.argv[2:]), nprocs=2)
