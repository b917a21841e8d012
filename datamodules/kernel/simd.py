"""Vectors for Numba, which does not vectorise work on interleaved pixels, or over a filter's taps, by itself.

LLVM lowers the vector to whatever the CPU has (AVX-512, AVX2, SSE or NEON). Indices count elements of
one-dimensional arrays, and are checked under NUMBA_BOUNDSCHECK=1 like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LANES = 32
CACHE_LINE = 64  # bytes
FLOATS_IN_A_LINE = CACHE_LINE // 4
WEIGHT_BITS = 24  # as in Pillow's blur
PIXELS = 8  # to a vector, each as three channels and a spare lane
# Where each pixel stands in a vector. In this order, parting them into planes keeps each in its half of a register.
PLACES = (0, 2, 4, 6, 1, 3, 5, 7)
_IN_PLACE = sorted(range(PIXELS), key=PLACES.__getitem__)

intrinsic: Any = extending.intrinsic  # its own annotations do not allow for these signatures

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Lanes) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = _Lanes()


@dataclass(frozen=True)
class Integers:
    """A vector of whole numbers, whose arithmetic is written out as instructions. A lone number goes in every lane."""

    builder: Any
    value: Any

    def __add__(self, other: Any) -> "Integers":
        return self._with("add", other)

    def __sub__(self, other: Any) -> "Integers":
        return self._with("sub", other)

    def __mul__(self, other: Any) -> "Integers":
        return self._with("mul", other)

    def __or__(self, other: Any) -> "Integers":
        return self._with("or_", other)

    def __rshift__(self, bits: int) -> "Integers":
        return self._with("ashr", bits)

    def widened(self, bits: int, signed: bool = False) -> "Integers":
        extend = self.builder.sext if signed else self.builder.zext
        return Integers(self.builder, extend(self.value, ir.VectorType(ir.IntType(bits), self.value.type.count)))

    def narrowed(self, bits: int) -> "Integers":
        narrow = ir.VectorType(ir.IntType(bits), self.value.type.count)
        return Integers(self.builder, self.builder.trunc(self.value, narrow))

    def _with(self, operation: str, other: Any) -> "Integers":
        vector = self.value.type
        if isinstance(other, Integers):
            other = other.value
        elif isinstance(other, int):
            other = vector([other] * vector.count)
        else:
            other = _repeated(self.builder, other, vector.count)
        return Integers(self.builder, getattr(self.builder, operation)(self.value, other))


def address(context: Any, builder: Any, array_type: Any, value: Any, index: Any, count: int) -> tuple[Any, Any]:
    """The address of `count` elements of an array, and their vector type."""
    array = context.make_array(array_type)(context, builder, value)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer()), vector


def load_vector(context: Any, builder: Any, array_type: Any, value: Any, index: Any, count: int) -> Any:
    pointer, vector = address(context, builder, array_type, value, index, count)
    return builder.load(pointer, align=1, typ=vector)


def shuffle(builder: Any, first: Any, second: Any, picks: range | list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks)))


def _call(builder: Any, name: str, vectors: Any) -> Any:
    vector = vectors[0].type
    kind = ir.FunctionType(vector, [vector] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vector.count}f32")
    return builder.call(function, vectors)


def _floats(values: Sequence[float]) -> Any:
    return ir.VectorType(ir.FloatType(), len(values))([float(each) for each in values])


def _repeated(builder: Any, value: Any, count: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, count)(None), value, ir.IntType(32)(0))
    return shuffle(builder, one, one, [0] * count)


def saturated_bytes(builder: Any, whole: Any) -> Any:
    """Held from 0 to 255. In this form, LLVM finds the CPU's saturating instructions."""
    count = whole.type.count
    for comparison, bound in ((">", whole.type([0] * count)), ("<", whole.type([255] * count))):
        whole = builder.select(builder.icmp_signed(comparison, whole, bound), whole, bound)
    return builder.trunc(whole, ir.VectorType(ir.IntType(8), count))


@intrinsic
def repeat(_: Any, value: Any) -> Any:
    """`value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeated(builder, args[0], LANES)

    return _lanes(types.float32), emit


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """32 floats, or 32 bytes as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = load_vector(context, builder, array, args[0], args[1], LANES)
        return loaded if array.dtype == types.float32 else builder.uitofp(loaded, _VECTOR)

    return _lanes(array, types.intp), emit


@intrinsic
def load_pixels(_: Any, line: Any, starts: Any, index: Any, shift: Any) -> Any:
    """Four floats from `line[start + shift]` for each of the eight starts at `starts[index]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = []
        for pixel in _IN_PLACE:
            start = load_vector(context, builder, starts, args[1], builder.add(args[2], args[2].type(pixel)), 1)
            at = builder.add(builder.extract_element(start, ir.IntType(32)(0)), args[3])
            parts.append(load_vector(context, builder, line, args[0], at, 4))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
        return parts[0]

    return _lanes(line, starts, types.intp, types.intp), emit


def _run_copier(order: range) -> Any:
    """An intrinsic that parts eight neighbouring RGB pixels, in this order, into planes that lie `stride` apart."""

    def copy_run(_: Any, planes: Any, index: Any, stride: Any, memory: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            run = load_vector(context, builder, memory, args[3], args[4], 3 * PIXELS)
            for channel in range(3):
                at = builder.add(args[1], builder.mul(args[2], args[2].type(channel)))
                pointer, floats = address(context, builder, planes, args[0], at, PIXELS)
                levels = shuffle(builder, run, run, [3 * pixel + channel for pixel in order])
                builder.store(builder.uitofp(levels, floats), pointer, align=1)

        return types.void(planes, types.intp, types.intp, memory, types.intp), emit

    return intrinsic(copy_run)


copy_run, copy_run_backwards = _run_copier(range(PIXELS)), _run_copier(range(PIXELS)[::-1])


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, total: Any) -> Any:
    """`left * right + total`, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", args)

    return _lanes(_lanes, _lanes, _lanes), emit


@intrinsic
def whole_levels(_: Any, vector: Any) -> Any:
    """Rounded to grey levels, as in Pillow; a recipe then gives the same pixels however it is cut into passes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (levels,) = args
        for comparison, bound in ((">", _VECTOR([0.0] * LANES)), ("<", _VECTOR([255.0] * LANES))):
            levels = builder.select(builder.fcmp_ordered(comparison, levels, bound), levels, bound)
        return _call(builder, "rint", [levels])

    return _lanes(_lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write 32 floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], LANES)[0], align=1)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def store_planes(_: Any, planes: Any, index: Any, stride: Any, vector: Any) -> Any:
    """Write eight pixels as eight floats in each of three planes, which lie `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for channel in range(3):
            at = builder.add(args[1], builder.mul(args[2], args[2].type(channel)))
            plane = shuffle(builder, args[3], args[3], [4 * place + channel for place in PLACES])
            builder.store(plane, address(context, builder, planes, args[0], at, PIXELS)[0], align=1)

    return types.void(planes, types.intp, types.intp, _lanes), emit


@intrinsic
def stream_line(_: Any, target: Any, at: Any, source: Any, start: Any, scale: Any, shift: Any) -> Any:
    """Write `source * scale + shift` to one whole cache line of floats, without first reading that from memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if target.dtype != types.float32:  # Numba compiles the call for other batches too, which never reach it
            return
        count = FLOATS_IN_A_LINE
        levels = load_vector(context, builder, source, args[2], args[3], count)
        if source.dtype != types.float32:
            levels = builder.uitofp(levels, ir.VectorType(ir.FloatType(), count))
        scales, shifts = (_repeated(builder, each, count) for each in args[4:])
        pointer, _ = address(context, builder, target, args[0], args[1], count)
        written = builder.store(builder.fadd(builder.fmul(levels, scales), shifts), pointer, align=CACHE_LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, types.intp, source, types.intp, types.float32, types.float32), emit


@intrinsic
def finish_streaming(_: Any) -> Any:
    """Make what was streamed visible to other cores."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element's cache line from memory. An index that is out of bounds does no harm."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(2), word(1)])  # to read, into the second level, as data

    return types.void(array, types.intp), emit


@intrinsic
def convolve(_: Any, source: Any, target: Any, index: Any, step: Any, weights: Any) -> Any:
    """Write 32 bytes, each a weighted sum of the source's at its own place and at multiples of `step` to both sides.

    The weights start with the middle one, and are in units of 2**-WEIGHT_BITS.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shorts, words = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(32), LANES)

        def levels(at: Any) -> Any:
            return builder.zext(load_vector(context, builder, source, args[0], at, LANES), shorts)

        def weighted(values: Any, tap: Any) -> Any:
            weight = load_vector(context, builder, weights, args[4], tap, 1)
            return builder.mul(builder.zext(values, words), shuffle(builder, weight, weight, [0] * LANES))

        middle, step, half = args[2], args[3], words([1 << (WEIGHT_BITS - 1)] * LANES)
        total = cgutils.alloca_once_value(builder, builder.add(weighted(levels(middle), step.type(0)), half))
        taps = context.make_array(weights)(context, builder, args[4]).nitems
        with cgutils.for_range(builder, taps, start=step.type(1)) as loop:
            distance = builder.mul(loop.index, step)
            pair = builder.add(levels(builder.sub(middle, distance)), levels(builder.add(middle, distance)))
            builder.store(builder.add(builder.load(total), weighted(pair, loop.index)), total)
        pointer, vector = address(context, builder, target, args[1], middle, LANES)
        builder.store(
            builder.trunc(builder.lshr(builder.load(total), words([WEIGHT_BITS] * LANES)), vector), pointer, align=1
        )

    return types.void(source, target, types.intp, types.intp, weights), emit


def interpolator(polynomials: Sequence[Sequence[float]], bias: float) -> Any:
    """An intrinsic that blends a square of pixels, each four bytes in a word, into one word.

    Each row and column of the square has a polynomial, highest power first, which gives its weight for a fraction.
    """
    side = len(polynomials)

    def weights(builder: Any, fraction: Any, lanes_each: int) -> Any:
        powers = [
            _floats([each for each in power for _ in range(lanes_each)]) for power in zip(*polynomials, strict=True)
        ]
        total, fractions = powers[0], _repeated(builder, fraction, side * lanes_each)
        for power in powers[1:]:
            total = _call(builder, "fmuladd", [total, fractions, power])
        return total

    def interpolate(_: Any, words: Any, corner: Any, pitch: Any, across: Any, down: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            of_rows, total = weights(builder, args[4], 1), None
            for row in range(side):
                at = builder.add(args[1], builder.mul(args[2], args[2].type(row)))
                levels = builder.bitcast(
                    load_vector(context, builder, words, args[0], at, side), ir.VectorType(ir.IntType(8), 4 * side)
                )
                levels = builder.uitofp(levels, ir.VectorType(ir.FloatType(), 4 * side))
                weight = shuffle(builder, of_rows, of_rows, [row] * 4 * side)
                total = (
                    builder.fmul(levels, weight)
                    if total is None
                    else _call(builder, "fmuladd", [levels, weight, total])
                )
            pixel = builder.fmul(total, weights(builder, args[3], 4))
            while (count := pixel.type.count) > 4:
                halves = (
                    shuffle(builder, pixel, pixel, half) for half in (range(count // 2), range(count // 2, count))
                )
                pixel = builder.fadd(*halves)
            whole = builder.fptosi(builder.fadd(pixel, _floats([bias] * 4)), ir.VectorType(ir.IntType(32), 4))
            return builder.bitcast(saturated_bytes(builder, whole), ir.IntType(32))

        return types.uint32(words, types.intp, types.intp, types.float32, types.float32), emit

    return intrinsic(interpolate)
