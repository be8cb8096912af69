"""Random writes, ties, casts, moves, saves and loads, on a float model and on its quantized twin.

After each, the two agree, or the twin has raised and is unchanged.
"""

import copy
import io
import itertools
import random

import pytest
import torch
from helpers import DEVICE, sqnr
from safetensors.torch import load_file, save_file
from torch import nn

import qinductor

WIDTH, LAYERS = 64, 3
# A write that is lost or reaches the wrong layer gives at most 7 dB. These leave room for a run of roundings.
DECIBELS = {"int8": 24, "fp8": 14}


def new_model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def is_quantized(model):
    return hasattr(model[0], "weight_codes")


class Draw:
    """The arguments of one step, alike for both models."""

    def __init__(self, rng, folder, ties):
        self.i, self.j = rng.sample(range(LAYERS), 2)
        self.dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
        self.device = rng.choice([DEVICE, torch.device("cpu")])
        self.folder, self.ties, self._values = folder, ties, torch.randn(WIDTH, WIDTH) / 8

    def values(self, model):
        return self._values.to(model[0].bias, copy=True)


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


def edit_and_load(model, draw):
    state = model.state_dict()
    state[f"{draw.i}.weight"] = -state[f"{draw.i}.weight"]
    model.load_state_dict(state)


def change_and_restore(model, draw):
    state = copy.deepcopy(model.state_dict())
    model[draw.i].weight.zero_()
    model.load_state_dict(state)


def assign_and_restore(model, draw):
    kept = model[draw.i].weight.data
    model[draw.i].weight.data = draw.values(model)
    model[draw.i].weight.data = kept


def merge_and_unmerge(model, draw):
    model[draw.i].weight.data += draw.values(model)
    model[draw.i].weight.data -= draw.values(model)


def assign_to_two(model, draw):
    model[draw.i].weight = model[draw.j].weight = nn.Parameter(draw.values(model))


def through_numpy(model, draw):
    model[draw.i].weight.detach().numpy()[:] *= -1


def through_bits(model, draw):
    weight = model[draw.i].weight.data
    bits = {2: torch.int16, 4: torch.int32}[weight.element_size()]
    weight.view(bits).bitwise_xor_(torch.iinfo(bits).min)


def pickled(model, draw):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def blank_like(model, draw):
    blank = new_model().to(model[0].bias)
    for i, j in draw.ties:
        blank[j].weight = blank[i].weight
    return blank


def saved_and_loaded(model, draw):
    path, blank = draw.folder / f"{is_quantized(model)}.safetensors", blank_like(model, draw)
    if is_quantized(model):
        qinductor.save(model, path)
        return qinductor.load_(blank, path)
    save_file({name: value.clone() for name, value in model.state_dict().items()}, path)
    blank.load_state_dict(load_file(path))
    return blank


def through_a_state_dict_file(model, draw):
    torch.save(model.state_dict(), file := io.BytesIO())
    blank = blank_like(model, draw)
    if is_quantized(model):
        qinductor.quantize_(blank, scheme="nvfp4", min_features=0)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return blank


# Each returns the model, if that is a new one.
STEPS = {
    "neg_": lambda model, draw: model[draw.i].weight.neg_(),
    "copy_": lambda model, draw: model[draw.i].weight.copy_(draw.values(model)),
    "add_ on data": lambda model, draw: model[draw.i].weight.data.add_(draw.values(model), alpha=2),
    "rows": lambda model, draw: model[draw.i].weight[8:].neg_(),
    "columns": lambda model, draw: model[draw.i].weight.detach().t().split(48)[0].neg_(),
    "copy_ from a layer": lambda model, draw: model[draw.i].weight.copy_(model[draw.j].weight),
    "data =": lambda model, draw: setattr(model[draw.i].weight, "data", draw.values(model)),
    "new Parameter": lambda model, draw: setattr(model[draw.i], "weight", nn.Parameter(draw.values(model))),
    "tie": lambda model, draw: setattr(model[draw.i], "weight", model[draw.j].weight),
    "parameters": lambda model, draw: [matrix.neg_() for matrix in matrices(model)],
    "parameters' data": lambda model, draw: [setattr(x, "data", -x.data) for x in matrices(model)],
    "foreach": lambda model, draw: torch._foreach_mul_(list(model.parameters()), -1),
    "state_dict": lambda model, draw: model.state_dict()[f"{draw.i}.weight"].neg_(),
    "load one": lambda model, draw: model.load_state_dict({f"{draw.i}.weight": draw.values(model)}, False),
    "swap_tensors": lambda model, draw: torch.utils.swap_tensors(
        model[draw.i].weight, nn.Parameter(draw.values(model))
    ),
    "cast": lambda model, draw: model.to(draw.dtype),
    "cast by hand": lambda model, draw: [
        setattr(x, "data", x.data.to(draw.dtype)) for x in model.parameters()
    ],
    "move": lambda model, draw: model.to(draw.device),
    "deepcopy": lambda model, draw: copy.deepcopy(model),
} | {
    step.__name__: step
    for step in (
        *(edit_and_load, change_and_restore, assign_and_restore, merge_and_unmerge, assign_to_two),
        *(through_numpy, through_bits, pickled, saved_and_loaded, through_a_state_dict_file),
    )
}
MAY_RAISE = {"swap_tensors", "through_numpy"}


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def after(step, model, draw):
    result = STEPS[step](model, draw)
    return result if isinstance(result, nn.Module) else model


@pytest.mark.short
@pytest.mark.filterwarnings("ignore:.*ComfyUI will not load")
@pytest.mark.parametrize("seed", range(12))
def test_a_quantized_twin_follows_its_float_model_or_raises(seed, tmp_path):
    rng, scheme = random.Random(seed), ["int8", "fp8"][seed % 2]
    torch.manual_seed(seed)
    floats = new_model().to(DEVICE)
    if seed % 3:
        floats[2].weight = floats[0].weight
    twin, steps = qinductor.quantize_(copy.deepcopy(floats), scheme=scheme, min_features=0), []

    for step in rng.sample([*STEPS] * 2, 45):
        steps.append(step)
        pairs = itertools.combinations(range(LAYERS), 2)
        draw = Draw(rng, tmp_path, [(i, j) for i, j in pairs if floats[i].weight is floats[j].weight])
        before = snapshot(twin)
        try:
            twin = after(step, twin, draw)
        except (RuntimeError, ValueError, TypeError):
            assert step in MAY_RAISE, steps
            torch.testing.assert_close(snapshot(twin), before, rtol=0, atol=0)
        else:
            floats = after(step, floats, draw)

        x = torch.eye(WIDTH).to(floats[0].bias)
        for ours, theirs in zip(twin, floats, strict=True):
            assert hasattr(ours, "weight_codes"), steps
            assert (ours.weight.dtype, ours.weight.device) == (theirs.weight.dtype, theirs.weight.device), (
                steps
            )
            assert sqnr(ours(x), theirs(x)) > DECIBELS[scheme], steps
