"""Bytes taken eight at a time, highest first, for Numba."""

from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types

from datamodules.kernel.simd import address, intrinsic
from datamodules.system.jit import inline

Bytes = npt.NDArray[np.uint8]

_WORD = ir.IntType(64)


def _word_pointer(context: Any, builder: Any, array: Any, args: Any) -> Any:
    return builder.bitcast(address(context, builder, array, args[0], args[1], 8)[0], _WORD.as_pointer())


@intrinsic
def word_at(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bswap(builder.load(_word_pointer(context, builder, array, args), align=1, typ=_WORD))

    return types.uint64(array, types.intp), emit


@intrinsic
def put_word(_: Any, array: Any, index: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(builder.bswap(args[2]), _word_pointer(context, builder, array, args), align=1)

    return types.void(array, types.intp, types.uint64), emit


@intrinsic
def leading_zeros(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@inline()
def bits_at(data: Bytes, position: int) -> np.uint64:
    """The bits from this one on, at the top of a word: at least 57 of them."""
    word: np.uint64 = word_at(data, position >> 3)
    return word << np.uint64(position & 7)
