"""An option takes effect or warns, in a model of one graph or of many."""

import pytest
import torch
import torch.nn.functional as F
from helpers import compiled, sqnr
from silence import compiled_without_inductor, one_warning  # noqa: F401
from torch import nn

import qinductor

pytestmark = pytest.mark.usefixtures("compiled_without_inductor")


class Block(nn.Module):
    def __init__(self, attention=None, breaks=False):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)
        self.attention, self.breaks = attention, breaks

    def forward(self, x):
        x = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        if self.attention:
            x = F.scaled_dot_product_attention(x, x, x, scale=-1.0 if self.attention == "inverted" else None)
        return self.down(x)


class Blocks(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        return [block(x) for block in self.blocks]


def tokens():
    return torch.randn(1, 2, 20, 32)


def one_by_one(model, **options):
    for block in model.blocks:
        block.compile(backend="qinductor", options={"min_features": 0, **options})
    return model


IDLE = [
    ({"attention": "fp8"}, "attention='fp8' has no effect: .*not a positive constant"),
    ({"conv": True}, "conv=True has no effect"),
    ({"modulation": True}, "modulation=True has no effect"),
    ({"skip": ["up", "dwon"]}, "^qinductor[ (a-z)]*: 'dwon' in skip has no effect"),
    ({"scheme": "fp8", "rotate": False}, "rotate=False has no effect"),
    ({"scheme": "int8", "fast_accum": False}, "fast_accum=False has no effect"),
    ({"scheme": "none", "activations": "float"}, "activations='float' has no effect"),
    ({"scheme": "none", "cuda_ops": False}, "cuda_ops=False has no effect"),
    ({"tile": (64, 64, 64, 8, 4, 3)}, "tile=.* has no effect"),
]
WAYS = {
    "whole": lambda **options: compiled(Block("inverted"), **options),
    "in pieces": lambda **options: compiled(Block("inverted", breaks=True), fullgraph=False, **options),
    "one by one": lambda **options: one_by_one(Blocks(Block(), Block("inverted"), Block()), **options),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("options", "message"), IDLE, ids=[list(options)[-1] for options, _ in IDLE])
def test_an_idle_option_warns_once_in_the_first_call(way, options, message):
    run = WAYS[way](**options)
    with one_warning(message):
        run(tokens())
    run(tokens())
    assert len(qinductor.report().warnings) == 1


@pytest.mark.parametrize("way", WAYS)
def test_under_strict_an_idle_option_raises_on_every_call(way):
    run = WAYS[way](attention="fp8", strict=True)
    for _ in range(2):
        with pytest.raises(Exception, match=r"strict.*attention='fp8' has no effect"):
            run(tokens())


def test_options_that_have_a_say_draw_no_warning():
    compiled(Block(), scheme="int8", rotate=False, activations="float", strict=True)(tokens())
    compiled(Block("full"), scheme="fp8", fast_accum=False, attention="fp8", strict=True)(tokens())
    assert qinductor.report().fusions["fp8 attention"] == 1


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("way", ["in pieces", "one by one"])
def test_one_graph_that_takes_the_option_is_enough(way, place):
    model = Blocks(*(Block("full" if at == place else "inverted", way == "in pieces") for at in range(3)))
    options = {"attention": "fp8", "strict": True}
    run = compiled(model, fullgraph=False, **options) if way == "in pieces" else one_by_one(model, **options)
    run(tokens()), run(tokens()), run(torch.randn(1, 2, 30, 32))
    assert qinductor.report().fusions["fp8 attention"]


def test_a_model_whose_end_is_in_no_graph_warns_in_its_second_call():
    run = compiled(Blocks(Block(breaks=True), Block(breaks=True)), fullgraph=False, attention="fp8")
    run(tokens())
    with one_warning("attention='fp8' has no effect"):
        run(tokens())


def test_a_model_with_nothing_to_take_has_one_warning_for_all():
    with one_warning("no layer was quantized.*attention='fp8' has no effect"):
        compiled(lambda x: F.scaled_dot_product_attention(x, x, x, scale=-1.0), attention="fp8")(tokens())


def test_a_warning_about_gradients_does_not_hide_an_idle_option_for_good():
    run = compiled(Block(), conv=True)
    with torch.enable_grad(), one_warning("no_grad"):
        run(tokens())
    with one_warning("conv=True has no effect"):
        run(tokens())


def test_a_scheme_that_stored_weights_do_not_follow():
    with one_warning("scheme='fp8' has no effect: .*int8 weights keep their layout"):
        compiled(qinductor.quantize_(Block(), scheme="int8", min_features=0), scheme="fp8")(tokens())


def exact(run, model):
    """Whether each block gives its float result."""
    x = tokens()
    expected = [block.down(block.up(x)) for block in model.blocks]
    return [sqnr(y, want) > 100 for y, want in zip(run(x), expected, strict=True)]


def shared(way, model, **options):
    """The model, compiled so that its blocks would share their graphs."""
    options = {"scheme": "int8", "strict": True, **options}
    return (
        one_by_one(model, **options) if way == "one by one" else compiled(model, fullgraph=False, **options)
    )


def four_blocks(way):
    return Blocks(*(Block(breaks=way == "in a loop") for _ in range(4)))


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("way", ["one by one", "in a loop"])
def test_skip_singles_out_a_layer_of_blocks_that_share_a_graph(way, place):
    model = four_blocks(way)
    run = shared(way, model, skip=["*.up", f"blocks.{place}.down"])
    for _ in range(2):
        assert exact(run, model) == [at == place for at in range(4)]
    report = qinductor.report()
    assert [x.reason for x in report.layers if x.name.endswith("down") and not x.scheme] == [
        f"matches 'blocks.{place}.down' in skip"
    ]
    assert report.graphs == 2 + (way == "in a loop")
    assert all(report.skips.values())


def test_a_glob_that_matches_within_a_block_is_not_read_from_the_model():
    model = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(2)))
    for index, pair in enumerate(model):
        model[index] = compiled(pair, skip=["0"])
    model(tokens())
    assert [layer.scheme for layer in qinductor.report().layers] == [None, None, "int8", "int8"]


@pytest.mark.parametrize("way", ["one by one", "in a loop"])
def test_a_layer_that_is_kept_in_float_stays_so(way):
    model = four_blocks(way)
    model.blocks[1].down.kept_in_float = "a reason"
    run = shared(way, model, skip=["*.up"])
    assert exact(run, model) == [False, True, False, False]
    assert "a reason" in [layer.reason for layer in qinductor.report().layers]
    model.blocks[3].down.kept_in_float = "a reason"
    del model.blocks[1].down.kept_in_float
    assert exact(run, model) == [False, False, False, True]


def test_what_quantize_skipped_is_not_quantized_by_compiling():
    compiled(qinductor.quantize_(Block(), scheme="int8", min_features=0, skip=["up"]), scheme="int8")(
        tokens()
    )
    up, down = qinductor.report().layers
    assert (up.scheme, down.scheme) == (None, "int8")
    assert "'up' in skip" in up.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("part", ["", "encoder.block.0"])
def test_a_layer_that_the_library_keeps_in_float32_stays_so_in_a_16_bit_model(dtype, part):
    from transformers import T5Config, T5EncoderModel

    config = T5Config(vocab_size=9, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    model = T5EncoderModel(config).eval().to(dtype)
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    model.get_submodule(part).compile(backend="qinductor", options={"min_features": 0})
    model(torch.randint(9, (1, 20)))
    floats = {x.name.rpartition(".")[2]: x.reason for x in qinductor.report().layers if not x.scheme}
    assert list(floats) == ["wo"] * (dtype == torch.float16)
    assert all("float32" in reason for reason in floats.values())
