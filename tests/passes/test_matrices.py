"""Each matrix that stays in float has a row in the report, and most of the bytes a warning."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter
from silence import compiled_without_inductor, one_warning  # noqa: F401
from torch import nn

import qinductor

pytestmark = pytest.mark.usefixtures("compiled_without_inductor")


class Model(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.fc, self.function = nn.Linear(32, 32), forward
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.randn(part)))
        self.eval()

    def forward(self, x):
        return self.function(self, self.fc(x))


def rows(model, fullgraph=True, **options):
    options = {"min_features": 0, **options}
    torch.compile(model, backend="qinductor", fullgraph=fullgraph, options=options)(torch.randn(4, 20, 32))
    return [layer for layer in qinductor.report().layers if layer.name != "fc"]


def in_groups(m, x):
    ends = torch.arange(1, 5, dtype=torch.int32) * 20
    return F.grouped_mm(x.flatten(0, 1).bfloat16(), m.bank.bfloat16().mT, offs=ends)


BANKS = {
    "bmm": lambda m, x: torch.bmm(x, m.bank),
    "matmul": lambda m, x: x @ m.bank.mT,
    "einsum": lambda m, x: torch.einsum("esk,enk->esn", x, m.bank.half().float()),
    "one by one": lambda m, x: [F.linear(x, m.bank[expert]) for expert in range(4)],
    "gathered": lambda m, x: x @ m.bank[x[:, 0, :4].argmax(-1)],
    "flattened": lambda m, x: F.linear(x, m.bank.flatten(0, 1)),
    "by hand": lambda m, x: (x[:, :, None] * m.bank[:, None]).sum(-1),
    "in torch.cond": lambda m, x: torch.cond(x.sum() > 0, lambda: x @ m.bank, lambda: -x @ m.bank),
}


@pytest.mark.parametrize("use", BANKS)
def test_a_bank_of_matrices_has_one_row_and_a_warning(use):
    with one_warning("80.0% of the weights' bytes stay in float, such as bank"):
        (row,) = rows(Model(BANKS[use], bank=(4, 32, 32)))
    assert (row.name, row.kind, row.scheme, row.nbytes) == ("bank", "bank of 4", None, 4 * 32 * 32 * 4)
    assert "1 of 1 linear layers and 0 of 1 other weights quantized" in str(qinductor.report())


def test_a_bank_in_a_grouped_product_is_quantized_in_any_model():
    (row,) = rows(Model(in_groups, bank=(4, 32, 32)))
    assert (row.name, row.kind, row.scheme) == ("bank", "bank of 4", "int8")


def test_strict_raises_and_skip_ends_the_warning():
    model = Model(BANKS["bmm"], bank=(4, 32, 32))
    with pytest.raises(Exception, match=r"strict.*bytes stay in float"):
        rows(model, strict=True)
    torch.compiler.reset()
    assert [row.reason for row in rows(model, skip=["bank"], strict=True)] == ["matches 'bank' in skip"]


LAYERS = {
    "attention": (nn.MultiheadAttention(32, 2), lambda m, x: m.part(x, x, x)),
    "fused encoder": (nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), lambda m, x: m.part(x)),
    "bilinear": (nn.Bilinear(32, 32, 2), lambda m, x: m.part(x, x)),
    "cell": (nn.GRUCell(32, 32), lambda m, x: m.part(x[0])),
    "lstm": (nn.LSTM(32, 32), lambda m, x: m.part(x)),
    "disabled": (
        nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64)),
        lambda m, x: m.part(x),
    ),
}
LAYERS["disabled"][0].forward = torch.compiler.disable(LAYERS["disabled"][0].forward)


@pytest.mark.parametrize("kind", LAYERS)
def test_each_matrix_of_torchs_own_layers_has_a_row(kind):
    part, forward = LAYERS[kind]
    model = Model(forward, part=part)
    with one_warning("bytes stay in float"):
        found = rows(model, fullgraph=False)
        rows(model, fullgraph=False)  # a model in pieces is known whole by its second call
    matrices = {
        f"part.{name}".removesuffix(".weight"): x.nbytes for name, x in part.named_parameters() if x.dim() > 1
    }
    assert sorted((row.name, row.nbytes) for row in found) == sorted(matrices.items())
    assert all(row.reason for row in found)


def test_a_layer_that_is_called_from_code_which_dynamo_gave_up_on_has_a_row():
    def forward(m, x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = m.part(x)
        return x

    model = Model(forward, part=nn.Linear(32, 32))
    rows(model, fullgraph=False)
    (row,) = rows(model, fullgraph=False)
    assert (row.name, row.scheme) == ("part", None)
    assert row.reason.startswith("in no graph")


def test_stored_weights_of_a_fused_call_are_said_to_be_decoded():
    model = Model(lambda m, x: torch.einsum("bsk,nk->bsn", x, m.part.weight), part=nn.Linear(32, 32))
    (row,) = rows(qinductor.quantize_(model, min_features=0))
    assert (row.name, row.scheme) == ("part", "int8")
    assert row.reason.startswith("decoded for each call: used by einsum")


def test_a_convolution_has_a_row_and_no_warning_while_conv_is_off():
    (row,) = rows(Model(lambda m, x: m.part(x), part=nn.Conv1d(20, 64, 3)))
    assert (row.name, row.kind, row.reason) == ("part", "conv 3", "the option `conv` is off")


def test_each_part_of_a_computed_weight_has_a_row():
    with one_warning("66.7%"):
        found = rows(Model(lambda m, x: F.linear(x, torch.cat([m.q, m.k])), q=(32, 32), k=(32, 32)))
    assert [row.name for row in found] == ["q", "k"]


def test_tables_masks_and_positions_have_no_row():
    def forward(m, x):
        h = m.table(x.argmax(-1)) + m.positions
        return F.scaled_dot_product_attention(x, x, x, m.mask) + m.fc(h) + m.fc(m.positions)

    assert rows(Model(forward, table=nn.Embedding(32, 32), positions=(20, 32), mask=(20, 20))) == []


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
def test_the_experts_of_qwen3(experts):
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 9}
    model = Qwen3MoeModel(Qwen3MoeConfig(**sizes, use_cache=False, experts_implementation=experts))
    run = Rewriter(model.eval().bfloat16())
    run(torch.randint(9, (1, 20)))
    matrices = {name.removesuffix(".weight") for name, x in model.named_parameters() if x.dim() > 1}
    assert set(run.layers) == matrices - {"embed_tokens"}
