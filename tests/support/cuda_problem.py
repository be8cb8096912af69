"""A call of the CUDA GEMM with each of its epilogues."""

import torch

from qinductor.cuda.sm90 import gemm, launch
from qinductor.ops import block_ops, codes, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call

FP8, INT8 = torch.float8_e4m3fn, torch.int8
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Problem:
    """Operands as a model has them: the later ones are views, whose rows lie apart."""

    def __init__(self, epilogue, dtype, out, batch, tokens, n, k, head=128, device="cuda"):
        def noise(*shape, dtype=BF16 if out == FP32 else out):
            return torch.randn(*shape[:-1], shape[-1] + 16, device=device).to(dtype)[..., 16:]

        (self.x, x_scales), (self.w, w_scales) = (
            codes.quantize(
                torch.randn(*rows, k, device=device) * k**-0.25, dtype, codes.QuantSpec.filling(dtype)
            )
            for rows in ((batch, tokens), (n,))
        )
        recipe = block_ops.rescaled(x_scales, w_scales[:, 0], None if epilogue == "gate" else noise(n))
        if "low_rank" in epilogue:
            rank, starts = {1: 32, 2: 128}.get(batch, 96), (n // 96 * 32, n // 64 * 32)
            factors = noise(batch, tokens, 3 * rank).mul(rank**-0.5), noise(n, rank).contiguous()
            recipe = Call(prims.low_rank, (recipe, *factors), {"rank": rank, "starts": starts})
        if "glu" in epilogue:
            swiglu = "swiglu" in epilogue
            recipe = Call(
                prims.glu, (recipe,), {"activation": "silu" if swiglu else "gelu", "gate": int(not swiglu)}
            )
        if epilogue in ("gelu", "gelu+low_rank", "codes"):
            recipe = Call(prims.gelu if epilogue == "gelu" else prims.gelu_tanh, (recipe,))
        if epilogue == "lora":
            recipe = Call(prims.adapt, (recipe, noise(batch, tokens, n)))
        if epilogue in ("lora", "gate", "gate+low_rank"):
            parts = [noise(batch, count, n) for count in ((9, tokens - 9) if tokens > 10 else (tokens,))]
            recipe = block_ops.with_residual(recipe, noise(batch, 1, n), parts)
        if epilogue == "gathered":
            index = torch.randint(6, (batch, tokens, 1), device=device, dtype=torch.int32)
            gate = Call(prims.gather, (noise(batch, 6, n), index))
            recipe = block_ops.with_residual(recipe, gate, [noise(batch, tokens, n)])
        if epilogue.startswith("rope"):
            width = n // head // 3 * head
            for start in (0, width):
                limits = {"eps": 1e-6, "start": start, "stop": start + width}
                recipe = Call(prims.head_norm, (recipe, noise(head)), limits)
            tables = [noise(batch if "matrix" in epilogue else 1, tokens, head) for _ in range(2)]
            recipe = Call(
                prims.head_rope_matrix if "matrix" in epilogue else prims.head_rope,
                (recipe, *tables),
                {"start": 0, "stop": 2 * width},
            )
        (_, *self.operands), self.recipe = recipes.encode(recipe)
        self.out = FP8 if epilogue == "codes" else out
        self.before = noise(batch, tokens, n // 32 * 8) if epilogue == "codes" and batch != 2 else None
        assert gemm.why_declined(self.x, self.w, self.operands, self.recipe) is None

    def variants(self):
        tiles = gemm.tiles(self.w, self.recipe, self.out)
        return [gemm.Variant.of(self.x, self.w, self.operands, self.recipe, self.out, tile) for tile in tiles]

    def expected(self):
        product = fused.scaled_mm(self.x, self.w, self.operands, self.recipe, FP32, False, 0)
        return product if self.before is None else torch.cat([self.before.float(), product], -1)

    def run(self, variant):
        """The values that the kernels write. All of their memory starts as NaN."""
        width = fused.output_width(len(self.w), self.recipe) + (
            0 if self.before is None else self.before.shape[-1]
        )
        out, scales = (
            torch.full((*self.x.shape[:-1], size), torch.nan, device="cuda").to(dtype)
            for size, dtype in ((width, self.out), (1, FP32))
        )
        if self.out != FP8:
            launch.multiply(self.x, self.w, *self.operands, variant=variant.text(), out=out)
            return out.float()
        floats = [] if self.before is None else [self.before]
        launch.multiply_and_quantize(
            scales, self.x, self.w, *self.operands, *floats, variant=variant.text(), out=out
        )
        return out.float() * scales
