"""Nothing happens, or fails to happen, silently."""

import json
import warnings

import pytest
import torch
from helpers import compiled, schemes
from models import tiny_flux, tiny_flux_inputs, tiny_llama
from torch import nn

import qinductor


@pytest.mark.short
def test_the_report_tells_layers_fusions_and_kernels(kernels):
    layers = [module for _ in range(3) for module in (nn.GELU(), nn.Linear(64, 64))]
    model = nn.Sequential(*layers, nn.Linear(64, 4)).to(kernels)
    compiled(model, scheme="int8", min_features=8)(torch.randn(20, 64, device=kernels))
    report = qinductor.report()
    assert [(layer.name, layer.scheme, layer.reason) for layer in report.layers] == [
        *((name, "int8", None) for name in "135"),
        ("6", None, "narrower than min_features=8"),
    ]
    assert report.fusions == {"gelu+quantize": 3}
    assert [kernel.op for kernel in report.kernels] == ["quantize[gelu]", "scaled_mm"] * 3
    assert report.layers[0].kernel == report.kernels[1].choice
    assert json.loads(json.dumps(report.to_dict()))["layers"][3]["reason"] == report.layers[3].reason
    table = " ".join(str(report).split())
    assert "3 of 4 linear layers quantized" in table
    assert f"{{1,3,5}} 64 x 64 int8, rotated by 64 {report.layers[0].kernel}" in table


def test_reset_empties_the_report_every_time():
    run = compiled(nn.Linear(8, 8), scheme="none")
    for _ in range(2):
        run(torch.randn(2, 8))
        assert [layer.reason for layer in qinductor.report().layers] == ["scheme is 'none'"]
        torch.compiler.reset()
        assert "nothing has been compiled" in str(qinductor.report())


@pytest.mark.parametrize(
    ("model", "why"), [(nn.Linear(8, 8), "narrower than min_features"), (nn.Identity(), "no linear layer")]
)
def test_a_model_with_no_eligible_layer_warns_once_or_raises(model, why):
    def doubled(x):
        return model(x).view(-1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = torch.compile(doubled, backend="qinductor")
        run(torch.randn(2, 8)), run(torch.randn(3, 8))
    (message,) = [str(w.message) for w in caught if w.category is qinductor.QinductorWarning]
    assert why in message
    assert qinductor.report().graphs == 2
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"strict.*{why}"):
        torch.compile(doubled, backend="qinductor", options={"strict": True})(torch.randn(2, 8))


class Broken(nn.Module):
    """Graph breaks before, inside and after its layers."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(32, 32)

        def forward(self, x):
            x = x.view(2, 32)
            torch._dynamo.graph_break()
            x = x.view(2, 1, 32)
            torch._dynamo.graph_break()
            return self.fc(x)

    def __init__(self):
        super().__init__()
        self.encoder, self.lm_head = self.Encoder(), nn.Linear(32, 8)

    def forward(self, x):
        return self.lm_head(self.encoder(x))


@pytest.mark.short
@pytest.mark.parametrize("given", ["module", "method"])
def test_graph_breaks_lose_no_name_and_cause_no_warning(given):
    model = Broken()
    compiled(model if given == "module" else model.forward, fullgraph=False, strict=True)(torch.randn(64))
    assert qinductor.report().graphs == 4
    assert [(layer.name, layer.scheme) for layer in qinductor.report().layers] == [
        ("encoder.fc", "int8"),
        ("lm_head", None),
    ]


def test_a_model_in_pieces_with_no_eligible_layer_warns_once():
    with pytest.warns(qinductor.QinductorWarning, match="min_features=1024"):
        torch.compile(Broken(), backend="qinductor")(torch.randn(64))
    assert len(qinductor.report().warnings) == 1


def test_a_glob_that_matches_nothing_is_pointed_out():
    with pytest.warns(qinductor.QinductorWarning, match=r"'decoder.\*' in skip has no effect"):
        compiled(Broken(), fullgraph=False, skip=["encoder", "decoder.*"])(torch.randn(64))
    assert schemes() == [None, "int8"]
    assert qinductor.report().skips == {"encoder": True, "decoder.*": False}
    assert "'decoder.*' in skip matched no layer" in str(qinductor.report())


@pytest.mark.short
@pytest.mark.parametrize("level", ["leaf", "block"])
def test_a_hook_on_each_layer_draws_a_note_and_one_on_each_block_does_not(level):
    model = tiny_flux(0, 1)
    model.enable_group_offload(torch.device("cpu"), offload_type=f"{level}_level", num_blocks_per_group=1)
    model.compile_repeated_blocks(backend="qinductor", options={"min_features": 0, "strict": True})
    model(**tiny_flux_inputs(4))
    assert any("compiled one by one" in note for note in qinductor.report().notes) == (level == "leaf")
    assert level == "leaf" or schemes().count("int8") == 5


def test_the_report_has_the_rows_of_quantize_before_and_after_compiling():
    model = qinductor.quantize_(Broken(), scheme="int8", min_features=0)
    expected = [("encoder.fc", "int8", "quantize_"), ("lm_head", None, "quantize_")]
    assert [(x.name, x.scheme, x.call) for x in qinductor.report().layers] == expected
    assert "1 of 2 linear layers quantized by quantize_; 20.0% of the weights' bytes" in str(
        qinductor.report()
    )
    compiled(model, fullgraph=False)(torch.randn(64))
    assert [(x.name, x.scheme, x.call) for x in qinductor.report().stored] == expected
    assert schemes() == ["int8", None]


def test_global_freezing_is_named_as_the_reason():
    with torch._inductor.config.patch(freezing=True), pytest.raises(Exception, match="`freezing` is on"):
        compiled(nn.Linear(8, 8).eval(), strict=True)(torch.randn(2, 8))


def test_generate_runs_quantized_once_the_model_is_compiled_in_place():
    model, ids = tiny_llama(vocab_size=50), torch.tensor([[3, 4, 5]])
    compiled(model).generate(ids, max_new_tokens=1)
    assert "use `model.compile(backend=...)`" in str(qinductor.report())
    model.compile(backend="qinductor", options={"min_features": 0})
    model.generate(ids, max_new_tokens=1)
    assert schemes().count("int8") == 7
