"""Write a recipe out as lines of Triton.

The index along each leading dimension is a variable: ``i2`` for dimension -2, ``i3`` for -3 and so on.
Loads are written before the first primitive, so that they are in flight together. A span may *defer* those of
tables, which rows share and a cache holds, to their use. They then take no registers while a norm waits.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qinductor.ops import prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe


@dataclass(frozen=True)
class Array:
    """A kernel's argument. Sizes and strides are integers or SymPy expressions."""

    name: str  # empty for an output that nothing reads
    sizes: Sequence[Any]
    strides: Sequence[Any]
    aligned: Sequence[bool]  # the strides that Triton must be told are multiples of 8


# Loads of one shape get one register layout. Otherwise Triton moves the rows through shared memory to suit a
# table that they share; this way it still loads the table once.
_SPREAD = " + tl.zeros((BLOCK_M, 1), tl.int32)"


@dataclass(frozen=True)
class _Span:
    """The columns that a value fills, in tiles that are ``block`` wide."""

    start: int
    stop: int
    block: int
    places: int  # if more than 1, the program has just one tile, in any of so many places
    spread: str = ""
    defers: bool = False

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def columns(self) -> dict[int, str]:
        """The value's own columns in each tile that it touches, by the tile's number."""
        tiles = [0] if self.places > 1 else range(self.start // self.block, -(-self.stop // self.block))
        return {tile: f"(columns + {tile * self.block - self.start})" for tile in tiles}

    def is_ragged(self, tile: int) -> bool:
        """Whether a tile may reach beyond the value."""
        first, last = (0, self.places - 1) if self.places > 1 else (tile, tile)
        return first * self.block < self.start or (last + 1) * self.block > self.stop


@dataclass(frozen=True)
class _Branches:
    """Where each part of a ``join`` starts. Outside a join there is one branch, and no dimension."""

    dim: int = 0
    starts: Sequence[Any] = (0,)


class _Place(NamedTuple):
    """Where an operand's values lie."""

    row: str  # the address of the program's rows
    offset: Callable[[str], str]  # of some columns within a row


class Codegen:
    """What a template calls to locate its operands and run its recipe on them."""

    def __init__(
        self,
        recipe: str,
        argument: Callable[[str], Array],
        output: Array,
        show: Callable[[Any], str],
        walks_recipe: bool = False,
    ) -> None:
        """The programs walk over the rows of the output, or else over those of the recipe's value."""
        self.argument, self.output, self._show = argument, output, show
        self.operands = [f"T{index}" for index in range(recipes.count_operands(recipe))]
        self.is_gated = prims.glu in recipes.prims_in(recipe)  # if so, the product is twice as wide
        self.row_count = show(math.prod(output.sizes[:-1]))
        self._recipe = recipes.decode(self.operands, recipe)
        self._walks_recipe = walks_recipe
        self._names = (f"v{number}" for number in itertools.count())
        self._loads: list[str] = []
        self._body: list[str] = []
        self._given: dict[str, str] = {}

    @property
    def width(self) -> int:
        return int(self.output.sizes[-1])

    @property
    def _walked(self) -> Sequence[Any]:
        return self._shape(self._recipe) if self._walks_recipe else self.output.sizes

    @property
    def _dims(self) -> list[int]:
        return [dim for dim in range(-2, -len(self._walked) - 1, -1) if self._walked[dim] != 1]

    def size(self, array: Array, dim: int) -> str:
        return self._show(array.sizes[dim])

    def stride(self, array: Array, dim: int) -> str:
        stride = self._show(array.strides[dim])
        return f"({stride} // 8 * 8)" if array.aligned[dim] else stride

    def unravel(self, row: str, without: int = 0) -> str:
        """Lines that set the indices from a row's number."""
        dims = [dim for dim in self._dims if dim != without]
        lines = [f"rest = {row}"] if dims else []
        for dim in dims[:-1]:
            size = self._show(self._walked[dim])
            lines += [f"i{-dim} = (rest % {size}).to(tl.int64)", f"rest = rest // {size}"]
        return "\n".join(lines + [f"i{-dim} = rest.to(tl.int64)" for dim in dims[-1:]])

    def locate_rows(self, dim: int) -> str:
        """Lines that give a program ``BLOCK_M`` rows along ``dim``; ``live`` tells which of them exist.

        The other indices are scalars, so an operand that does not vary along ``dim`` is loaded once.
        """
        size = self._show(self._walked[dim] if dim else 1)
        lines = [
            "program, chunk = tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS",
            f"blocks = ({size} + BLOCK_M - 1) // BLOCK_M",
            "block = program % blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]",
            f"live = block < {size}",
            f"i{-dim} = tl.minimum(block, {size} - 1).to(tl.int64)",
            self.unravel("program // blocks", without=dim),
            "columns = chunk * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]",
        ]
        return "\n".join(filter(None, lines))

    def store_rows(self, array: Array, row: str) -> str:
        """The line that stores a tuple of tiles where ``locate_rows`` put the program."""
        place = (self.row_start(array) + _SPREAD, self.column_step(array))
        return _call("store_row", *place, row, "live", "chunk", "CHUNKS", int(array.sizes[-1]))

    def row_start(self, array: Array, shift: Mapping[int, Any] | None = None, without: int = 0) -> str:
        terms = [array.name]
        for dim in (dim for dim in self._dims if dim != without):
            if -dim <= len(array.sizes) and array.sizes[dim] != 1 and array.strides[dim] != 0:
                start = (shift or {}).get(dim, 0)
                index = f"i{-dim}" if start == 0 else f"(i{-dim} - {self._show(start)})"
                terms.append(f"{index} * {self.stride(array, dim)}")
        return " + ".join(terms)

    def column_step(self, array: Array) -> str:
        step = array.strides[-1] if array.sizes[-1] != 1 else 1
        return self._show(step) if step in (0, 1, 2) else f"tl.full((), {self._show(step)}, tl.int64)"

    def compute_rows(self, result: str, block: int, chunks: int, defers: bool = False) -> str:
        """Lines that set ``result`` to the recipe's value as a tuple of tiles: whole rows, or one chunk."""
        width = int(self._shape(self._recipe)[-1])
        tiles = self._emit([self._recipe], _Span(0, width, block, chunks, _SPREAD, defers), _Branches())
        return self._finish(f"{result} = {_tuple(tiles)}")

    def compute_tile(self, tile: str, ragged: bool) -> str:
        """Lines that run the recipe on ``tile``, which holds its first operand at ``columns``.

        If it is ``ragged``, some of those may lie past the row's end.
        """
        self._given = {self.operands[0]: tile}
        # To the span it is one tile as wide as the row, or wider.
        width = self.width * (1 + self.is_gated)
        span = _Span(0, width, width + ragged, 1)
        return self._finish(f"{tile} = {self._emit([self._recipe], span, _Branches())[0]}")

    def _finish(self, last: str) -> str:
        lines, self._loads, self._body = [*self._loads, *self._body, last], [], []
        return "\n".join(lines)

    def _let(self, lines: list[str], expression: str) -> str:
        name = next(self._names)
        lines.append(f"{name} = {expression}")
        return name

    def _shape(self, recipe: Recipe) -> list[Any]:
        return recipes.shape(recipe, lambda name: self.argument(name).sizes)

    def _emit(self, alike: Sequence[Recipe], span: _Span, branches: _Branches) -> dict[int, str]:
        """The tiles of one value. ``alike`` holds its recipe in each branch; only operands differ."""
        first = alike[0]
        if first is None:
            return dict.fromkeys(span.columns, "None")
        if not isinstance(first, Call) or first.prim in (prims.as_row, prims.gather):
            return {0: self._given[first]} if first in self._given else self._load(alike, span, branches)
        if first.prim is prims.join:
            dim = int(first.constants["dim"])
            starts = itertools.accumulate((self._shape(part)[dim] for part in first.args[:-1]), initial=0)
            return self._emit(first.args, span, _Branches(dim, list(starts)))
        if first.prim is prims.concat:
            return self._concat(first.args, span)
        if first.prim is prims.unpack:
            return self._unpack(first, span)
        if first.prim in (prims.glu, prims.low_rank):
            return {0: self._mix_columns(first, self._emit(first.args[:1], span, branches)[0], span)}
        if first.prim in prims.NORMS:
            return self._norm(alike, span, branches)
        args = [self._emit(arg, span, branches) for arg in zip(*(call.args for call in alike), strict=True)]
        if first.prim is prims.keep:
            self._body.append(self.store_rows(self.argument("KEPT"), _tuple(args[0])))
            return args[0]
        name, constants = first.prim.name, [repr(value) for value in first.constants.values()]
        if first.prim.whole_row:
            row = self._let(self._body, _call(name, *map(_tuple, args), span.width, *constants))
            return {tile: f"{row}[{tile}]" for tile in span.columns}
        calls = {tile: _call(name, *(arg[tile] for arg in args), *constants) for tile in span.columns}
        return {tile: self._let(self._body, call) for tile, call in calls.items()}

    def _norm(self, alike: Sequence[Any], span: _Span, branches: _Branches) -> dict[int, str]:
        first, (xs, *affine) = alike[0], zip(*(call.args for call in alike), strict=True)
        x = _tuple(self._emit(xs, span, branches))
        row = self._let(self._body, _call(first.prim.name, x, span.width, first.constants["eps"]))
        tiles = {tile: f"{row}[{tile}]" for tile in span.columns}
        for step, tables in zip((prims.multiply, prims.add), affine, strict=False):
            if tables[0] is not None:
                for tile, table in self._emit(tables, span, branches).items():
                    tiles[tile] = self._let(self._body, _call(step.name, tiles[tile], table))
        return tiles

    def _mix_columns(self, call: Call, tile: str, span: _Span) -> str:
        """In a GEMM's tile. A gated one has the columns of its two halves in turn."""
        constants = call.constants
        if call.prim is prims.glu:
            halves, gate = self._let(self._body, _call("split_pairs", tile)), constants["gate"]
            activated = _call(constants["activation"], f"{halves}[{gate}]")
            return self._let(self._body, f"{activated} * {halves}[{1 - gate}]")
        down, up = map(self.argument, call.args[1:])
        bounds = [0, *(min(max(start, 0), span.width) for start in constants["starts"]), span.width]
        for layer, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                rows = f"{self.row_start(down)} + {layer * constants['rank']}{_SPREAD}"
                factors = rows, f"{up.name} + columns * {self.stride(up, 0)}"
                own = f"(columns >= {start}) & (columns < {stop})"
                tile = self._let(self._body, _call("low_rank", tile, *factors, own, constants["rank"]))
        return tile

    def _concat(self, parts: Sequence[Recipe], span: _Span) -> dict[int, str]:
        """Two parts that meet inside a tile are zero in each other's lanes, so their sum is that tile."""
        tiles: dict[int, str] = {}
        start = 0
        for part in parts:
            stop = start + int(self._shape(part)[-1])
            for tile, value in self._emit([part], replace(span, start=start, stop=stop), _Branches()).items():
                tiles[tile] = self._let(self._body, f"{tiles[tile]} + {value}") if tile in tiles else value
            start = stop
        return tiles

    def _unpack(self, call: Call, span: _Span) -> dict[int, str]:
        """The one primitive that loads for itself: its operands are narrower than its result."""
        *packed, table = call.args
        rows = [
            name and self._let(self._loads, self.row_start(self.argument(name)) + span.spread)
            for name in packed
        ]
        constants = [repr(value) for value in call.constants.values()]
        return {
            tile: self._let(
                self._loads,
                _call("unpack", *rows, table, f"(chunk + {tile}) * BLOCK_N", "BLOCK_N", *constants),
            )
            for tile in span.columns
        }

    def _load(self, operands: Sequence[Recipe], span: _Span, branches: _Branches) -> dict[int, str]:
        shifts = [{branches.dim: start} for start in branches.starts]
        places = [self._locate(x, shift, span.spread) for x, shift in zip(operands, shifts, strict=True)]
        rows = [self._let(self._loads, place.row + span.spread) for place in places]
        if self._shape(operands[0])[-1] == 1 and span.width != 1:
            value = self._let(self._loads, f"tl.load({self._select(rows, branches)}).to(tl.float32)")
            return dict.fromkeys(span.columns, value)
        tiles, lines = {}, self._body if span.defers and all(map(self._is_table, operands)) else self._loads
        for tile, columns in span.columns.items():
            options = [f"{row} + {place.offset(columns)}" for row, place in zip(rows, places, strict=True)]
            ragged = span.is_ragged(tile)
            load = _call("load_tile", self._select(options, branches), columns, span.width, ragged)
            tiles[tile] = self._let(lines, load)
        return tiles

    def _is_table(self, operand: Recipe) -> bool:
        if isinstance(operand, Call):
            return operand.prim is prims.gather
        return [1, *self.argument(operand).sizes][-2] == 1

    def _locate(self, operand: Recipe, shift: Mapping[int, Any], spread: str) -> _Place:
        array = self.argument(operand.args[0] if isinstance(operand, Call) else operand)
        step = self.column_step(array)
        if not isinstance(operand, Call):
            row = self.row_start(array, shift)
        elif operand.prim is prims.gather:
            index = f"tl.load({self.row_start(self.argument(operand.args[1]), shift)}{spread}).to(tl.int64)"
            row = f"{self.row_start(array, shift, without=-2)} + {index} * {self.stride(array, -2)}"
        else:
            return self._locate_as_row(array, operand.constants["shape"], shift)
        return _Place(row, lambda columns: f"{columns} * {step}")

    def _locate_as_row(self, array: Array, shape: Sequence[int], shift: Mapping[int, Any]) -> _Place:
        def offset(columns: str) -> str:
            terms = [
                f"{columns} % {shape[-1]} * {self.column_step(array)}"
                if array.sizes[-1] != 1
                else f"{columns} * 0"
            ]
            for dim in (dim for dim in range(-len(shape), -1) if array.sizes[dim] != 1):
                index = f"{columns} // {math.prod(shape[dim + 1 :])} % {shape[dim]}"
                terms.append(f"({index}).to(tl.int64) * {self.stride(array, dim)}")
            return " + ".join(terms)

        leading = ([*part[: 1 - len(shape)]] for part in (array.sizes, array.strides, array.aligned))
        return _Place(self.row_start(Array(array.name, *leading), shift), offset)

    def _select(self, values: Sequence[str], branches: _Branches) -> str:
        """Each row's own of the branches' values."""
        result = values[0]
        for value, start in zip(values[1:], branches.starts[1:], strict=True):
            if value != result:
                result = f"tl.where(i{-branches.dim} < {self._show(start)}, {result}, {value})"
        return result


def _call(function: str, *args: Any) -> str:
    return f"{function}({', '.join(map(str, args))})"


def _tuple(tiles: Mapping[int, str]) -> str:
    return "None" if "None" in tiles.values() else f"({', '.join(tiles.values())},)"
