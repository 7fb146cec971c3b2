"""Turning a term, which is PyTorch code, into LLVM vector arithmetic."""

import functools
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from torch import fx

from recloom.metrics.definitions import Term

DOUBLE, LONG, BIT = ir.DoubleType(), ir.IntType(64), ir.IntType(1)
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "div": "fdiv"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}
_LOGIC = {"and_": "and_", "or_": "or_"}
_MODULES = ("_operator", "torch")


class UntraceableError(Exception):
    """A term does something that has no translation here."""


def trace(term: Term) -> fx.Graph | None:
    """The term's operations, or None if it must run as PyTorch code."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs: list[Any] = [fx.Proxy(graph.placeholder(name), tracer) for name in "pyw"]
    try:
        graph.output(tracer.create_arg(term(*inputs)))
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
        trial = Vectors(ir.IRBuilder(function.append_basic_block()), 1)
        trial.evaluate(graph, [trial.constant(1)] * 3)
    except Exception:  # whatever it was, the term itself is known to work on tensors
        return None
    return graph


class Vectors:
    """Arithmetic on `width` float64 lanes, with PyTorch's meaning for NaN and for booleans."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        self.floats, self.longs = ir.VectorType(DOUBLE, width), ir.VectorType(LONG, width)
        self._normal: list[Any] = []  # values known to be neither tiny nor negative

    def constant(self, value: float) -> Any:
        return ir.Constant(self.floats, [float(value)] * self.width)

    def evaluate(self, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        *nodes, output = graph.nodes
        values = dict(zip(nodes, inputs, strict=False))
        for node in nodes[len(inputs) :]:
            if node.op != "call_method" and node.target.__module__ not in _MODULES:
                raise UntraceableError
            arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            name = getattr(node.target, "__name__", node.target)
            if name == "where" and node.op == "call_method":  # x.where(mask, y)
                arguments = arguments[1], arguments[0], *arguments[2:]
            values[node] = self._apply(name, *arguments, **keywords)
        return self.number(values[output.args[0]])

    def _apply(self, name: str, *operands: Any, **keywords: Any) -> Any:
        if name in _ARITHMETIC and not keywords:
            self._require_float64(*operands)
            left, right = map(self.number, operands)
            return getattr(self.builder, _ARITHMETIC[name])(left, right)
        if name in _COMPARISONS and not keywords:
            return self.compare(_COMPARISONS[name], *operands)
        if name in _LOGIC and not keywords and all(map(_is_mask, operands)):
            return getattr(self.builder, _LOGIC[name])(*operands)
        if name not in ("where", "invert", "double"):
            self._require_float64(operands[0])
        return getattr(self, f"_op_{name}")(*operands, **keywords)

    def _require_float64(self, *operands: Any) -> None:
        """Without a float64 among them, PyTorch would work in float32, integers or booleans."""
        if not any(getattr(operand, "type", None) == self.floats for operand in operands):
            raise UntraceableError

    def number(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return self.constant(value)
        return self.builder.uitofp(value, self.floats) if _is_mask(value) else value

    def compare(self, operator: str, left: Any, right: Any) -> Any:
        return self.builder.fcmp_ordered(operator, self.number(left), self.number(right))

    def select(self, mask: Any, chosen: Any, other: Any) -> Any:
        return self.builder.select(mask, self.number(chosen), self.number(other))

    def _intrinsic(self, name: str, *operands: Any) -> Any:
        signature = ir.FunctionType(self.floats, [self.floats] * len(operands))
        name = f"llvm.{name}.v{self.width}f64"
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, [self.number(operand) for operand in operands])

    def _op_where(self, mask: Any, chosen: Any, other: Any) -> Any:
        self._require_float64(chosen, other)
        return self.select(mask, chosen, other)

    def _op_invert(self, mask: Any) -> Any:
        return self.builder.not_(mask)

    def _op_double(self, x: Any) -> Any:
        return self.number(x)

    def _op_ne(self, left: Any, right: Any) -> Any:
        return self.builder.not_(self.compare("==", left, right))

    def _op_isnan(self, x: Any) -> Any:
        return self._op_ne(x, x)

    def _op_neg(self, x: Any) -> Any:
        return self.builder.fneg(x)

    def _op_abs(self, x: Any) -> Any:
        return self._intrinsic("fabs", x)

    def _op_sqrt(self, x: Any) -> Any:
        return self._intrinsic("sqrt", x)

    def _op_square(self, x: Any) -> Any:
        return self.builder.fmul(x, x)

    def _op_pow(self, x: Any, exponent: int) -> Any:
        if not isinstance(exponent, int | float) or exponent not in (1, 2, 3, 4):
            raise UntraceableError
        return functools.reduce(self.builder.fmul, [x] * int(exponent))

    def _op_clamp(self, x: Any, min: float | None = None, max: float | None = None) -> Any:
        for bound, beyond in ((min, "<"), (max, ">")):
            if isinstance(bound, int | float):
                x = self.select(self.compare(beyond, x, bound), bound, x)
            elif bound is not None:
                raise UntraceableError
        if max is None and min is not None and min >= sys.float_info.min:
            self._normal.append(x)
        return x

    def _op_xlogy(self, x: Any, y: Any) -> Any:
        b = self.builder
        needed = b.or_(self._op_ne(x, 0), self._op_isnan(y))
        lanes, before = b.bitcast(needed, ir.IntType(self.width)), b.block
        with b.if_then(b.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
            product = self.select(needed, b.fmul(x, self._op_log(self.number(y))), 0)
            inside = b.block
        result = b.phi(self.floats)
        result.add_incoming(product, inside)
        result.add_incoming(self.constant(0), before)
        return result

    def _op_log(self, x: Any) -> Any:
        """To about an ulp. LLVM's own would call the C library for one lane at a time."""
        b = self.builder

        def longs(value: int) -> Any:
            return ir.Constant(self.longs, [value] * self.width)

        normal = x in self._normal
        never = ir.Constant(ir.VectorType(BIT, self.width), None)
        tiny = never if normal else self.compare("<", x, sys.float_info.min)
        bits = b.bitcast(self.select(tiny, b.fmul(x, self.constant(2.0**64)), x), self.longs)
        # x = m * 2**e with m from sqrt(1/2) to sqrt(2), and log(m) = 2 * atanh((m - 1) / (m + 1)).
        [root] = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))
        e = b.ashr(b.sub(bits, longs(root)), longs(52))
        m = b.bitcast(b.sub(bits, b.shl(e, longs(52))), self.floats)
        s = b.fdiv(b.fsub(m, self.constant(1)), b.fadd(m, self.constant(1)))
        series, step = [self.constant(2 / odd) for odd in range(1, 21, 2)], s
        while len(series) > 1:  # Estrin's scheme: in pairs, so that few steps wait for another
            step, pairs = b.fmul(step, step), zip(series[::2], series[1::2], strict=False)
            paired = [self._intrinsic("fmuladd", high, step, low) for low, high in pairs]
            series = paired + series[2 * len(paired) :]
        power = b.sitofp(b.trunc(e, ir.VectorType(ir.IntType(32), self.width)), self.floats)
        power = self.select(tiny, b.fsub(power, self.constant(64)), power)
        result = self._intrinsic("fmuladd", power, math.log(2), b.fmul(s, series[0]))
        result = self.select(self.compare("<", x, math.inf), result, x)
        if normal:
            return result
        edge = self.select(self.compare("==", x, 0), -math.inf, math.nan)
        return self.select(self.compare(">", x, 0), result, edge)


def _is_mask(value: Any) -> bool:
    return bool(getattr(getattr(value, "type", None), "element", None) == BIT)
