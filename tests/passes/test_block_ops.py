"""The halves of FLUX's blocks are offered to registered ops, and run on the CUDA GEMM."""

from unittest import mock

import pytest
import torch
from block_definitions import Definitions
from diffusers.models.embeddings import apply_rotary_emb
from helpers import Rewriter, assert_block_agrees, assert_ran_on_kernels, cloned, compiled, sqnr
from models import Reference, SingleBlock, flux_block, randomize
from torch.utils._pytree import tree_leaves

import qinductor
from qinductor.autotune import selector
from qinductor.lowerings import zero_copy
from qinductor.ops import block_ops, fused
from qinductor.passes.analysis import nodes

COUNT = {"single": 1, "double": 2}


def offered(fusions):
    return fusions.get("ssb_prepare", 0), fusions.get("ssb_finish", 0)


def calls(run):
    """Those whose values are used. A dynamic graph keeps others for their sizes, which Inductor drops."""
    ops, graph = (*fused.DEFINITIONS, *block_ops.DEFINITIONS), run.graphs[-1].gm.graph
    used = {graph.output_node()}
    for node in reversed(graph.nodes):
        if used & node.users.keys() and any(map(torch.is_tensor, tree_leaves(nodes.value(node)))):
            used.add(node)
    return [node.target._opname for node in graph.nodes if node in used and node.target in ops]


@pytest.mark.parametrize("kind", COUNT)
@pytest.mark.parametrize(
    ("spelling", "scheme", "heads", "head_dim", "dynamic"),
    [
        pytest.param("diffusers", "fp8", 2, 32, False, marks=pytest.mark.short),
        ("diffusers", "int8", 1, 48, True),
        ("diffusers fused", "int8", 4, 12, False),
        ("bfl", "fp8", 3, 16, True),
        ("comfyui", "fp8", 2, 24, True),
    ],
)
def test_the_halves_take_over_and_change_no_bit(spelling, kind, scheme, heads, head_dim, dynamic):
    block, arguments, _ = flux_block(spelling, kind, heads, head_dim, 3 if kind == "single" else 1, 19, 23)
    expected = Rewriter(block, dynamic, scheme=scheme)(*cloned(arguments))
    torch.compiler.reset()
    run = Rewriter(block, dynamic, Definitions(), scheme=scheme)
    torch.testing.assert_close(run(*cloned(arguments)), expected, rtol=0, atol=0)
    assert offered(run.fusions) == (COUNT[kind], COUNT[kind])
    between = ["quantize", "scaled_mm", "quantize"] * 2 if kind == "double" else []
    assert sorted(calls(run)) == sorted(["ssb_prepare", "ssb_finish"] * COUNT[kind] + between)


def test_the_fake_kernels_describe_the_results():
    block, arguments, _ = flux_block("diffusers", "single", 3, 16)
    run = Rewriter(block, selector=Definitions(), scheme="int8")
    run(*arguments)
    for op in block_ops.DEFINITIONS:
        (node,) = run.graphs[0].gm.graph.find_nodes(op="call_function", target=op)
        given = torch.fx.map_arg(
            node.kwargs, lambda x: torch.ones(nodes.value(x).shape).to(nodes.value(x).dtype)
        )
        torch.library.opcheck(op, (), dict(given), test_utils=("test_schema", "test_faketensor"))


class NormsOnlyQ(SingleBlock):
    def qkv(self, projected):
        q, k, v = self.style.heads(projected, self.count)
        return self.query_norm(q).to(v), k, v


class TurnsKOtherwise(SingleBlock):
    def attend(self, q, k, v, matrices):
        q, k = self.style.rope(q, matrices), self.style.rope(k, matrices.flip(2))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class ReadsQAgain(SingleBlock):
    def qkv(self, projected):
        q, k, v = super().qkv(projected)
        return q, k, v + self.style.heads(projected, self.count)[0]


class HasVFirst(SingleBlock):
    def qkv(self, projected):
        v, q, k = self.style.heads(projected, self.count)
        return self.query_norm(q).to(v), self.key_norm(k).to(v), v


@pytest.mark.parametrize("near_miss", [NormsOnlyQ, TurnsKOtherwise, ReadsQAgain, HasVFirst])
def test_a_near_miss_keeps_its_fused_ops(near_miss):
    _, arguments, _ = flux_block("bfl", "single")
    block = randomize(near_miss(Reference, 2, 32)).bfloat16()
    expected = Rewriter(block, scheme="fp8")(*arguments)
    torch.compiler.reset()
    run = Rewriter(block, selector=Definitions(), scheme="fp8")
    assert torch.equal(run(*arguments)[0], expected[0])
    assert offered(run.fusions) == (0, 1)


def test_one_projection_is_not_two_streams():
    qkv, norms = torch.nn.Linear(64, 192), [torch.nn.RMSNorm(32, 1e-6) for _ in range(2)]

    def heads(x, cos, sin):
        *q_and_k, v = qkv(x).unflatten(-1, (3, 2, 32)).unbind(2)
        joined = (torch.cat([norm(part) for norm in norms], 1) for part in q_and_k)
        return *(apply_rotary_emb(part, (cos, sin), sequence_dim=1) for part in joined), v

    arguments = torch.randn(1, 20, 64), torch.rand(40, 32), torch.rand(40, 32)
    run = Rewriter(heads, selector=Definitions(), scheme="int8")
    assert min(map(sqnr, run(*arguments), heads(*arguments))) > 30
    assert offered(run.fusions) == (0, 0)
    assert calls(run).count("map_rows") == 2


def test_the_streams_of_a_batch_are_not_prepared_apart():
    block, arguments, residuals = flux_block("diffusers", "double", batch=2, text=9)
    run = Rewriter(block, selector=Definitions(), scheme="int8")
    assert_block_agrees(run, block, arguments, residuals, 25)
    assert offered(run.fusions) == (0, 2)


@pytest.mark.parametrize("shares", [False, True])
def test_any_gelu_mlp_is_a_second_half_unless_its_hidden_values_are_read(shares):
    up, down, x = torch.nn.Linear(32, 64), torch.nn.Linear(64, 48), torch.randn(20, 32)

    def mlp(x):
        hidden = up(x)
        return down(torch.nn.functional.gelu(hidden)) + (hidden[:, :48] if shares else 0)

    run = Rewriter(mlp, selector=Definitions(), scheme="int8")
    assert sqnr(run(x), mlp(x)) > 30
    assert offered(run.fusions) == (0, not shares)


@pytest.mark.parametrize(
    ("spelling", "kind", "scheme", "dtype", "batch", "dynamic"),
    [
        pytest.param("diffusers", "single", "fp8", torch.bfloat16, 1, False, marks=pytest.mark.short),
        ("comfyui", "single", "int8", torch.float16, 2, True),
        ("diffusers", "double", "fp8", torch.bfloat16, 1, True),
    ],
)
def test_blocks_run_on_the_cuda_gemm(hopper, monkeypatch, spelling, kind, scheme, dtype, batch, dynamic):
    monkeypatch.delattr(selector.Autotuner, "_measure")  # they round in their own way, so no clock may decide
    sizes = {"heads": 2, "head_dim": 32, "batch": batch, "text": 19, "dtype": dtype, "device": hopper}
    block, arguments, residuals = flux_block(spelling, kind, image=70, **sizes)
    run = compiled(block, dynamic=dynamic, scheme=scheme)
    with mock.patch.object(
        zero_copy, "_allocate_end_to_end", wraps=zero_copy._allocate_end_to_end
    ) as adjoined:
        assert_block_agrees(run, block, arguments, residuals, 19 if scheme == "fp8" else 30)
    assert adjoined.call_count == (3 if kind == "double" else 0)
    if dynamic:
        assert_block_agrees(run, block, *flux_block(spelling, kind, image=5, **sizes)[1:], 19)
    report = qinductor.report()
    assert (report.graphs, report.notes) == (1, [])
    assert offered(report.fusions) == (COUNT[kind], COUNT[kind] * (scheme == "fp8"))
    choices = {kernel.op: kernel.choice for kernel in report.kernels}
    assert choices["scaled_mm[norm+rope]"].startswith("cuda")
    assert choices.get("scaled_mm_quantize[gelu]", "").startswith("cuda") == (scheme == "fp8")
    assert {bool(layer.kernel) for layer in report.layers if layer.scheme} == {True}
    assert_ran_on_kernels()


@pytest.mark.gpu
def test_cuda_graphs_capture_the_halves(hopper):
    sizes = {"heads": 2, "head_dim": 128, "text": 77, "image": 300, "device": hopper}
    block, *_ = flux_block("diffusers", "single", **sizes)
    run = compiled(block, scheme="fp8", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        assert_block_agrees(run, block, *flux_block("diffusers", "single", **sizes)[1:], 19)
    assert offered(qinductor.report().fusions) == (1, 1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node
