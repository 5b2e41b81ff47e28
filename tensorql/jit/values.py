"""Numbers and control flow are symbolic here. Using them appends instructions to the routine being compiled.

A `Value` is a scalar or a vector, and broadcasts as in numpy. Arithmetic is IEEE's, in
the order written: the compiler neither reorders a sum nor assumes away NaN. Integers are signed and wrap.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from tensorql.jit.arrays import LANES
from tensorql.jit.llvm import ir

Type = Any
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

builder: ContextVar[Any] = ContextVar("builder")


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[..., Value]:
    def operate(self: Value, other: Operand) -> Value:
        operands = _alike(other, self) if reflected else _alike(self, other)
        return Value(getattr(builder.get(), on_floats if self.is_float else on_integers)(*operands))

    return operate


def _comparison(symbol: str) -> Callable[..., Value]:
    def compare(self: Value, other: Operand) -> Value:
        emit = builder.get()
        on_floats = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
        return Value((on_floats if self.is_float else emit.icmp_signed)(symbol, *_alike(self, other)))

    return compare


class Value:
    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self._type = raw.type

    @property
    def raw(self) -> Any:
        return self._raw

    @property
    def n_lanes(self) -> int:
        """Return the number of lanes, which is 0 for a scalar."""
        return int(self._type.count) if isinstance(self._type, ir.VectorType) else 0

    @property
    def element(self) -> Type:
        return self._type.element if self.n_lanes else self._type

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    # These are for integers that are not negative.
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Callable[..., Value] = _comparison("==")  # type: ignore[assignment]
    __ne__: Callable[..., Value] = _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the routine runs: use when() or where()")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return Value(builder.get().fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.is_float else maximum(self, -self)

    def __getitem__(self, lane: Value | int) -> Value:
        return Value(builder.get().extract_element(self.raw, as_value(lane, I64).raw))

    def to(self, element: Type, signed: bool = True) -> Value:
        """Return the same number in another type. A float becomes an integer by truncation, and must fit."""
        if element == self.element:
            return Value(self.raw)
        signed = signed and self.element != BOOL
        widens = bits_of(element) > bits_of(self.element)
        if element in _FLOAT_BITS and self.is_float:
            how = "fpext" if widens else "fptrunc"
        elif element in _FLOAT_BITS:
            how = "sitofp" if signed else "uitofp"
        elif self.is_float:
            how = "fptosi"
        else:
            extension = "sext" if signed else "zext"
            how = extension if widens else "trunc"
        return Value(getattr(builder.get(), how)(self.raw, shaped(element, self.n_lanes)))

    def view(self, element: Type) -> Value:
        """Return the same bits, as in numpy."""
        n_lanes = self.n_lanes * bits_of(self.element) // bits_of(element)
        return Value(builder.get().bitcast(self.raw, shaped(element, n_lanes)))

    @property
    def bits(self) -> Value:
        return self.view(ir.IntType(bits_of(self.element)))

    def pairs(self, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        """Return the two halves of the lanes combined. A running total of that takes half the registers."""
        half = self.n_lanes // 2
        return combine(shuffle(self, self, range(half)), shuffle(self, self, range(half, 2 * half)))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Return the lanes combined into a scalar, by halves."""
        return combine(self[0], self[1]) if self.n_lanes == 2 else self.pairs(combine).fold(combine)

    def sum(self) -> Value:
        return self.fold(operator.add)

    def max(self) -> Value:
        return self.fold(maximum)

    def min(self) -> Value:
        return self.fold(minimum)

    def flags(self) -> Value:
        """Return a vector of booleans as an integer, with lane 0 in its lowest bit."""
        return Value(builder.get().bitcast(self.raw, ir.IntType(self.n_lanes))).to(I64, signed=False)

    def any(self) -> Value:
        return self.flags() != 0


Operand = Value | float


class Variable(Value):
    """A `Variable` is a value that loops and branches may change, by `set` or `+=`."""

    def __init__(self, initial: Operand) -> None:
        initial = as_value(initial, I64 if isinstance(initial, int) else F64)
        self._type = initial._type
        self._place = allocate(self._type, 1)
        self.set(initial)

    @property
    def raw(self) -> Any:
        return builder.get().load(self._place)

    def set(self, value: Operand) -> None:
        builder.get().store(_alike(self, value)[1], self._place)

    def __iadd__(self, other: Operand) -> Variable:  # type: ignore[misc]
        self.set(self + other)
        return self

    def add_product(self, first: Value, second: Operand) -> None:
        self.set(fma(first, second, self))

    def raise_to(self, value: Operand) -> None:
        self.set(maximum(value, self))

    def lower_to(self, value: Operand) -> None:
        self.set(minimum(value, self))


def bits_of(element: Type) -> int:
    return _FLOAT_BITS.get(element) or int(element.width)


def scalar(number: float, element: Type) -> Value:
    return Value(element(float(number) if element in _FLOAT_BITS else int(number)))


def full(number: float, element: Type, n_lanes: int = LANES) -> Value:
    return Value(ir.VectorType(element, n_lanes)([scalar(number, element).raw] * n_lanes))


def lane_numbers(element: Type) -> Value:
    return Value(ir.VectorType(element, LANES)(list(range(LANES))))


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Return the chosen lanes of two vectors, counted through both."""
    return Value(builder.get().shuffle_vector(first.raw, second.raw, shaped(I32, len(lanes))(list(lanes))))


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return Value(builder.get().select(condition.raw, *_alike(chosen, otherwise, n_lanes=condition.n_lanes)))


def maximum(first: Operand, second: Operand) -> Value:
    """Return the larger, or the second if either is NaN."""
    return where(first > second, first, second)  # type: ignore[arg-type]


def minimum(first: Operand, second: Operand) -> Value:
    return where(first < second, first, second)  # type: ignore[arg-type]


def fma(first: Operand, second: Operand, addend: Operand) -> Value:
    """Return first * second + addend, rounded once on a CPU that can."""
    return intrinsic("fmuladd", first, second, addend)


def lowest_bit(flags: Value) -> Value:
    return call("llvm.cttz.i64", I64, flags, scalar(0, BOOL))


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call one of LLVM's functions whose operands and result have one type."""
    values = [Value(raw) for raw in _alike(*operands)]
    first = values[0]
    suffix = f"v{first.n_lanes}" if first.n_lanes else ""
    return call(f"llvm.{name}.{suffix}{first.element.intrinsic_name}", first.raw.type, *values)


def call(name: str, result: Type, *arguments: Value) -> Value:
    """Call a function of LLVM or of the C library."""
    module = builder.get().module
    raws = [argument.raw for argument in arguments]
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [raw.type for raw in raws]), name)
    return Value(builder.get().call(module.globals[name], raws))


@contextmanager
def writing(function: Any) -> Iterator[list[Value]]:
    """Append instructions to an empty function, whose arguments are yielded."""
    variables = function.append_basic_block("variables")
    body = function.append_basic_block("body")
    ir.IRBuilder(variables).branch(body)
    token = builder.set(ir.IRBuilder(body))
    try:
        yield [Value(argument) for argument in function.args]
    finally:
        builder.reset(token)


def when(condition: Value) -> AbstractContextManager[Any]:
    """`with when(c):` is the routine's `if c:`."""
    branch: AbstractContextManager[Any] = builder.get().if_then(condition.raw)
    return branch


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in while_(lambda: c):` is the routine's `while c:`. Python passes through the body once."""
    emit = builder.get()
    test, body, after = (emit.append_basic_block(name) for name in ("test", "body", "after"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().raw, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """This is the routine's `range`. A `stop` that is a `Variable` may be lowered to end the loop early."""
    counter = Variable(start)
    for _ in while_(lambda: counter < stop):
        yield Value(counter.raw)
        counter.set(counter + step)


def allocate(element: Type, count: int) -> Any:
    """Reserve room in the routine's first block, where LLVM keeps it in registers if it can."""
    entry = ir.IRBuilder(builder.get().function.entry_basic_block)
    entry.position_before(entry.block.terminator)
    return entry.alloca(element, count)


def shaped(element: Type, n_lanes: int) -> Type:
    return ir.VectorType(element, n_lanes) if n_lanes else element


def as_value(operand: Operand, element: Type) -> Value:
    return operand if isinstance(operand, Value) else scalar(operand, element)


def _alike(*operands: Operand, n_lanes: int = 0) -> list[Any]:
    """Python's numbers take the type of the values, and scalars fill the lanes if any is a vector."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    element = values[0].element
    n_lanes = max(n_lanes, *(value.n_lanes for value in values))
    raws = []
    for operand in operands:
        if not isinstance(operand, Value):
            operand = full(operand, element, n_lanes) if n_lanes else scalar(operand, element)
        elif n_lanes and not operand.n_lanes:
            single = Value(builder.get().insert_element(full(0, element).raw, operand.raw, I32(0)))
            operand = shuffle(single, single, [0] * n_lanes)
        raws.append(operand.raw)
    return raws
