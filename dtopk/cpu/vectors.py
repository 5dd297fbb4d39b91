"""The vector and pointer operations that Numba lacks, written in portable LLVM.

A vector is `LANES` signed integers of any one width. LLVM spreads it over the registers that the
machine has, so nothing here names an instruction set. Where an operation takes vectors, a scalar
stands for a vector full of it. Kernels hold pointers rather than arrays, which spares their inner
loops reference counts and checks for negative indices.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

LANES = 16
CACHE_LINE = 64
_INT32 = ir.IntType(32)
_ARRAY = default_manager.lookup(types.int8[:])  # every array has the same fields
# Asking takes a lock of LLVM's, which only an import or a compilation may hold: see `loading.py`.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def processor_has(feature: str) -> bool:
    """Whether the code that Numba makes may use a feature, by LLVM's name for it."""
    return f"+{feature}" in _FEATURES


def operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *values)`. `result` maps argument types to its type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value() if signature.return_type == types.none else value

        def resolve(context: Any, *arguments: Any) -> Any:
            plain = [types.unliteral(argument) for argument in arguments]
            return result(*plain)(types.StarArgTuple.from_types(plain)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return decorate


def like(builder: Any, value: Any, model: Any) -> Any:
    """`value` in the type `model`: cut to its width, and repeated if that is a vector."""
    if value.type == model:
        return value
    if not isinstance(model, ir.VectorType):
        return builder.trunc(value, model)
    first = builder.insert_element(model(None), like(builder, value, model.element), _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, model.count)(None))


def llvm(
    builder: Any, name: str, result: Any, *arguments: Any, named_for: Any = None, **options: Any
) -> Any:
    """Calls one of LLVM's own intrinsics. Most are named for the type of their first operand."""
    kind = arguments[0].type if named_for is None else named_for
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{LANES}{kind.element.intrinsic_name}" if is_vector else kind
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments, **options)


def _vector_at(builder: Any, pointer: Any, index: Any) -> Any:
    vector = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _first(first: Any, *others: Any) -> Any:
    return first


# Memory


def _pointer(array: Any, *others: Any) -> Any:
    return types.CPointer(array.dtype)


@operation(_pointer)
def pointer_to(builder: Any, array: Any) -> Any:
    """The address of an array's first element. The caller keeps the array alive."""
    return builder.extract_value(array, _ARRAY.get_field_position("data"))


@operation(lambda address, example: types.CPointer(example))
def pointer_at(builder: Any, address: Any, example: Any) -> Any:
    """A pointer to elements like `example`, from an integer. The caller keeps them alive."""
    return builder.inttoptr(address, example.type.as_pointer())


@operation(_pointer)
def row_at(builder: Any, rows: Any, outer: Any, inner: Any) -> Any:
    """The address of `rows[outer, inner, 0]`."""
    data, strides = (
        builder.extract_value(rows, _ARRAY.get_field_position(name)) for name in ("data", "strides")
    )
    steps = cgutils.unpack_tuple(builder, strides, 2)
    return cgutils.get_item_pointer2(None, builder, data, steps, steps, "A", [outer, inner])


@operation(_pointer)
def aligned(builder: Any, array: Any) -> Any:
    """The first address in a `scratch` array at which a cache line begins."""
    data = builder.extract_value(array, _ARRAY.get_field_position("data"))
    address = builder.ptrtoint(data, cgutils.intp_t)
    gap = builder.and_(builder.neg(address), address.type(CACHE_LINE - 1))
    return cgutils.pointer_add(builder, data, gap)


@operation(_first)
def advance(builder: Any, pointer: Any, elements: Any) -> Any:
    return builder.gep(pointer, [elements])


@operation(lambda pointer, index: Vector(pointer.dtype))
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(_vector_at(builder, pointer, index), align=1)


@operation(lambda pointer, numbers: Vector(pointer.dtype))
def pick(builder: Any, pointer: Any, numbers: Any) -> Any:
    """Each lane from its own one of the vectors at `pointer`."""
    picked = ir.VectorType(pointer.type.pointee, LANES)(None)
    for lane in map(_INT32, range(LANES)):
        number = builder.zext(builder.extract_element(numbers, lane), cgutils.intp_t)
        vector = builder.gep(pointer, [builder.mul(number, number.type(LANES))])
        picked = builder.insert_element(picked, builder.load(builder.gep(vector, [lane])), lane)
    return picked


@operation(lambda *_: types.none)
def store(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    target = _vector_at(builder, pointer, index)
    builder.store(like(builder, vector, target.type.pointee), target, align=1)


@operation(lambda *_: types.none)
def move(builder: Any, target: Any, source: Any, count: Any) -> None:
    """Copies `count` elements between places that do not overlap."""
    size = source.type.pointee.get_abi_size(cpu_target.target_context.target_data)
    cgutils.raw_memcpy(builder, target, source, count, size)


@operation(lambda *_: types.none)
def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Asks for a vector ahead of its use. Any address is safe."""
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, keep_close, data_cache = _INT32(0), _INT32(3), _INT32(1)
    # Asking for only every other line is far worse than asking for none.
    size = pointer.type.pointee.get_abi_size(cpu_target.target_context.target_data)
    for offset in range(0, LANES * size, CACHE_LINE):
        line = builder.gep(address, [_INT32(offset)])
        builder.call(function, [line, for_reading, keep_close, data_cache])


# Lane by lane


@operation(Vector)
def repeat(builder: Any, scalar: Any) -> Any:
    return like(builder, scalar, ir.VectorType(scalar.type, LANES))


@operation(lambda start: Vector(types.int32))
def count_from(builder: Any, start: Any) -> Any:
    steps = ir.VectorType(_INT32, LANES)(list(range(LANES)))
    return builder.add(steps, like(builder, start, steps.type))


@operation(_first)
def add(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, like(builder, right, left.type))


@operation(_first)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return llvm(builder, "smax", left.type, left, like(builder, right, left.type))


@operation(_first)
def minimum(builder: Any, left: Any, right: Any) -> Any:
    return llvm(builder, "smin", left.type, left, like(builder, right, left.type))


@operation(lambda left, right, then, otherwise: otherwise)
def if_greater(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    greater = builder.icmp_signed(">", left, like(builder, right, left.type))
    return builder.select(greater, like(builder, then, otherwise.type), otherwise)


@operation(lambda flags, then, otherwise: then)
def if_set(builder: Any, flags: Any, then: Any, otherwise: Any) -> Any:
    is_set = builder.icmp_signed("!=", flags, flags.type(None))
    return builder.select(is_set, then, like(builder, otherwise, then.type))


@operation(_first)
def tally_below(builder: Any, tally: Any, vector: Any, limit: Any) -> Any:
    """Adds one to `tally` in the lanes where `vector` is below `limit`."""
    below = builder.icmp_signed("<", vector, like(builder, limit, vector.type))
    return builder.add(tally, builder.zext(below, tally.type))


# Across lanes


@operation(lambda vector: vector.dtype)
def greatest(builder: Any, vector: Any) -> Any:
    return llvm(builder, "vector.reduce.smax", vector.type.element, vector)


@operation(lambda vector: vector.dtype)
def least(builder: Any, vector: Any) -> Any:
    return llvm(builder, "vector.reduce.smin", vector.type.element, vector)


@operation(lambda *_: types.int64)
def lanes_below(builder: Any, vector: Any, limit: Any) -> Any:
    """A mask with bit `i` set where lane `i` is below `limit`."""
    below = builder.icmp_signed("<", vector, like(builder, limit, vector.type))
    return builder.zext(builder.bitcast(below, ir.IntType(LANES)), ir.IntType(64))


@operation(lambda *_: types.int64)
def lanes_clear(builder: Any, flags: Any) -> Any:
    """A mask with bit `i` set where lane `i` is zero."""
    clear = builder.icmp_signed("==", flags, flags.type(None))
    return builder.zext(builder.bitcast(clear, ir.IntType(LANES)), ir.IntType(64))


@operation(_first)
def lowest_bit(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, cgutils.true_bit)


@operation(lambda *_: types.int64)
def distance(builder: Any, high: Any, low: Any) -> Any:
    """`high - low` as 64 unsigned bits. Numba's own subtraction must not overflow."""
    return builder.zext(builder.sub(high, low), ir.IntType(64))


@operation(_first)
def bit_length(builder: Any, mask: Any) -> Any:
    return builder.sub(mask.type(mask.type.width), builder.ctlz(mask, cgutils.false_bit))


@operation(_first)
def count_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


# The map of `dtopk.core.order`, for vectors and scalars alike. `order` is a `keys.Constants`.


def _flips(builder: Any, signs: Any, flip: Any, negative_flip: Any) -> Any:
    negative = builder.icmp_signed("<", signs, signs.type(None))
    return builder.select(negative, builder.xor(flip, negative_flip), flip)


def _has_mask(order: Any) -> bool:
    """Whether `order` is a `keys.Magnitudes`, which has one more constant."""
    return bool(order.type.count == 8)


def _constants(builder: Any, order: Any, model: Any) -> list[Any]:
    return [like(builder, value, model) for value in cgutils.unpack_tuple(builder, order, 3)]


@operation(_first)
def to_keys(builder: Any, bits: Any, order: Any) -> Any:
    """Keys before the clamp, which keeps their order and so can wait until few are left."""
    flip, negative_flip, rotation = _constants(builder, order, bits.type)
    if _has_mask(order):
        masked = builder.and_(bits, like(builder, builder.extract_value(order, 7), bits.type))
        bits = llvm(builder, "abs", bits.type, masked, cgutils.false_bit)
    else:
        flip = _flips(builder, bits, flip, negative_flip)
    return builder.add(builder.xor(bits, flip), rotation)


@operation(lambda order: types.boolean)
def is_invertible(builder: Any, order: Any) -> Any:
    """A constant of the compiled code."""
    return cgutils.false_bit if _has_mask(order) else cgutils.true_bit


@operation(_first)
def to_bits(builder: Any, keys: Any, order: Any) -> Any:
    """The inverse of `to_keys`, where that `is_invertible`."""
    flip, negative_flip, rotation = _constants(builder, order, keys.type)
    flipped = builder.sub(keys, rotation)
    return builder.xor(flipped, _flips(builder, builder.xor(flipped, flip), flip, negative_flip))
