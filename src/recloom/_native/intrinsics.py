"""The few low-level operations that drivers need and Numba lacks."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

types: Any = numba.types  # its annotations lack the pointer types
_I64 = ir.IntType(64)

Codegen = tuple[Any, Callable[..., Any]]


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a Numba function that only drivers call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    compiled: Callable[..., Any] = numba.njit(**options)(function)
    return compiled


def _pointer(typing: Any, address: Any, dtype: Any) -> Codegen:
    """`pointer(address, np.int32)`: indexable, with none of an array's negative-index fix-ups."""
    result = types.CPointer(dtype.dtype)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), codegen


def _record(typing: Any, address: Any, dtype: Any, index: Any) -> Codegen:
    """`record(address, DTYPE, index)`: a live reference to that element of a record array."""
    result = dtype.dtype

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = arguments[0] if arguments[0].type == _I64 else builder.ptrtoint(arguments[0], _I64)
        element = builder.add(base, builder.mul(arguments[2], _I64(result.size)))
        return builder.inttoptr(element, context.get_value_type(result))

    return result(address, dtype, types.int64), codegen


def _fetch_add(typing: Any, target: Any, field: Any, amount: Any) -> Codegen:
    """`fetch_add(record, "field", n)`: add atomically, and return the earlier value."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = _I64(target.offset(field.literal_value))
        slot = builder.add(builder.ptrtoint(arguments[0], _I64), offset)
        counter = builder.inttoptr(slot, _I64.as_pointer())
        return builder.atomic_rmw("add", counter, arguments[2], "acq_rel")

    return types.int64(target, field, types.int64), codegen


def _call(typing: Any, routine: Any, values: Any) -> Codegen:
    """`call(address, (a, b))`: run a routine on 64-bit integers; records go by address."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        items = [builder.extract_value(arguments[1], index) for index in range(len(values))]
        items = [item if item.type == _I64 else builder.ptrtoint(item, _I64) for item in items]
        function = ir.FunctionType(ir.VoidType(), [_I64] * len(items))
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), items)
        return context.get_dummy_value()

    return types.void(types.int64, values), codegen


def _ask(typing: Any, function: Any) -> Codegen:
    """`ask(address)`: call a C function that takes nothing and returns an `int`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), []).as_pointer()
        return builder.sext(builder.call(builder.inttoptr(arguments[0], kind), []), _I64)

    return types.int64(types.int64), codegen


def _prefetch(typing: Any, address: Any) -> Codegen:
    """`prefetch(address)`: start reading a cache line. Any address is harmless."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], byte), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), codegen


def _count_bits(typing: Any, bits: Any) -> Codegen:
    """`count_bits(bits)`: how many are set."""
    return types.int64(types.int64), lambda _, builder, __, given: builder.ctpop(given[0])


def _lowest_bit(typing: Any, bits: Any) -> Codegen:
    """`lowest_bit(bits)`: the place of the lowest that is set, or 64."""
    zero_is_poison = ir.IntType(1)(0)
    return types.int64(types.int64), lambda _, builder, __, x: builder.cttz(x[0], zero_is_poison)


ask = intrinsic(_ask)
prefetch = intrinsic(_prefetch)
count_bits = intrinsic(_count_bits)
lowest_bit = intrinsic(_lowest_bit)
pointer = intrinsic(_pointer)
record = intrinsic(_record)
fetch_add = intrinsic(prefer_literal=True)(_fetch_add)
call = intrinsic(_call)
