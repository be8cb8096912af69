"""Each activation is found by its own definition, and its device function agrees with that."""

import pytest
import torch
from helpers import assert_ran_on_kernels, assert_rows_close, compiled, fusions

from qinductor.ops import prims

ACTIVATIONS = {name: prim for name, prim in prims.PRIMS.items() if prim.is_activation}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_runs_in_the_prologue(kernels, name):
    activation, layer = ACTIVATIONS[name].definition, torch.nn.Linear(200, 64, device=kernels)
    x = 2 * torch.randn(40, 200, device=kernels)
    assert activation(torch.zeros(1)) == 0  # rows are padded with zeros

    def model(x):
        return layer(activation(x))

    assert_rows_close(compiled(model, scheme="int8")(x), model(x), 32)
    assert fusions() == {f"{ACTIVATIONS[name].label}+quantize": 1}
    assert_ran_on_kernels()
