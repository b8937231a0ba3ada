"""A fixed-width vector type for numba, so that the hot loops do not rest on auto-vectorisation.

LLVM maps these vectors onto whatever the processor has (AVX-512, AVX2, NEON). A tuple,
called ``lanes``, carries the element type and the width into compiled code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

_FAST = ("contract",)
# An intrinsic is called without its first argument, which type checkers cannot follow.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    """The numba type of ``count`` floats in one register."""

    def __init__(self, dtype: types.Float, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


def _shuffle(builder: Any, value: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    return builder.shuffle_vector(value, value, mask)


@intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Read ``len(lanes)`` elements of a contiguous array, from a flat offset."""
    vector = Vector(array.dtype, lanes.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, vector), align=4)

    return vector(array, offset, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector into a contiguous array, at a flat offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=4)

    return types.void(array, offset, vector), emit


@intrinsic
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    """Repeat a number across the lanes."""
    vector = Vector(lanes.dtype, lanes.count)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value = context.cast(builder, args[0], scalar, vector.dtype)
        empty = ir.Constant(context.get_value_type(vector), None)
        first = builder.insert_element(empty, value, ir.IntType(32)(0))
        return _shuffle(builder, first, [0] * vector.count)

    return vector(scalar, lanes), emit


@intrinsic
def cache_line(_: Any, array: Any) -> Any:
    """The ``lanes`` of one cache line of an array's elements."""
    lanes = types.UniTuple(array.dtype, 512 // array.dtype.bitwidth)
    return lanes(array), lambda context, *_: context.get_constant_null(lanes)


@intrinsic
def butterflies(_: Any, vector: Any, width: Any) -> Any:
    """Apply the Hadamard stages of stride ``width`` and above that fit inside one vector."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value, lanes = args[0], range(vector.count)
        for stride in (1 << bit for bit in range(vector.count.bit_length() - 1)):
            signs = ir.Constant(value.type, [-1.0 if lane & stride else 1.0 for lane in lanes])
            partner = _shuffle(builder, value, [lane ^ stride for lane in lanes])
            mixed = builder.fadd(builder.fmul(value, signs, flags=_FAST), partner, flags=_FAST)
            wanted = builder.icmp_signed("<=", args[1], context.get_constant(width, stride))
            value = builder.select(wanted, mixed, value)
        return value

    return vector(vector, width), emit


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @type_callable(symbol)
    def _infer(_: Any) -> Callable[..., Any]:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    @lower_builtin(symbol, Vector, Vector)
    def _emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=_FAST)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
