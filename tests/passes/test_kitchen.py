"""comfy-kitchen's fused ops, which are stood in for by ops of their names and signatures."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, sqnr

from qinductor.passes.analysis import nodes

ops = torch.ops.comfy_kitchen


def turned(x, matrices, halves, weight=None, eps=1e-6, width=0):
    x = x if weight is None else F.rms_norm(x, x.shape[-1:], weight, eps)
    front, rest = x.float().tensor_split([width or x.shape[-1]], -1)
    pairs = front.unflatten(-1, (2, -1)).mT if halves else front.unflatten(-1, (-1, 2))
    pairs = (matrices[:, : x.shape[1]].float() @ pairs[..., None])[..., 0]
    return torch.cat([(pairs.mT if halves else pairs).flatten(-2), rest], -1).to(x.dtype)


def in_place(q, k, matrices, q_scale, k_scale=None, epsilon=1e-6, rot_dim=0):
    for x, weight in ((q, q_scale), (k, q_scale if k_scale is None else k_scale)):
        x.copy_(turned(x, matrices, True, weight, epsilon, rot_dim))


NORMED = "Tensor freqs_cis, Tensor q_scale, Tensor? k_scale=None, float epsilon=1e-06"
DEFINITIONS = {
    "apply_rope_split_half1(Tensor x, Tensor freqs_cis) -> Tensor": lambda x, table: turned(x, table, True),
    f"rms_rope(Tensor q, Tensor k, {NORMED}) -> (Tensor, Tensor)": lambda q, k, table, weight: (
        turned(q, table, False, weight),
        turned(k, table, False, weight),
    ),
    f"rms_rope_split_half_(Tensor(a!) q, Tensor(b!) k, {NORMED}, SymInt rot_dim=0) -> ()": in_place,
    "rms_adaln(Tensor x, Tensor scale, Tensor shift, float eps) -> Tensor": lambda x, scale, shift, eps: (
        F.rms_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift
    ),
}


@pytest.fixture(scope="module", autouse=True)
def _kitchen():
    library = torch.library.Library("comfy_kitchen", "FRAGMENT")
    for schema, definition in DEFINITIONS.items():
        if not hasattr(ops, name := schema.partition("(")[0]):
            library.define(schema)
            library.impl(name, definition, "CompositeExplicitAutograd")
    yield
    library._destroy()


class Block(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.qkv, self.weight, self.finish = (
            torch.nn.Linear(64, 192),
            torch.nn.Parameter(torch.rand(32)),
            finish,
        )

    def forward(self, x, table):
        qkv = self.qkv(ops.rms_adaln(x, x[:, :1], x[:, 1:2], 1e-5))
        return self.finish(qkv, *(part.view(1, -1, 2, 32) for part in qkv.split(64, -1)), table, self.weight)


def paired(qkv, q, k, v, table, weight):
    return *ops.rms_rope(q, k, table, weight), v + 1


def halved(qkv, q, k, v, table, weight):
    return (ops.apply_rope_split_half1(F.rms_norm(q, (32,), weight), table),)


def written(qkv, q, k, v, table, weight):
    ops.rms_rope_split_half_(q, k, table, weight, 2 * weight, 1e-5, 24)
    return (q[0].transpose(0, 1) @ k[0].permute(1, 2, 0), v + 1)


def written_and_seen(qkv, q, k, v, table, weight):
    return *written(qkv, q, k, v, table, weight), qkv + 1


def run_block(finish, pairs, tokens=9):
    block, given = Block(finish), (torch.randn(1, 9, 64), torch.randn(1, tokens, 1, pairs, 2, 2))
    run = Rewriter(block, scheme="int8")
    for actual, expected in zip(run(*given), block(*given), strict=True):
        assert sqnr(actual, expected) > 30
    return run.fusions, [nodes.name_of(node) or str(node.target) for node in run.graphs[0].gm.graph.nodes]


@pytest.mark.parametrize(
    ("finish", "pairs", "ropes", "copies"),
    [(paired, 16, 2, 0), (halved, 16, 1, 0), (written, 12, 2, 0), (written_and_seen, 12, 2, 2)],
)
def test_its_ops_become_our_steps(finish, pairs, ropes, copies):
    fusions, names = run_block(finish, pairs)
    assert fusions == {"norm+modulate+quantize": 1, "norm+rope": ropes}
    assert names.count("copy_") == copies
    assert not [name for name in names if "kitchen" in name]


def test_a_table_that_is_longer_than_the_tokens_is_left_to_it():
    fusions, names = run_block(paired, 16, tokens=12)
    assert "norm+rope" not in fusions
    assert "comfy_kitchen.rms_rope" in names


@pytest.mark.parametrize(("view", "returned"), [*itertools.product([False, True], repeat=2)])
def test_a_stream_that_is_written_in_place_is_written_once(view, returned):
    layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2))

    def block(x, gate):
        first = x[0] if view else gate
        for layer in layers:
            x[:].addcmul_(layer(F.rms_norm(x, (64,))), gate)
        return first + 1, x[1] if returned else x

    run, (ours, gate) = Rewriter(block, scheme="int8"), (torch.randn(5, 64), torch.randn(64))
    theirs = ours.clone()
    actual, expected = run(ours, gate), block(theirs, gate)
    assert all(sqnr(*pair) > 35 for pair in zip((ours, *actual), (theirs, *expected), strict=True))
    assert actual[1].untyped_storage() is ours.untyped_storage()
    writes = [*map(nodes.name_of, run.graphs[0].gm.graph.nodes)].count("copy_")
    assert writes == (2 if view or returned else 1)
