"""The inverse DCT of a JPEG block, at full or reduced size, as one run of vector instructions.

The arithmetic is that of libjpeg's accurate integer method (Loeffler, Ligtenberg and Moschytz, 1989), with constants in
13 bits, so the pixels are the same to the last bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from datamodules.kernel.simd import Integers, address, intrinsic, load_vector, saturated_bytes, shuffle

_INTS = ir.VectorType(ir.IntType(32), 8)
_SPARE_BITS = 2  # of precision, between the two passes
_MOST_BETWEEN = 1 << 14  # libjpeg-turbo adds two such values in 16 bits. No real picture comes near.


Halves = tuple[list[Integers], list[Integers]]  # the even and odd frequencies' parts of the first half of the results


def _eight(x: Sequence[Integers], bias: int) -> Halves:
    turn = (x[2] + x[6]) * 4433
    outer, middle = turn + x[2] * 6270, turn - x[6] * 15137
    plus, minus = (x[0] + x[4]) * 8192 + bias, (x[0] - x[4]) * 8192 + bias
    shared = (x[7] + x[3] + x[5] + x[1]) * 9633
    of_7_1, of_5_3 = (x[7] + x[1]) * 7373, (x[5] + x[3]) * 20995
    of_7_3, of_5_1 = shared - (x[7] + x[3]) * 16069, shared - (x[5] + x[1]) * 3196
    odd = [
        x[1] * 12299 - of_7_1 + of_5_1,
        x[3] * 25172 - of_5_3 + of_7_3,
        x[5] * 16819 - of_5_3 + of_5_1,
        x[7] * 2446 - of_7_1 + of_7_3,
    ]
    return [plus + outer, minus + middle, minus - middle, plus - outer], odd


def _four(x: Sequence[Integers], bias: int) -> Halves:
    level, turn = x[0] * 16384 + bias, x[2] * 15137 - x[6] * 6270
    odd = [
        x[1] * 20995 + x[3] * 7373 - x[5] * 4926 - x[7] * 4176,
        x[1] * 8697 - x[3] * 17799 + x[5] * 11893 - x[7] * 1730,
    ]
    return [level + turn, level - turn], odd


def _two(x: Sequence[Integers], bias: int) -> Halves:
    return [x[0] * 32768 + bias], [x[1] * 29692 - x[3] * 10426 + x[5] * 6967 - x[7] * 5906]


def _transposed(rows: Sequence[Integers]) -> list[Integers]:
    """In the three rounds that x86 and ARM have instructions for. Rows that are missing do not matter."""
    builder = rows[0].builder
    values = [rows[at % len(rows)].value for at in range(8)]

    def pairs(distance: int, low: list[int], step: int) -> list[Any]:
        firsts = [at for at in range(8) if not at & distance]
        picks = low, [each + step for each in low]
        return [shuffle(builder, values[at], values[at + distance], own) for at in firsts for own in picks]

    values = pairs(1, [0, 8, 1, 9, 4, 12, 5, 13], 2)
    values = pairs(2, [0, 1, 8, 9, 4, 5, 12, 13], 2)
    values = pairs(4, [0, 1, 2, 3, 8, 9, 10, 11], 4)
    return [Integers(builder, each) for each in (*values[::2], *values[1::2])]


def _inverse(side: int, halves: Callable[[Sequence[Integers], int], Halves], bits: int) -> Any:
    """An intrinsic that writes a square of this `side`. The constants of its `halves` have so many `bits`."""

    def one_pass(rows: Sequence[Integers], shift: int, offset: int) -> list[Integers]:
        parts = list(zip(*halves(rows, (2 * offset + 1) << (shift - 1)), strict=True))
        return [*((even + odd) >> shift for even, odd in parts), *((even - odd) >> shift for even, odd in parts[::-1])]

    def inverse(_: Any, blocks: Any, start: Any, steps: Any, first: Any, plane: Any, corner: Any, pitch: Any) -> Any:
        """Takes `blocks[start:]` times `steps[first:]`, and zeroes the block. Gives 0 unless it is out of range."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rows = []
            for row in range(8):
                at, step_at = (builder.add(each, each.type(8 * row)) for each in (args[1], args[3]))
                coefficients = load_vector(context, builder, blocks, args[0], at, 8)
                product = builder.mul(coefficients, load_vector(context, builder, steps, args[2], step_at, 8))
                rows.append(Integers(builder, product).widened(32, signed=True))
            pointer, vector = address(context, builder, blocks, args[0], args[1], 64)
            builder.store(vector(None), pointer, align=1)

            rows = one_pass(rows, bits - _SPARE_BITS, 0)
            excess = rows[0] + _MOST_BETWEEN
            for each in rows[1:]:
                excess |= each + _MOST_BETWEEN
            levels = [each.value for each in one_pass(_transposed(rows), bits + _SPARE_BITS + 3, 128)]
            while len(levels) > 1:
                pairs = zip(levels[::2], levels[1::2], strict=True)
                levels = [shuffle(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
            columns = saturated_bytes(builder, levels[0])
            square = shuffle(builder, columns, columns, [8 * x + y for y in range(side) for x in range(side)])
            for y in range(side):
                at = builder.add(args[5], builder.mul(args[6], args[6].type(y)))
                line = shuffle(builder, square, square, range(y * side, (y + 1) * side))
                builder.store(line, address(context, builder, plane, args[4], at, side)[0], align=1)
            outside = builder.icmp_unsigned(">=", excess.value, _INTS([2 * _MOST_BETWEEN] * 8))
            return builder.bitcast(outside, ir.IntType(8))

        return types.uint8(blocks, types.intp, steps, types.intp, plane, types.intp, types.intp), emit

    return intrinsic(inverse)


inverse_8, inverse_4, inverse_2 = _inverse(8, _eight, 13), _inverse(4, _four, 14), _inverse(2, _two, 15)
