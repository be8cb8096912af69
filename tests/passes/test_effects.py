"""A write is seen by whichever call it is made, and through whichever alias."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, compiled, sqnr
from torch import nn
from torch.utils._pytree import tree_leaves

import qinductor


@torch.library.custom_op("tests::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


# A composite that does not own up to its write.
torch.library.define("tests::negated", "(Tensor x) -> Tensor")
torch.library.impl("tests::negated", "CompositeImplicitAutograd", lambda x: x.neg_() * 1)


@torch.compiler.allow_in_graph
def negate_unseen(x):
    return x.neg_()


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.function = nn.Linear(64, 64, bias=False), forward
        self.register_buffer("scale", torch.rand(1, 64) + 2)
        self.register_buffer("shift", torch.randn(64))
        self.register_buffer("row", torch.ones(1))

    def forward(self, x):
        return self.function(self, x)


def checked(forward, run=Rewriter):
    """Runs a model twice beside its eager twin, and compares their outputs and buffers."""
    model = Model(forward)
    twin, run = copy.deepcopy(model), run(model, scheme="int8")
    model.row, twin.row = model.a.weight.data[3:40], twin.a.weight.data[3:40]
    for _ in range(2):
        x = torch.randn(20, 64)
        ours, theirs = ((call(x.clone()), *m.buffers()) for call, m in ((run, model), (twin, twin)))
        for got, want in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            assert sqnr(got, want) > 30
    return run


def planes(t):
    return 9 + 5 * torch.arange(t.numel() * 6.0).view(2, t.numel(), 3).sin()


def rows(t):
    return torch.arange(len(t))


def statistics(t):
    return t.view(-1), torch.ones(t.numel())


def setitem(t):
    t[:] = -3 * t


WRITES = {
    "embedding": lambda t: F.embedding(rows(t), t, max_norm=0.1),
    "embedding_bag": lambda t: F.embedding_bag(rows(t)[None], t, max_norm=0.1),
    "batch_norm": lambda t: F.batch_norm(planes(t), *statistics(t), training=True, momentum=0.9),
    "torch.batch_norm": lambda t: torch.batch_norm(
        planes(t), None, None, *statistics(t), True, 0.9, 1e-5, False
    ),
    "native_batch_norm": lambda t: torch.native_batch_norm(
        planes(t), None, None, *statistics(t), True, 0.9, 1e-5
    ),
    "instance_norm": lambda t: F.instance_norm(planes(t), *statistics(t), momentum=0.9),
    "out": lambda t: torch.mul(t, -2, out=t),
    "inplace": lambda t: F.hardtanh(t, -0.01, 0.01, True),
    "foreach": lambda t: torch._foreach_mul_([t * 1, t], -2),
    "setitem": setitem,
    "custom op": negate_,
    "composite op": lambda t: torch.ops.tests.negated(t),
    "unknown function": negate_unseen,
}
ALIASES = {
    "to": lambda t: t.to(torch.float32),
    "contiguous": lambda t: t.contiguous(),
    "dropout": lambda t: F.dropout(t, 0.5, training=False),
    "alpha_dropout": lambda t: F.alpha_dropout(t, 0.5, training=False),
    "type_as": lambda t: t.type_as(t * 2),
    "data": lambda t: t.data,
    "einsum": lambda t: torch.einsum("ij->ji", t),
    "second of two": lambda t: torch.broadcast_tensors(t * 1, t)[1],
}
ROUTES = WRITES | {
    f"through {name}": lambda t, alias=alias: alias(t).mul_(-2) for name, alias in ALIASES.items()
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_weight_that_the_graph_writes_stays_in_float(route):
    def forward(m, x):
        written = ROUTES[route](m.a.weight)
        return m.a(x), [y for y in tree_leaves(written) if y is not None]

    assert checked(forward).layers == {"a": "the graph may write to the weight"}


@pytest.mark.parametrize("route", WRITES)
def test_no_step_moves_past_a_write_to_its_operand(route):
    def forward(m, x):
        h = F.layer_norm(x, (64,)) * (1 + m.scale) + m.shift
        written = WRITES[route](m.scale)
        return m.a(h), [y for y in tree_leaves(written) if y is not None]

    run = checked(forward)
    assert (run.layers["a"], run.fusions) == ("int8", {})


READS = {
    "embedding": lambda t: F.embedding(rows(t), t),
    "batch_norm": lambda t: F.batch_norm(planes(t), t.view(-1), t.view(-1).abs()),
    "instance_norm": lambda t: F.instance_norm(planes(t), weight=t.view(-1)),
    "the source of a write": lambda t: torch.mul(t, 2, out=torch.empty_like(t)),
}


@pytest.mark.parametrize("read", READS)
def test_a_call_that_only_reads_costs_no_layer(read):
    def forward(m, x):
        h = F.layer_norm(x, (64,)) * (1 + m.scale) + m.shift
        other = READS[read](m.a.weight)
        return m.a(h), other

    run = checked(forward)
    assert run.layers == {"a": "int8"}
    assert run.fusions == ({} if "write" in read else {"norm+modulate+quantize": 1})


def test_a_write_to_a_buffer_in_the_weights_memory():
    run = checked(lambda m, x: (m.row.mul_(-2), m.a(x)))
    assert run.layers == {"a": "the graph may write to the weight"}


def test_a_copy_stays_one_when_a_fusion_changes_its_sources_strides():
    def forward(m, x):
        y = x.T.contiguous().T + m.scale * m.a(x)
        return y.contiguous().zero_() + y

    assert checked(forward).fusions == {"gemm+gate+residual": 1}


def test_a_hidden_write_to_a_stored_weight_raises():
    model = qinductor.quantize_(Model(lambda m, x: (WRITES["embedding"](m.a.weight), m.a(x))), min_features=0)
    with pytest.raises(Exception, match=r"writes to .* quantized weight"):
        Rewriter(model)(torch.randn(20, 64))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hidden_writes_give_what_stock_inductor_gives(mode):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(32, 64, max_norm=1), nn.BatchNorm1d(64, momentum=0.9)
            self.a, self.out = nn.Linear(64, 64), nn.Linear(64, 32)
            self.out.weight = self.table.weight

        def forward(self, ids):
            x = self.table(ids)
            h = F.layer_norm(x, (64,)) * (1 + self.norm.running_mean) + self.norm.running_var
            normed = F.batch_norm(x + 9, self.norm.running_mean, self.norm.running_var, None, None, True, 0.9)
            return self.out(self.a(h) + normed)

    model, ids = Tied(), torch.arange(20)
    ours, theirs = compiled(model, scheme="int8"), torch.compile(copy.deepcopy(model))
    with mode():
        assert min(sqnr(ours(ids), theirs(ids)) for _ in range(2)) > 30
    assert [layer.scheme for layer in qinductor.report().layers] == ["int8", None]
