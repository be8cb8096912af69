"""The CUDA GEMM: what it accepts, its tiles, and the source of one variant."""

import ast
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from qinductor.cuda import nvrtc
from qinductor.cuda.sm90.wgmma import SUMS, wgmma
from qinductor.hardware import Target
from qinductor.ops import attention, prims, scale_groups
from qinductor.ops import recipe as recipes
from qinductor.ops.heads import HEAD, Plan
from qinductor.ops.recipe import Call, Recipe

PIECE, BLOCK_K = 32, 128  # as in the source
HEADS = (32, 64, 128)
REQUANTIZE_THREADS = 128
ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
_PRIMS = {"add", "adapt", "gate_residual", "gelu", "gelu_tanh", "head_norm", "head_rope", "head_rope_matrix"}
_IN_PRODUCTS = (prims.rescale, prims.low_rank)  # these run on a whole tile, before its fragments
_OPERAND_TYPES = {"float32", "bfloat16", "float16", "int32"}  # the last is for `gather`
_SHARED_BYTES, _BARRIER_BYTES, _EXCHANGE_BYTES = 227 * 1024, 16, 16 * (HEAD + 1)


class Tile(NamedTuple):
    rows: int
    columns: int
    cluster_rows: int
    cluster_columns: int
    cooperative: int = 1  # the warpgroups that share it; if one has it alone, two take turns

    def __str__(self) -> str:
        cooperative = f" cooperative={self.cooperative}" if self.cooperative > 1 else ""
        return f"{self.rows}x{self.columns} cluster={self.cluster_rows}x{self.cluster_columns}{cooperative}"

    @property
    def groups(self) -> int:
        """The warpgroups that multiply."""
        return max(self.cooperative, 2)

    @property
    def height(self) -> int:
        """Of a cluster."""
        return self.rows * self.cluster_rows

    @property
    def width(self) -> int:
        return self.columns * self.cluster_columns

    @property
    def stages(self) -> int:
        return (_SHARED_BYTES - self.scale_bytes) // self.stage_bytes

    @property
    def scale_bytes(self) -> int:
        return 4 * self.groups * 4 * (2 * self.columns + self.rows // self.cooperative // 4)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * BLOCK_K + _BARRIER_BYTES


SMALL_TILE = Tile(attention.TOKENS, HEAD, 1, 2)


class Form(NamedTuple):
    """What the source knows of an operand ``[outer, inner, columns]``."""

    dtype: str
    width: int  # 0 for that of the output
    has_outer: bool = True
    has_inner: bool = True

    @classmethod
    def of(cls, operand: Any, w: Any) -> "Form":
        outer, inner, width = (1, 1, 1, *operand.shape)[-3:]
        return cls(
            _name(operand.dtype), 0 if width == w.shape[0] else int(width), bool(outer != 1), bool(inner != 1)
        )

    def row(self, index: int, inner_start: str = "0") -> str:
        flags = f"{self.has_outer}, {self.has_inner}".lower()
        return f"row<{self.dtype}, {self.width}, {flags}>(a.operands[{index}], at, {inner_start})"


class Variant(NamedTuple):
    """One compiled kernel. It serves every size."""

    codes: str
    recipe: str
    forms: tuple[Form, ...]  # of the recipe's operands, and then of the output
    ragged: bool  # whether tiles reach past the last column
    tile: Tile
    plan: str = ""  # that of `scaled_mm_heads`, whose results then take the output's place
    starts: tuple[int, ...] = ()  # the first rows of a stack's further weights

    def text(self) -> str:
        forms = [*map(tuple, self.forms)]
        return repr((self.codes, self.recipe, forms, self.ragged, tuple(self.tile), self.plan, self.starts))

    @classmethod
    def parse(cls, text: str) -> "Variant":
        codes, recipe, forms, ragged, tile, *rest = ast.literal_eval(text)
        return cls(codes, recipe, tuple(Form(*form) for form in forms), ragged, Tile(*tile), *rest)

    @classmethod
    def of(
        cls,
        x: Any,
        w: Any,
        operands: Sequence[Any],
        recipe: str,
        output: torch.dtype,
        tile: Tile,
        plan: str = "",
        starts: tuple[int, ...] = (),
    ) -> "Variant":
        """Of the tensors, only ``shape`` and ``dtype`` are read."""
        n, batched = int(w.shape[0]), bool((1, 1, *x.shape)[-3] != 1)
        forms = (*(Form.of(operand, w) for operand in operands), Form(_name(output), 0, batched))
        return cls(_name(w.dtype), recipe, forms, n % tile.width > 0, tile, plan, starts)

    @property
    def writes_codes(self) -> bool:
        return self.forms[-1].dtype == _name(scale_groups.CODES)

    @property
    def is_gated(self) -> bool:
        return prims.glu in recipes.prims_in(self.recipe)

    @property
    def low_rank(self) -> Call | None:
        """That primitive, whose operands are their positions."""
        calls = recipes.calls(recipes.decode(range(-1, len(self.forms) - 1), self.recipe))
        return next((call for call in calls if call.prim is prims.low_rank), None)

    @property
    def w_rows(self) -> int:
        """Of one load. It has rows of one weight and one layer, and of one half of a gated tile."""
        share = self.tile.columns // (2 if self.is_gated else self.tile.cluster_rows)
        return math.gcd(share, *self.starts, *(self.low_rank.constants["starts"] if self.low_rank else ()))

    @property
    def tensors(self) -> int:
        """The recipe's operands and the outputs."""
        return len(self.forms) - 1 + (Plan.parse(self.plan).tensors if self.plan else 1 + self.writes_codes)

    @property
    def shared_bytes(self) -> int:
        tile, exchange = self.tile, _EXCHANGE_BYTES if self.plan else 0
        return tile.stages * tile.stage_bytes + tile.scale_bytes + tile.groups * exchange

    def source(self) -> str:
        tile = self.tile
        constants = {name.upper(): size for name, size in tile._asdict().items()}
        constants |= {"GROUPS": tile.groups, "STAGES": tile.stages}
        constants |= {"OPERANDS": self.tensors, "HEAD_COUNT": Plan.parse(self.plan).heads if self.plan else 0}
        constants |= {"GATED": self.is_gated, "W_ROWS": self.w_rows, "WEIGHTS": 1 + len(self.starts)}
        constants["FRAGMENT"] = math.gcd(tile.columns // (1 + self.is_gated), scale_groups.SCALE_GROUP)
        terms: Any = self.low_rank.constants if self.low_rank else {"rank": 0, "starts": ()}
        factors = self.forms[self.low_rank.args[2]].dtype if self.low_rank else "bfloat16"
        return "\n".join([
            _constants(RANK=terms["rank"], RAGGED=self.ragged, BATCHED=self.forms[-1].has_outer, **constants),
            f"#define STARTS {', '.join(map(str, (0, *self.starts)))}",
            f"#define LAYERS {', '.join(map(str, (0, *terms['starts'])))}",
            f"namespace terms {{ {wgmma(factors, tile.columns)} }}",
            f"using Sum = {SUMS[self.codes]};",
            wgmma(self.codes, tile.columns),
            " \\\n  ".join(["#define EPILOGUE", *self._epilogue()]),
            '#include "gemm.cu"',
        ])  # fmt: skip

    def _epilogue(self) -> Iterator[str]:
        last = len(self.forms) - 1
        recipe = recipes.decode(range(-1, last), self.recipe)
        for name, index in zip(prims.rescale.operands[1:], recipes.rescale_operands(recipe), strict=True):
            row = f"Constant{{{int(name != 'bias')}}}" if index is None else self._expression(index)
            yield f"auto {name}(const Arguments& a, const Place& at) {{ return {row}; }}"
        product = self.forms[self.low_rank.args[2] if self.low_rank else last].dtype  # a layer's type
        yield f"using Product = {'float32' if self.writes_codes else product};"
        yield "void finish(const Arguments& a, const Place& at, Packed<Product>* products)"
        yield f"{{ {self._finish(recipe)}; }}"
        yield "void write_results(const Arguments& a, int section, const Block<Product>& block) {"
        outputs = (f"a.operands[{index}]" for index in itertools.count(last))
        for result in Plan.parse(self.plan).results if self.plan else ():
            arguments = [next(outputs), *([next(outputs), repr(result.factor)] if result.has_scales else [])]
            yield f"  if (section == {result.section}) write_{result.kind}(block, {', '.join(arguments)});"
        yield "}"

    def _finish(self, recipe: Call) -> str:
        last, fragment = len(self.forms) - 1, self._expression(recipe)
        out = self.forms[last]
        if self.plan:
            return f"keep({fragment}, products, at)"
        if self.writes_codes:
            return (
                f"store_codes({fragment}, {out.row(last)}, {out._replace(dtype='signed char').row(last + 1)})"
            )
        return f"store({'products' if recipe.prim in _IN_PRODUCTS else fragment}, {out.row(last)})"

    def _expression(self, recipe: Recipe) -> str:
        if not isinstance(recipe, Call):
            return self.forms[recipe].row(recipe)
        if recipe.prim in _IN_PRODUCTS:
            return "unpack(products, at)"
        if recipe.prim is prims.glu:
            halves = [f"unpack(products + {half * self.tile.columns // 2 // PIECE}, at)" for half in (0, 1)]
            gate = halves.pop(recipe.constants["gate"])
            return f"multiply({recipe.constants['activation']}({gate}), {halves[0]})"
        if recipe.prim is prims.join:
            first, second = recipe.args
            boundary = f"a.operands[{first}].inner_size"
            return f"join({self._expression(first)}, {self.forms[second].row(second, boundary)}, {boundary})"
        if recipe.prim is prims.gather:
            table, index = recipe.args
            first = self.forms[table]._replace(has_inner=False).row(table)
            return f"gather({first}, {self._expression(index)}, a.operands[{table}].inner_stride)"
        arguments = [*map(self._expression, recipe.args), *map(repr, recipe.constants.values())]
        return f"{recipe.prim.name}({', '.join(arguments)})"


def why_unavailable(target: Target) -> str | None:
    return nvrtc.why_unavailable() if target.sm == 90 else f"the CUDA GEMM is for sm_90, not {target.name}"


def why_input_is_declined(x: Any) -> str | None:
    if _name(x.dtype) not in SUMS:
        return f"it multiplies {' or '.join(SUMS)}"
    return (
        "its inputs have at most three dimensions, and are a multiple of 16 wide"
        if len(x.shape) > 3 or x.shape[-1] % 16
        else None
    )


def why_declined(x: Any, w: Any, operands: Sequence[Any], recipe: str) -> str | None:
    """Of the tensors, only ``shape`` and ``dtype`` are read. Their rows must also be aligned to 16 bytes."""
    if why := why_input_is_declined(x):
        return why
    if w.dtype != x.dtype or w.shape[0] % PIECE:
        return f"its weights have the type of its inputs, and its outputs are a multiple of {PIECE} wide"
    if any(len(operand.shape) > 3 for operand in operands):
        return "it takes at most three dimensions"
    forms = [Form.of(operand, w) for operand in operands]
    calls = list(recipes.calls(recipes.decode([None, *forms], recipe)))
    rows = [x for call in calls if call.prim is not prims.low_rank for x in call.args if isinstance(x, Form)]
    if any(x.dtype not in _OPERAND_TYPES for x in forms) or any(x.width not in (0, 1, *HEADS) for x in rows):
        return f"its operands are floats, and its heads are {', '.join(map(str, HEADS))} wide"
    return next(
        (f"it has no such `{call.prim.name}`" for call in calls if not _has_device_function(call)), None
    )


def _has_device_function(call: Call) -> bool:
    """The recipe's operands are forms."""
    if call.prim is prims.join:
        return call.constants["dim"] == -2 and len(call.args) == 2 and call.args[0] == call.args[1]
    if call.prim is prims.gather:
        return call.args[0].width == 0
    first, *others = call.args
    if call.prim is prims.glu:
        return first.prim in _IN_PRODUCTS and call.constants["activation"] in ACTIVATIONS
    if call.prim is prims.low_rank:
        return first.prim is prims.rescale and others[0].dtype == others[1].dtype != "float32"
    if call.prim is prims.rescale:
        row_scale, *by_column = others
        varies = any(form and (form.has_outer or form.has_inner) for form in by_column)
        return call.args[0] is None and not varies and (row_scale is None or row_scale.width == 1)
    in_place = all(x.prim in (prims.join, prims.gather) for x in others if isinstance(x, Call))
    return call.prim.name in _PRIMS and in_place


def tiles(w: Any, recipe: str, output: torch.dtype) -> list[Tile]:
    """The tiles worth timing.

    The large ones load least, but leave no registers for a product in float32 or for ragged columns.
    Cooperative tiles pay only if K is long. An H100's 132 SMs get through 4608 rows of FLUX in three even
    waves of 192 × 192, and through 4096 in three of 128 × 256.
    """
    n, k = map(int, w.shape)
    wide, narrow = Tile(128, 192, 2, 1), Tile(192, 128, 1, 2)
    needs_whole_groups = (
        any(prim.by_head for prim in recipes.prims_in(recipe)) or output == scale_groups.CODES
    )
    # At its power limit an H100 runs the wide one up to 6% faster, which the autotuner's bursts do not show.
    large = [narrow if needs_whole_groups or n % wide.width else wide]
    if k >= 8192 and not needs_whole_groups:
        large += [Tile(192, 192, 1, 2, cooperative=3), Tile(128, 256, 2, 1, cooperative=2)]
    return [*(tile for tile in large if output.itemsize < 4 and n % tile.width == 0), SMALL_TILE]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _constants(**own: int) -> str:
    shared = {
        name: getattr(scale_groups, name)
        for name in ("SCALE_GROUP", "USUAL_EXPONENT", "SLACK", "EXPONENT_LIMIT")
    }
    rule = attention.block_spec(scale_groups.CODES)
    shared |= {"EXPONENT_SHIFT": rule.exponent_shift, "LEAST_EXPONENT": rule.least_exponent}
    return "\n".join(f"constexpr int {name} = {int(value)};" for name, value in (shared | own).items())


def requantize_source(dtype: torch.dtype, floats: int) -> str:
    constants = _constants(RAGGED=False, FRAGMENT=PIECE, THREADS=REQUANTIZE_THREADS, FLOATS=floats)
    return f'{constants}\n#define Float {_name(dtype)}\n#include "requantize.cu"'
