"""A SIMD vector of 16 float32 lanes as a Numba type, so that a kernel processes a 4x4 pixel block at a time.

Numba does not auto-vectorise loops that carry a transmittance and terminate early. With this type, kernels read like
scalar code, and LLVM maps each operation to the widest instructions that the processor has.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import models, overload, register_model

from splatlabel.common.kernels.jit import jit

LANE_COUNT = 16
_MANTISSA_BITS = 23
Float32x16 = Any
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_I32_VECTOR = ir.VectorType(_I32, LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _F32_VECTOR)


_VECTOR = _VectorType()


def _cast_to_vector(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Return a vector unchanged, and broadcast a scalar."""
    if numba_type == _VECTOR:
        return value
    first = builder.insert_element(
        _F32_VECTOR(ir.Undefined), context.cast(builder, value, numba_type, types.float32), _I32(0)
    )
    return builder.shuffle_vector(first, first, _I32_VECTOR([0] * LANE_COUNT))


def _make_codegen(emit_ir: Callable[..., Any]) -> Callable[..., Any]:
    """Return an intrinsic's code generator, which passes its arguments to `emit_ir` as vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_ir(
            builder, *(_cast_to_vector(context, builder, *pair) for pair in zip(signature.args, values, strict=True))
        )

    return generate_code


def _call_llvm_intrinsic(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
    return builder.call(function, values, **options)


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        return _VECTOR(a, b), _make_codegen(
            lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"])
        )

    @overload(python_operator)
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's
        return (lambda a, b: apply_instruction(a, b)) if _VECTOR in (a, b) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def select_greater(_: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `value > limit`, and `otherwise` in the others."""

    def emit_ir(builder: Any, x: Any, bound: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, bound), if_true, if_false)

    return _VECTOR(value, limit, then, otherwise), _make_codegen(emit_ir)


@intrinsic
def compare_greater_mask(_: Any, value: Any, limit: Any) -> Any:
    """Return a bit mask of the lanes where `value > limit`."""

    def emit_ir(builder: Any, x: Any, bound: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">", x, bound), ir.IntType(LANE_COUNT)), _I64)

    return types.int64(value, limit), _make_codegen(emit_ir)


@intrinsic
def pop_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit, and `bits` with that bit cleared."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        remaining_bits = builder.and_(values[0], builder.sub(values[0], _I64(1)))
        return context.make_tuple(
            builder, signature.return_type, [builder.cttz(values[0], ir.IntType(1)(1)), remaining_bits]
        )

    return types.UniTuple(types.int64, 2)(types.int64), generate_code


@intrinsic
def increment_atomic(_: Any, counter: Any) -> Any:
    """Atomically increment `counter`, an array of one int64, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), generate_code


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    return _VECTOR(scalar), _make_codegen(lambda builder, x: x)


@intrinsic
def reduce_sum(_: Any, value: Any) -> Any:
    def emit_ir(builder: Any, x: Any) -> Any:
        return _call_llvm_intrinsic(
            builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), x, fastmath=["reassoc"]
        )

    return types.float32(value), _make_codegen(emit_ir)


@intrinsic
def reduce_min(_: Any, value: Any) -> Any:
    """Return the minimum of the lanes, none of which may be NaN."""

    def emit_ir(builder: Any, x: Any) -> Any:
        return _call_llvm_intrinsic(builder, "vector.reduce.fmin", ir.FloatType(), x, fastmath=["nnan"])

    return types.float32(value), _make_codegen(emit_ir)


@intrinsic
def _scale_by_power_of_two(_: Any, value: Any, rounded: Any) -> Any:
    """Add the integer in the low mantissa bits of `rounded` to the exponent of `value`."""

    def emit_ir(builder: Any, x: Any, exponent: Any) -> Any:
        power = builder.shl(builder.bitcast(exponent, _I32_VECTOR), _I32_VECTOR([_MANTISSA_BITS] * LANE_COUNT))
        return builder.bitcast(builder.add(builder.bitcast(x, _I32_VECTOR), power), _F32_VECTOR)

    return _VECTOR(value, rounded), _make_codegen(emit_ir)


@intrinsic
def allocate_stack(_: Any, count: Any) -> Any:
    """Allocate `count` vectors on the stack. Call it first in a kernel, so that LLVM can promote them to registers."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.alloca(_F32_VECTOR, values[0]), ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate_code


def _compute_address(context: Any, builder: Any, signature: Any, values: Any, element_type: Any = _F32_VECTOR) -> Any:
    numba_type = signature.args[0]
    data = values[0]
    data = context.make_array(numba_type)(context, builder, data).data if isinstance(numba_type, types.Array) else data
    return builder.gep(builder.bitcast(data, element_type.as_pointer()), [values[1]])


def _cast_to_vector_pointer(builder: Any, address: Any, count: int) -> Any:
    return builder.bitcast(address, ir.VectorType(ir.FloatType(), count).as_pointer())


def _shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return vector `index` of a contiguous float32 array, or of a buffer from `allocate_stack`."""
    return _VECTOR(array, types.int64), lambda *arguments: arguments[1].load(_compute_address(*arguments), align=4)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _compute_address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, value), generate_code


@intrinsic
def load_at(_: Any, array: Any, offset: Any) -> Any:
    """Return the vector that starts at element `offset` of a contiguous float32 array."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _compute_address(context, builder, signature, values, ir.FloatType())
        return builder.load(_cast_to_vector_pointer(builder, address, LANE_COUNT), align=4)

    return _VECTOR(array, types.int64), generate_code


@intrinsic
def store_at(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _compute_address(context, builder, signature, values, ir.FloatType())
        builder.store(values[2], _cast_to_vector_pointer(builder, address, LANE_COUNT), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, value), generate_code


@intrinsic
def gather_colour_distances(_: Any, image: Any, columns: Any, rows: Any, reference: Any) -> Any:
    """Gather like `gather_bytes`. Return the SAD of the low three bytes from `reference`'s, and the high byte."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte_vector = ir.VectorType(ir.IntType(8), 4 * LANE_COUNT)
        words = _gather_words(context, builder, signature, values)
        a, b = (builder.bitcast(value, byte_vector) for value in (words, _broadcast_integer(builder, values[3])))
        larger, smaller = (builder.select(builder.icmp_unsigned(order, a, b), a, b) for order in "><")
        red, green, blue = _split_bytes(builder, builder.bitcast(builder.sub(larger, smaller), _I32_VECTOR), range(3))
        results = builder.add(builder.add(red, green), blue), *_split_bytes(builder, words, [3])
        return context.make_tuple(builder, signature.return_type, [builder.sitofp(x, _F32_VECTOR) for x in results])

    return types.UniTuple(_VECTOR, 2)(image, columns, rows, types.uint32), generate_code


def _split_bytes(builder: Any, words: Any, indices: Iterable[int]) -> list[Any]:
    mask = _I32_VECTOR([255] * LANE_COUNT)
    return [builder.and_(builder.lshr(words, _I32_VECTOR([8 * index] * LANE_COUNT)), mask) for index in indices]


def _broadcast_integer(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_I32_VECTOR(ir.Undefined), value, _I32(0))
    return _shuffle_lanes(builder, first, first, [0] * LANE_COUNT)


def _gather_words(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Load the pixels at the truncated columns `values[1]` and rows `values[2]` of the 32-bit image `values[0]`."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    width = _broadcast_integer(builder, builder.trunc(builder.extract_value(array.shape, 1), _I32))
    x, y = (builder.fptosi(value, _I32_VECTOR) for value in values[1:3])
    offsets = builder.add(x, builder.mul(y, width))
    words = _I32_VECTOR(ir.Undefined)
    for lane in map(_I32, range(LANE_COUNT)):
        offset = builder.zext(builder.extract_element(offsets, lane), _I64)
        words = builder.insert_element(words, builder.load(builder.gep(array.data, [offset])), lane)
    return words


def _unpack_words(context: Any, builder: Any, signature: Any, words: Any) -> Any:
    channels = [builder.sitofp(channel, _F32_VECTOR) for channel in _split_bytes(builder, words, range(4))]
    return context.make_tuple(builder, signature.return_type, channels)


@intrinsic
def gather_bytes(_: Any, image: Any, columns: Any, rows: Any) -> Any:
    """Gather the four bytes at (`columns`, `rows`), truncated, of a contiguous image of 32-bit pixels."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _unpack_words(context, builder, signature, _gather_words(context, builder, signature, values))

    return types.UniTuple(_VECTOR, 4)(image, columns, rows), generate_code


@intrinsic
def load_bytes(_: Any, image: Any, offset: Any) -> Any:
    """Return the four bytes of the pixels from flat `offset` on, of a contiguous image of 32-bit pixels."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(_compute_address(context, builder, signature, values, _I32), _I32_VECTOR.as_pointer())
        return _unpack_words(context, builder, signature, builder.load(address, align=4))

    return types.UniTuple(_VECTOR, 4)(image, types.int64), generate_code


@intrinsic
def truncate(_: Any, value: Any) -> Any:
    return _VECTOR(value), _make_codegen(lambda builder, x: _call_llvm_intrinsic(builder, "trunc", _F32_VECTOR, x))


def _compute_block_row_addresses(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    first = _compute_address(context, builder, signature, values, ir.FloatType())
    return [
        _cast_to_vector_pointer(builder, builder.gep(first, [builder.mul(values[2], _I64(row))]), 4) for row in range(4)
    ]


@intrinsic
def load_block(_: Any, image: Any, offset: Any, width: Any) -> Any:
    """Return the 4x4 block whose top left pixel is at flat `offset`, in an image with row stride `width`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, c, d = (
            builder.load(row, align=4) for row in _compute_block_row_addresses(context, builder, signature, values)
        )
        return _shuffle_lanes(
            builder, _shuffle_lanes(builder, a, b, range(8)), _shuffle_lanes(builder, c, d, range(8)), range(16)
        )

    return _VECTOR(image, types.int64, types.int64), generate_code


@intrinsic
def store_block(_: Any, image: Any, offset: Any, width: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for row, address in enumerate(_compute_block_row_addresses(context, builder, signature, values)):
            builder.store(_shuffle_lanes(builder, values[3], values[3], range(4 * row, 4 * row + 4)), address, align=4)
        return context.get_dummy_value()

    return types.void(image, types.int64, types.int64, value), generate_code


@intrinsic
def reduce_sum_batch(_: Any, array: Any, first: Any) -> Any:
    """Return the sums of the 16 vectors from index `first`, at a third of the cost of 16 `reduce_sum` calls."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = _compute_address(context, builder, signature, values)
        vectors = [builder.load(builder.gep(start, [_I64(row)]), align=4) for row in range(LANE_COUNT)]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [
                builder.fadd(*(_shuffle_lanes(builder, *pair, range(parity, 32, 2)) for parity in (0, 1)))
                for pair in pairs
            ]
        return vectors[0]

    return _VECTOR(array, types.int64), generate_code


_ROUNDING_BIAS = 1.5 * 2**_MANTISSA_BITS  # adding it rounds a float32 to an integer
_EXP2_POLYNOMIAL = np.polynomial.Chebyshev.interpolate(np.exp2, 4, domain=[-0.5, 0.5]).convert(
    kind=np.polynomial.Polynomial
)
_C0, _C1, _C2, _C3, _C4 = _EXP2_POLYNOMIAL.coef.tolist()


@jit(inline="always")
def exp2(value: Float32x16) -> Float32x16:
    """Return 2^`value` with a relative error of 4e-6. The result is undefined for |`value`| > 120."""
    rounded = value + _ROUNDING_BIAS
    x = value - (rounded - _ROUNDING_BIAS)
    return _scale_by_power_of_two(_C0 + x * (_C1 + x * (_C2 + x * (_C3 + x * _C4))), rounded)


@jit(inline="always")
def minimum(first: Float32x16, second: Float32x16) -> Float32x16:
    return select_greater(second, first, first, second)


@jit(inline="always")
def maximum(first: Float32x16, second: Float32x16) -> Float32x16:
    return select_greater(first, second, first, second)
