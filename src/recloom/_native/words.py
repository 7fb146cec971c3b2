"""Reading and writing text eight or 64 bytes at a time, for compiled loops."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(64).as_pointer())


def _load(typing: Any, data: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_word_at(context, builder, *call), align=1)

    return types.int64(data, types.int64), emit


def _store(typing: Any, data: Any, position: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _word_at(context, builder, signature, arguments), align=1)

    return types.void(data, types.int64, types.int64), emit


def _equal(typing: Any, data: Any, position: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, places = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(32), 64)
        place = builder.bitcast(_word_at(context, builder, signature, arguments), kind.as_pointer())
        first = builder.insert_element(kind(None), arguments[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(first, first, places([0] * 64))
        equal = builder.icmp_unsigned("==", builder.load(place, align=1), wanted)
        return builder.bitcast(equal, ir.IntType(64))

    return types.int64(data, types.int64, types.uint8), emit


# equal_bytes(data, at, byte) has a bit for each of the 64 bytes there, set where it is `byte`.
equal_bytes = intrinsic(_equal)
# Eight bytes at any position, unchecked: load_word(data, at) and store_word(data, at, word).
load_word, store_word = intrinsic(_load), intrinsic(_store)
