"""Put 8-bit or block-sparse attention in the place of ``scaled_dot_product_attention``."""

import operator
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Graph, Node

from qinductor.hardware import Target
from qinductor.ops import attention, fused, key_blocks, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.attention import LOG2_E, TOKENS
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.attention import masks
from qinductor.passes.attention.groups import emit_heads, erase_with_copies, why_no_groups
from qinductor.passes.attention.sdpa import Attention, source_of, views_behind
from qinductor.passes.context import Context
from qinductor.passes.fusion import substitution
from qinductor.passes.fusion.absorb import recipe_of


def rewrite_attention(graph: Graph, context: Context, selection: Node | None = None) -> None:
    """Run attention in 8 bits if that is asked for. Given an input with a ``Selection``, make it sparse."""
    kind, calls = context.options.attention, Attention.all_in(graph)
    if kind != "exact" and not calls:
        context.notes.append("`attention` finds no call of scaled_dot_product_attention")
    fewest = max(min(TOKENS, context.options.min_features), 1)
    for call in calls if kind != "exact" or selection else ():
        if (
            why := call.why_untouched()
            or why_no_groups(call)
            or masks.why_unread(call)
            or call.why_no_tile(fewest)
        ):
            context.notes.append(f"attention stays exact: {why}")
            context.exact_attention.append(why)
            continue
        codes = {"int8": torch.int8, "fp8": call.target.fp8}.get(kind)
        if why := _why_no_codes(kind, call.target):
            context.warnings.append(f"attention stays in float: {why}")
            codes = None
        sparse = selection is not None and call.is_self_attention
        if sparse and (why := _why_not_sparse(call, codes)):
            context.notes.append(f"attention stays dense: {why}")
            sparse = False
        if codes or sparse:
            context.heeded.add("attention")
            _Replacement(call, codes, selection if sparse else None, context).apply()
            if sparse or not selection:  # the dense variant counts the rest
                context.fusions["spike attention" if sparse else f"{kind} attention"] += 1


def _why_no_codes(kind: str, target: Target) -> str | None:
    if kind == "fp8" and not target.fp8:
        return f'{target.name} does not multiply FP8. Use attention="int8".'
    why = kind == "int8" and target.is_gpu and target.why_no_triton_gemm(torch.int8)
    return f"{why}." if why else None


def _why_not_sparse(call: Attention, codes: torch.dtype | None) -> str | None:
    if call.given("attn_mask") is not None and not masks.is_of_keys(call):
        return "its mask may differ between queries"
    if call.given("attn_mask") is not None and not masks.is_alike_in_heads(call):
        return "its mask may differ between heads"
    if not codes and call.target.is_gpu and nodes.value(call.node).dtype == torch.float32:
        return "the sparse kernels take 16-bit floats or 8-bit codes"
    return None


class _Replacement:
    """Emits the operands of ``attend`` for one call. Its queries and keys become ``codes``, if any."""

    def __init__(
        self, call: Attention, codes: torch.dtype | None, selection: Node | None, context: Context
    ) -> None:
        self.call, self.codes, self.selection, self.context = call, codes, selection, context
        self.emit, self.dtype = partial(nodes.emit, call.node), nodes.value(call.node).dtype
        self.q, self.k, self.v = emit_heads(call, None if codes else self.dtype)
        self.masking = masks.emit_operands(call)
        self.run = key_blocks.pooled_run(nodes.value(self.k).shape[2]) if selection else TOKENS

    def apply(self) -> None:
        at, scale = self.call.node, self.call.scale
        assert scale
        operands = self.masking | (self._sparse_operands(scale) if self.selection else {})
        operands |= self._codes(scale) if self.codes else {"q": self.q, "k": self.k, "v": self.v}
        heads = [operands.pop(name) for name in "qkv"]
        constants = (1 / LOG2_E if self.codes else scale), self.dtype, next(self.context.sites)
        result = self.emit(attention.attend, *heads, *constants, **operands, causal=self.call.is_causal)
        is_plain = not (self.selection or self.masking or self.call.is_causal)
        effects.substitute(at, result)
        erase_with_copies(at)
        if is_plain:  # as the one op that may stand in for it needs
            substitution.substitute(result, self.context)

    def _fused(self, op: Any, recipe: Recipe, *arguments: Any, **optional: Any) -> Node:
        return self.emit(op, *recipes.encode(recipe), *arguments, next(self.context.sites), **optional)

    def _tokens(self, head: Node) -> Any:
        tokens = nodes.value(head).shape[2]
        return tokens if isinstance(tokens, int) else self.emit("size", head, 2)

    @cached_property
    def _live(self) -> Node | None:
        if not self.masking or not masks.covers_keys(self.call):
            return None
        return self.emit(key_blocks.LIVE_KEYS, masks.emit_mask(self.call))

    def _only_live(self, recipe: Recipe) -> Recipe:
        """Padding may hold anything, which must not reach a mean or a scale."""
        return Call(prims.masked, (recipe, self._live)) if self._live else recipe

    @cached_property
    def _key_sums(self) -> Node:
        return self._fused(attention.pool, self._only_live(self.k), run=self.run)

    @cached_property
    def _pooled(self) -> list[Node]:
        """The keys and the values."""
        both = self._key_sums, self._fused(attention.pool, self._only_live(self.v), run=self.run)
        sizes, dtype = (self._tokens(self.k), self.run), torch.float32 if self.codes else self.dtype
        return [self.emit(key_blocks.MEAN_RUNS, sums, *sizes, self._live, dtype) for sums in both]

    def _sparse_operands(self, scale: float) -> dict[str, Node]:
        bias = self.masking.get("bias")
        masses = self.emit(attention.weigh_blocks, self.q, self.k, scale, next(self.context.sites), bias)
        sizes = self._tokens(self.q), self._tokens(self.k), self.run
        chosen = self.emit(
            key_blocks.SELECT_BLOCKS, masses, *sizes, self.selection, bias, next(self.context.sites)
        )
        kept, biased, pooled_bias = (self.emit(operator.getitem, chosen, index) for index in range(3))
        operands = {"kept": kept, "pooled_bias": pooled_bias} | ({"biased": biased} if bias else {})
        return operands | dict(zip(("pooled_k", "pooled_v"), self._pooled, strict=True))

    def _codes(self, scale: float) -> dict[str, Node]:
        # The softmax ignores what all keys have in common, so that need not take up their codes.
        mean = self.emit(key_blocks.MEAN_KEYS, self._key_sums, self._tokens(self.k), self._live)
        shift = None, None, self.emit("neg", mean)
        # A sampled or pooled head is read twice. A second norm and RoPE would cost FLUX 25 µs on an H100.
        q = self.q if self.selection else _prologue_of(self.q, self.call.node)
        heads = {
            "q": ("queries", Call(prims.times, (q,), {"factor": scale * LOG2_E})),
            "k": ("keys", self._only_live(Call(prims.rescale, (self.k, *shift)))),
            "v": ("values", self._only_live(self.v)),
        }
        if self.selection:
            k, v = self._pooled
            heads |= {"pooled_k": ("keys", Call(prims.rescale, (k, *shift))), "pooled_v": ("values", v)}
        operands = {}
        for name, (role, recipe) in heads.items():
            dtype = (self.call.target.fp8 or torch.float16) if role == "values" else self.codes
            both = self._fused(attention.quantize_blocks, recipe, dtype, role)
            operands[name], operands[f"{name}_scales"] = (
                self.emit(operator.getitem, both, at) for at in range(2)
            )
        return operands


def _prologue_of(head: Node, at: Node) -> Recipe:
    """The recipe of a pass that makes a head for attention alone, turned as the head is. Else the head."""
    source, order = source_of(head)
    alone = all(len([*nodes.readers(x)]) == 1 for x in (head, *(parent for _, parent in views_behind(head))))
    is_pass = source.target is fused.map_rows and effects.same_segment(source, at)
    if not (is_pass and alone) or order[-1] != 3:
        return head

    def turned(part: Recipe) -> Recipe:
        if isinstance(part, Call):
            constants = part.constants
            if part.prim is prims.join:
                constants = {"dim": order.index(int(constants["dim"]) % 4) - 4}
            return Call(part.prim, tuple(map(turned, part.args)), constants)
        if part is None or order == sorted(order):
            return part
        return nodes.emit(at, "permute", nodes.emit_with_rank(at, part, 4), order)

    return turned(recipe_of(source))
