"""What the tests of row kernels and of GEMMs share."""

import torch
from gemms import INT8, noise

from qinductor.ops import prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import largest_code
from qinductor.ops.recipe import Call


def assert_quantizes(codes, scales, recipe):
    """Each value lies within half a step of the exact one, and each row fills the range of its codes."""
    exact = recipes.evaluate(recipe)
    largest = exact.abs().amax(-1, keepdim=True)
    rotates = any(call.prim is prims.rotate for call in recipes.calls(recipe))
    slack = largest * (2**-7 if rotates else 2**-11) + 1e-20
    half_step = scales / 2 if codes.dtype == INT8 else torch.maximum(exact.abs() * 2**-4, scales * 2**-10)
    assert codes.shape == exact.shape
    assert ((codes.float() * scales - exact).abs() <= half_step + slack).all()
    assert ((scales * largest_code(codes.dtype) - largest).abs() <= slack).all()


def gathered(device, table, tokens):
    rows = noise(*table[:-1], 2 * table[-1], device=device)[..., table[-1] :]
    return Call(prims.gather, (rows, torch.randint(table[-2], (*tokens, 1), device=device).int()))
