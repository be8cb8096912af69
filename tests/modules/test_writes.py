"""A write to a quantized weight, by any route, takes effect in every layer tied to it, or raises."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, sqnr
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_model, save_file, save_model
from torch import nn

import qinductor
from qinductor import QinductorError, QinductorWarning

SCHEMES = ["int8", "fp8", "nvfp4", "asym_w4a8_int8"]


def pair(scheme="int8", tied=False, dtype=torch.float32, width=64):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(DEVICE, dtype)
    if tied:
        model[1].weight = model[0].weight
    qinductor.quantize_(model, scheme=scheme, min_features=0)
    assert all(hasattr(layer, "weight_codes") for layer in model)
    return model


def codes(model):
    return [part.clone().view(torch.uint8) for part in model.buffers()]


def assert_same(actual, expected):
    assert [*map(torch.equal, actual, expected)] == [True] * len(expected)


def negate_before_loading(model):
    state = model.state_dict()
    state["0.weight"] = -state["0.weight"]
    model.load_state_dict(state)


def negate_matrices(change):
    def write(model):
        for parameter in model.parameters():
            if parameter.dim() == 2:
                change(parameter)

    return write


def in_compiled_code(backend, body):
    return lambda model: torch.compile(body, backend=backend)(model, torch.ones(64, device=DEVICE))


def after_a_graph_break(model, x):
    weight, y = model[0].weight, x + 1
    torch._dynamo.graph_break()
    weight.neg_()
    return y


def flip_signs(weight):
    weight.view(torch.int32).bitwise_xor_(-(2**31))


TAKE_EFFECT = {
    "state_dict": lambda model: model.state_dict()["0.weight"].neg_(),
    "load_state_dict": negate_before_loading,
    "int32 view": lambda model: flip_signs(model[0].weight),
    "int32 view of data": lambda model: flip_signs(model[0].weight.data),
    "parameters": negate_matrices(lambda p: p.neg_()),
    "parameters' data": negate_matrices(lambda p: p.data.mul_(-1)),
    "parameters' data assigned": negate_matrices(lambda p: setattr(p, "data", -p.data)),
    "parameters' rows": negate_matrices(lambda p: p.__setitem__(slice(None), -p)),
    "parameters' out": negate_matrices(lambda p: torch.neg(p, out=p)),
    "parameters under a mask": negate_matrices(lambda p: p.mul_(1 - 2 * (p == p))),
    "get_parameter": lambda model: model.get_parameter("1.weight").neg_(),
    "foreach": lambda model: torch._foreach_neg_(list(model.parameters())),
    "data assigned": lambda model: setattr(model[0].weight, "data", -model[0].weight),
    "detach": lambda model: model[0].weight.detach().t().neg_(),
    "compiled": in_compiled_code("aot_eager", lambda model, x: model[0].weight.neg_()[0] + x),
    "compiled, data": in_compiled_code("eager", lambda model, x: model[0].weight.data.neg_()[0] + x),
    "compiled, view": in_compiled_code("aot_eager", lambda model, x: model[0].weight.t().neg_()[0] + x),
    "compiled, parameters": in_compiled_code("eager", lambda model, x: next(model.parameters()).neg_()),
    "compiled by us": in_compiled_code("qinductor", lambda model, x: model[0].weight.neg_()[0] + x),
    "after a graph break": in_compiled_code("eager", after_a_graph_break),
}


@pytest.mark.parametrize("route", TAKE_EFFECT)
def test_a_write_takes_effect_in_both_tied_layers(route):
    model = pair(tied=True)
    before = model[0].weight.clone()
    TAKE_EFFECT[route](model)
    assert min(sqnr(layer.weight.clone(), -before) for layer in model) > 35


def negate_a_copy_before_loading(model):
    state = copy.deepcopy(model.state_dict())
    state["0.weight"].neg_()
    model.load_state_dict(state)


def load_the_weight_of_another_state_dict(model):
    model.load_state_dict(model.state_dict() | {"0.weight": pair().state_dict()["0.weight"]})


def other(model):
    return torch.randn(64, 64, device=DEVICE)


RAISE = {
    "numpy": lambda model: model.cpu()[0].weight.numpy().fill(0),
    "numpy of data": lambda model: model.cpu()[0].weight.data.numpy().fill(0),
    "numpy of the state dict": lambda model: model.cpu().state_dict()["0.weight"].numpy().fill(0),
    "swap_tensors": lambda model: torch.utils.swap_tensors(model[0].weight, other(model)),
    "swap_tensors on data": lambda model: torch.utils.swap_tensors(model[0].weight.data, other(model)),
    "swap_tensors on parameters": negate_matrices(lambda p: torch.utils.swap_tensors(p, nn.Parameter(p + 1))),
    "DLPack": lambda model: torch.from_dlpack(model[0].weight.data).zero_(),
    "storage": lambda model: model[0].weight.untyped_storage().fill_(0),
    "set_": lambda model: model[0].weight.set_(other(model)),
    "t_": lambda model: model[0].weight.t_(),
    "copied state dict": negate_a_copy_before_loading,
    "another state dict's entry": load_the_weight_of_another_state_dict,
    "int32 view of parameters": negate_matrices(flip_signs),
    "values by the shape": negate_matrices(lambda p: setattr(p, "data", torch.zeros(p.shape, device=DEVICE))),
    "an initializer by hand": negate_matrices(lambda p: p.normal_(std=p.shape[0])),
    "weight_norm": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
    "fullgraph": lambda model: torch.compile(lambda: model[0].weight.neg_() + 1, fullgraph=True)(),
}


@pytest.mark.parametrize("route", RAISE)
def test_a_write_that_cannot_take_effect_raises_and_changes_nothing(route):
    model = pair()
    before = codes(model)
    with pytest.raises((RuntimeError, ValueError, AttributeError, QinductorError)):
        RAISE[route](model)
    assert_same(codes(model.to(DEVICE)), before)


RANDOM_INITIALIZERS = [
    "kaiming_normal_",
    "kaiming_uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "orthogonal_",
]
RANDOM_INITIALIZERS += ["normal_", "uniform_", "trunc_normal_"]


@pytest.mark.parametrize("initialize", [getattr(nn.init, name) for name in RANDOM_INITIALIZERS])
def test_an_initializer_reaches_the_weight_through_the_parameters(initialize):
    """Also one that was imported before any layer was quantized, or that a library has put back."""
    model, expected = pair(), torch.empty(64, 64, device=DEVICE)
    for tensor in (next(model.parameters()), expected):
        torch.manual_seed(1)
        initialize(tensor)
    assert sqnr(model[0].weight.clone(), expected) > 35


def test_restoring_parameters_from_their_copies_raises_once_the_weight_has_changed():
    model = pair()
    weight = next(model.parameters())
    kept = weight.detach().cpu().clone()
    weight.copy_(kept)
    weight.neg_()
    with pytest.raises(QinductorError, match="restoring the weight"):
        weight.copy_(kept)


def test_a_state_dict_may_be_detached_or_have_its_parts_edited():
    model, source = pair(), pair()
    model.load_state_dict({name: value.detach() for name, value in source.state_dict().items()})
    assert_same(codes(model), codes(source))
    model.load_state_dict(source.state_dict() | {"0.weight_codes": source[1].weight_codes})
    assert torch.equal(model[0].weight_codes, source[1].weight_codes)


def test_questions_about_a_listed_weights_values_are_answered_by_the_weight():
    model, plain = pair(), nn.Linear(64, 64, device=DEVICE)
    first, second = model.get_parameter("0.weight"), model.get_parameter("1.weight")
    assert first is next(model.parameters())
    assert (first > 0).sum() == (model[0].weight > 0).sum() > 0
    assert first.tolist() == model[0].weight.tolist()
    assert not torch.equal(first, second)
    assert torch.equal(first, first.clone())
    assert torch.equal(plain.weight.data.copy_(first), model[0].weight)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_average_of_the_parameters_passes_quantized_weights_by(foreach):
    from diffusers.training_utils import EMAModel

    model = pair()
    average, before, bias = EMAModel(model.parameters(), foreach=foreach), codes(model), model[0].bias.clone()
    average.step(model.parameters())
    model[0].bias.data.zero_()
    average.store(model.parameters())
    average.copy_to(model.parameters())
    torch.testing.assert_close(model[0].bias, bias)
    average.restore(model.parameters())
    assert not model[0].bias.any()
    assert_same(codes(model), before)


@pytest.mark.parametrize(
    "unfreeze",
    [
        lambda model: model.requires_grad_(),
        lambda model: setattr(next(model.parameters()), "requires_grad", True),
        lambda model: model[0].weight.requires_grad_(),
    ],
)
def test_a_quantized_weight_stays_frozen_and_says_so(unfreeze):
    model = pair()
    with pytest.warns(QinductorWarning, match="cannot be trained"):
        unfreeze(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        assert len(torch.autograd.grad(model(other(model)).sum(), trained)) == 2


def test_functional_call_uses_the_weight_that_it_is_given():
    model, x = pair(), torch.randn(4, 64, device=DEVICE)
    before, weight = model(x), other(model)
    expected = model[1](F.linear(x, weight, model[0].bias))

    def call(weight):
        return torch.func.functional_call(model, {"0.weight": weight}, x)

    assert torch.equal(call(weight), expected)
    assert sqnr(torch.compile(call, backend="eager")(weight), expected) > 100
    assert torch.equal(torch.func.functional_call(model, dict(model.named_parameters()), x), before)
    assert torch.equal(model(x), before)


def reloaded(model, folder):
    qinductor.save(model, folder / "model.safetensors")
    fresh = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(DEVICE)
    fresh[1].weight = fresh[0].weight
    return qinductor.load_(fresh, folder / "model.safetensors")


def with_shared_tensors_saved_once(load):
    def journey(model, folder):
        save_model(model, path := str(folder / "model.safetensors"))
        load(fresh := pair("fp8", tied=True), path)
        assert_same(codes(fresh), codes(model))
        return fresh

    return journey


JOURNEYS = {
    "save_model and load_model": with_shared_tensors_saved_once(load_model),
    "save_model and load_": with_shared_tensors_saved_once(qinductor.load_),
    "save and load_": reloaded,
    "deepcopy": lambda model, folder: copy.deepcopy(model),
    "pickle": lambda model, folder: pickle.loads(pickle.dumps(model)),
    "moves and casts": lambda model, folder: model.cpu().half().to(DEVICE).float(),
    "another layout": lambda model, folder: (model.load_state_dict(pair("fp8", True).state_dict()), model)[1],
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_ties_last(journey, tmp_path):
    model, new = JOURNEYS[journey](pair(tied=True), tmp_path), other(None)
    model[0].weight.data = new.clone()
    assert sqnr(model[1].weight.clone(), new) > 25
    model[1].weight.neg_()
    assert sqnr(model[0].weight.clone(), -new) > 22
    assert model[0].weight_codes is model[1].weight_codes


@pytest.mark.parametrize("journey", ["deepcopy", "pickle", "moves and casts"])
def test_a_write_can_be_undone_later(journey):
    model, change = pair("nvfp4", tied=True), other(None) / 50
    original = codes(model)
    model[0].weight.add_(change)
    model = JOURNEYS[journey](model, None)
    model[1].weight.sub_(change)
    assert_same(codes(model), original)


def test_assigning_ties_and_unties_as_in_float_layers():
    model, new = pair(tied=True), other(None)
    before = model[0].weight.clone()
    model[0].weight = nn.Parameter(before.clone())
    model[0].weight.zero_()
    assert torch.equal(model[1].weight, before)

    for tie in (lambda: model[0].weight, lambda: next(model.parameters())):
        model[1].weight = nn.Parameter(other(None))
        model[1].weight = tie()
        model[0].weight.data = new.clone()
        assert sqnr(model[1].weight.clone(), new) > 35

    model[0].weight = model[1].weight = nn.Parameter(before.clone())
    model[1].weight.neg_()
    assert sqnr(model[0].weight.clone(), -before) > 35


def test_a_layer_that_is_tied_to_a_float_weight_returns_to_float():
    model, table = pair(), nn.Embedding(64, 64)
    with pytest.warns(QinductorWarning, match="in float again"):
        model[1].weight = table.weight
    assert type(model[1]) is nn.Linear
    assert model[1].weight is table.weight


def test_a_parameter_that_is_only_kept_in_a_dict_is_quantized():
    model, kept = pair(), {"weight": nn.Parameter(other(None))}
    model[1].weight = kept["weight"]
    assert sqnr(model[1].stored_weight.dequantize(), kept["weight"]) > 35


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_writes_that_cancel_give_the_original_codes_back(scheme, dtype):
    model = pair(scheme, dtype=dtype, width=256)
    weight, original = model[0].weight, codes(model)
    changes = [size * torch.randn(256, 256).to(DEVICE, dtype) for size in (1e-2, 1e-3, 3e-2, 1e-4, 1e-2)]
    for change in changes:
        weight.data += change
        assert not torch.equal(codes(model)[0], original[0])
        weight.data -= change
        assert_same(codes(model), original)

    for change in changes:
        weight.data = weight.data + change
    for change in changes:
        weight.sub_(change)
    assert_same(codes(model), original)

    kept = weight.clone()
    weight.zero_().copy_(kept)
    assert_same(codes(model), original)
    weight.neg_().neg_()
    assert_same(codes(model), original)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("assigns", [False, True])
def test_a_write_that_undoes_most_of_another_keeps_the_rest(assigns, dtype):
    weight = pair(dtype=dtype, width=512)[0].weight
    before = weight.float().clone()
    change = (0.02 * before.std() * torch.randn_like(before)).to(dtype)
    for share in (1, -0.7):
        if assigns:
            weight.data = weight.data + share * change
        else:
            weight.add_(share * change)
    assert 0.27 < ((weight.float() - before) * change).sum() / change.float().square().sum() < 0.33

    before = weight.clone()
    weight.add_(change)
    change[5, 7] += before.std()
    weight.sub_(change)
    assert (weight[5, 7] - before[5, 7]) / before.std() < -0.9


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fusing_and_unfusing_a_lora_gives_the_original_codes_back(dtype, safe, variant):
    model = pair("fp8", dtype=dtype)
    original, x = codes(model), torch.randn(8, 64).to(DEVICE, dtype)
    config = LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, **variant)
    layer, outputs = inject_adapter_in_model(config, model).eval()[0], []
    for _ in range(3):
        layer.merge(safe_merge=safe)
        outputs.append(model(x))
        layer.unmerge()
        assert_same(codes(model), original)
    assert_same(outputs[1:], outputs[:2])


@pytest.mark.parametrize("how", ["Parameter", "data"])
def test_a_kept_weight_makes_an_ordinary_layer(how, tmp_path):
    model, plain = pair(), nn.Linear(64, 64, device=DEVICE)
    kept, values = model[0].weight.data, model[0].weight.clone()
    if how == "Parameter":
        plain.weight = nn.Parameter(kept)
    else:
        plain.weight.data = kept
    assert type(plain.weight) is nn.Parameter
    assert torch.equal(plain.weight, values)
    save_file(plain.state_dict(), tmp_path / "plain.safetensors")
    torch.save(plain, io.BytesIO())
    assert torch.equal(plain.half().weight, values.half())


def test_a_float_layer_refuses_the_stand_ins_themselves():
    model, plain = pair(), nn.Linear(64, 64, device=DEVICE)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.weight.data = model[0].weight
    with pytest.raises(TypeError):
        plain.weight = model[0].weight
    with pytest.raises(QinductorError, match="`weight` of a float layer"):
        plain.weight = next(model.parameters())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "take", [lambda p: p, lambda p: p.data, lambda p: p.detach().clone(), lambda p: p.half()]
)
def test_a_placeholder_never_empties_a_float_weight(mode, take):
    with mode():
        model, plain = pair(), nn.Linear(64, 64, device=DEVICE)
        before = plain.weight.clone()
        with pytest.raises(QinductorError, match="`data` of another tensor"):
            plain.weight.data = take(next(model.parameters()))
        assert torch.equal(plain.weight, before)
        plain.weight.data = -before
        assert torch.equal(plain.half().weight, -before.half())


def test_compiled_code_can_ask_the_parameters_for_their_type():
    model, x = pair(dtype=torch.bfloat16), torch.randn(4, 64, device=DEVICE)

    def call(x):
        first = next(model.parameters())
        assert (first.is_cuda, first.dim(), first.shape[1], first.requires_grad) == (x.is_cuda, 2, 64, False)
        return model(x.to(first.device, first.dtype))

    assert sqnr(torch.compile(call, backend="eager", fullgraph=True)(x), call(x)) > 35


def test_layerwise_casting_compiles_no_code_of_ours():
    from diffusers.hooks import apply_layerwise_casting

    graphs = []
    for model in (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(DEVICE), pair()):
        apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, skip_modules_pattern=None)
        torch.compiler.reset()
        graphs.append(seen := [])
        run = torch.compile(model, backend=lambda gm, inputs, seen=seen: seen.append(gm) or gm)
        run(torch.randn(4, 64, device=DEVICE))
    assert len(graphs[0]) == len(graphs[1]) > 0
