"""Vectors of floats, in the manner of `dtopk.cpu.vectors`."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dtopk.arrays import Array
from dtopk.core.scoring import element_of
from dtopk.cpu.vectors import LANES, Vector, like, llvm, operation, processor_has

# Numba has no floats of 16 bits, so these two integer types stand for them.
_STAND_INS = {"float16": np.uint16, "bfloat16": np.int16}

_INT32 = ir.IntType(32)
_INTS, _SINGLES, _DOUBLES = (
    ir.VectorType(lane, LANES) for lane in (_INT32, ir.FloatType(), ir.DoubleType())
)


def stored(vectors: Array) -> Array:
    """Rows of one of `scoring.ELEMENTS`, as `row_at(rows, 0, i)` and `floats` take them."""
    return vectors.view(_STAND_INS.get(element_of(vectors.dtype), vectors.dtype))[None]


@intrinsic
def floats(context: Any, pointer: Any, index: Any, stop: Any) -> Any:
    """A vector of the `stored` numbers from `index` on: float64 if they are, and else float32.

    Nothing is read from `stop` on, and those lanes are zero.
    """
    element = pointer.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = _load_up_to(builder, *arguments)
        if element == types.uint16:
            return _from_halves(builder, loaded)
        if element == types.int16:
            return builder.bitcast(builder.shl(builder.zext(loaded, _INTS), _INTS(16)), _SINGLES)
        if element in (types.int8, types.uint8):
            return (builder.sitofp if element.signed else builder.uitofp)(loaded, _SINGLES)
        return loaded

    lane = element if element == types.float64 else types.float32
    return Vector(lane)(pointer, types.intp, types.intp), generate


def _load_up_to(builder: Any, pointer: Any, index: Any, stop: Any) -> Any:
    vector, left = ir.VectorType(pointer.type.pointee, LANES), builder.sub(stop, index)
    address = builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())
    loaded = cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), True) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1), loaded)
        with part:
            mask = builder.icmp_signed("<", _INTS(list(range(LANES))), like(builder, left, _INTS))
            arguments = address, _INT32(1), mask, vector(None)
            some = llvm(builder, "masked.load", vector, *arguments, named_for=vector)
            builder.store(some, loaded)
    return builder.load(loaded)


def _from_halves(builder: Any, bits: Any) -> Any:
    if processor_has("f16c") or builder.module.triple.startswith(("aarch64", "arm64")):
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _SINGLES)
    # Elsewhere LLVM would call a function that Numba does not link.
    signed = builder.shl(builder.sext(bits, _INTS), _INTS(13))
    moved = builder.and_(signed, _INTS(~0x70000000))
    finite = builder.fmul(builder.bitcast(moved, _SINGLES), _SINGLES(2.0**112))
    exponent = builder.and_(moved, _INTS(0x0F800000))
    endless = builder.bitcast(builder.or_(moved, _INTS(0x70000000)), _SINGLES)
    return builder.select(builder.icmp_signed("==", exponent, _INTS(0x0F800000)), endless, finite)


@operation(lambda vector: Vector(types.float64))
def widen(builder: Any, vector: Any) -> Any:
    return builder.fpext(vector, _DOUBLES)


@operation(lambda vector: Vector(types.float32))
def narrow(builder: Any, vector: Any) -> Any:
    return builder.fptrunc(vector, _SINGLES)


@operation(lambda left, right: left)
def plus(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


@operation(lambda left, right: left)
def minus(builder: Any, left: Any, right: Any) -> Any:
    return builder.fsub(left, right)


@operation(lambda left, right: left)
def times(builder: Any, left: Any, right: Any) -> Any:
    return builder.fmul(left, like(builder, right, left.type))


@operation(lambda left, right, addend: left)
def times_plus(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Rounds once or twice, as the machine prefers, so it has no place in a score."""
    arguments = left, like(builder, right, left.type), addend
    return llvm(builder, "fmuladd", left.type, *arguments)


@operation(lambda powers: powers)
def power_of_two(builder: Any, powers: Any) -> Any:
    """For float32 powers up to 0, to a relative 3e-7. NaN stays, and the least result is 2^-100."""
    least, shift = _SINGLES(-100.0), _SINGLES(1.5 * 2**23 + 127)
    powers = builder.select(builder.fcmp_ordered(">", least, powers), least, powers)
    # Adding the shift rounds to a whole power, and leaves its biased exponent in the lowest bits.
    shifted = builder.fadd(powers, shift)
    whole = builder.bitcast(builder.shl(builder.bitcast(shifted, _INTS), _INTS(23)), _SINGLES)
    fraction = builder.fsub(powers, builder.fsub(shifted, shift))
    series, *terms = (_SINGLES(math.log(2) ** i / math.factorial(i)) for i in range(6, -1, -1))
    for term in terms:
        series = llvm(builder, "fmuladd", _SINGLES, series, fraction, term)
    return builder.fmul(series, whole)


@operation(lambda vector: vector.dtype)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, in any order."""
    name, lane = "vector.reduce.fadd", vector.type.element
    return llvm(
        builder, name, lane, lane(-0.0), vector, named_for=vector.type, fastmath=("reassoc",)
    )


@operation(lambda vector: vector.dtype)
def total_in_pairs(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, neighbours first."""
    while (count := vector.type.count) > 1:
        picks = (ir.VectorType(_INT32, count // 2)(list(range(odd, count, 2))) for odd in (0, 1))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, _INT32(0))


@operation(lambda vector, limit: types.int64)
def lanes_reaching(builder: Any, vector: Any, limit: Any) -> Any:
    """A mask with bit `i` set where lane `i` is at least `limit`, which NaN never is."""
    reaching = builder.fcmp_ordered(">=", vector, like(builder, limit, vector.type))
    return builder.zext(builder.bitcast(reaching, ir.IntType(LANES)), ir.IntType(64))
