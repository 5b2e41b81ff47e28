"""Pickles are read as inert data. A call is recorded, never made, and nothing is imported or even hashed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.core.units import GIB
from tensorql.io.limits import check_size
from tensorql.io.region import RegionReader

MAX_PICKLE_BYTES = GIB
MAX_OPERATIONS = 30_000_000


@dataclass(eq=False, slots=True, repr=False)
class Inert:
    """An `Inert` is a global, a dict, or what a call would have made. Lists and tuples are Python's own."""

    name: str
    """`name` is that of the global, or of the class or function that was called."""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[tuple[Any, Any]] = field(default_factory=list)

    def fields(self) -> dict[str, Any]:
        """Return the attributes of an object, or the entries of a dict that have text keys."""
        pairs = self.state.items if isinstance(self.state, Inert) and not self.items else self.items
        return {key: value for key, value in pairs if isinstance(key, str)}


DICT = "dict"
SET = "set"
PERSISTENT = "persistent id"
_RECONSTRUCTORS = ("copy_reg._reconstructor", "copyreg._reconstructor")


class Unpickler:
    def __init__(self, reader: RegionReader) -> None:
        self.reader = reader
        self.persistent_ids: list[Any] = []
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        """Return the next pickle's value. The reader is left just after it."""
        self._stack = []
        self._outer = []
        self._memo = {}
        take = self.reader.take
        try:
            for _ in range(MAX_OPERATIONS):
                if (code := take(1)) == b".":
                    return self._stack.pop()
                if (make := _VALUES.get(code)) is not None:
                    value = make(self)  # It may change which list the stack is.
                    self._stack.append(value)
                else:
                    _ACTIONS[code](self)
        except (LookupError, ValueError, TypeError, AttributeError, SyntaxError) as error:
            raise TensorQLError(f"its pickle is damaged near byte {self.reader.position:,}") from error
        raise TensorQLError(f"its pickle has more than the limit of {MAX_OPERATIONS:,} instructions")

    def _counted(self, width: int) -> bytes:
        length = self.reader.unsigned(width)
        check_size(self.reader.position + length, "its pickle", MAX_PICKLE_BYTES)
        return self.reader.take(length)

    def _line(self) -> str:
        line = bytearray()
        while (byte := self.reader.take(1)) != b"\n":
            line += byte
            check_size(len(line), "a line of its pickle", 1 << 16)
        return line.decode("latin-1")

    def _pop(self, count: int) -> tuple[Any, ...]:
        if len(self._stack) < count:
            raise IndexError
        popped = tuple(self._stack[-count:])
        del self._stack[-count:]
        return popped

    def _mark(self) -> None:
        self._outer.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        marked = self._stack
        self._stack = self._outer.pop()
        return marked

    def _append(self, values: Iterable[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, list):
            target.extend(values)
        else:
            target.items.extend(enumerate(values, len(target.items)))

    def _set_items(self, flat: Any) -> None:
        self._stack[-1].items.extend(zip(flat[::2], flat[1::2], strict=True))

    def _set_state(self, state: Any) -> None:
        self._stack[-1].state = state

    def _remember(self, key: int) -> None:
        self._memo[key] = self._stack[-1]

    def _persistent(self, identifier: Any) -> Inert:
        self.persistent_ids.append(identifier)
        return Inert(PERSISTENT, (identifier,))


def _global(module: str, name: str) -> Inert:
    if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > 1000:
        raise ValueError
    return Inert(f"{module}.{name}")


def _call(function: Inert, arguments: tuple[Any, ...], keywords: Inert | None = None) -> Inert:
    if not isinstance(arguments, tuple):
        raise TypeError
    if function.name in _RECONSTRUCTORS and len(arguments) == 3:  # How protocols 0 and 1 make an object.
        made, _, content = arguments
        if isinstance(content, Inert) and content.name == DICT:
            return Inert(made.name, items=content.items)
        if isinstance(content, list):
            return Inert(made.name, items=list(enumerate(content)))
        if content is None:
            return Inert(made.name, ())
        return Inert(made.name, content if isinstance(content, tuple) else (content,))
    return Inert(function.name, arguments if keywords is None else (*arguments[:100], keywords))


def _call_listed(listed: list[Any]) -> Inert:
    return _call(listed[0], tuple(listed[1:]))


def _dict(flat: list[Any]) -> Inert:
    return Inert(DICT, items=list(zip(flat[::2], flat[1::2], strict=True)))


def _integer(line: str) -> int:
    """Protocols 0 and 1 write booleans with a zero in front."""
    return {"00": False, "01": True}.get(line, int(line))


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


# The opcodes, as `pickletools` lists them: those that push a value, and the others.
_VALUES: dict[bytes, Callable[[Unpickler], Any]] = {
    b"N": lambda u: None,
    b"\x88": lambda u: True,
    b"\x89": lambda u: False,
    b"I": lambda u: _integer(u._line()),
    b"L": lambda u: int(u._line().removesuffix("L")),
    b"K": lambda u: u.reader.take(1)[0],
    b"M": lambda u: u.reader.unsigned(2),
    b"J": lambda u: _signed(u.reader.take(4)),
    b"\x8a": lambda u: _signed(u._counted(1)),
    b"\x8b": lambda u: _signed(u._counted(4)),
    b"F": lambda u: float(u._line()),
    b"G": lambda u: struct.unpack(">d", u.reader.take(8))[0],
    b"S": lambda u: u._line()[1:-1],
    b"V": lambda u: u._line().encode("latin-1").decode("raw-unicode-escape"),
    b"U": lambda u: u._counted(1).decode("latin-1"),
    b"T": lambda u: u._counted(4).decode("latin-1"),
    b"\x8c": lambda u: _text(u._counted(1)),
    b"X": lambda u: _text(u._counted(4)),
    b"\x8d": lambda u: _text(u._counted(8)),
    b"C": lambda u: u._counted(1),
    b"B": lambda u: u._counted(4),
    b"\x8e": lambda u: u._counted(8),
    b"\x96": lambda u: u._counted(8),
    b")": lambda u: (),
    b"\x85": lambda u: u._pop(1),
    b"\x86": lambda u: u._pop(2),
    b"\x87": lambda u: u._pop(3),
    b"t": lambda u: tuple(u._marked()),
    b"]": lambda u: [],
    b"\x8f": lambda u: Inert(SET),
    b"l": Unpickler._marked,
    b"\x91": lambda u: Inert(SET, items=list(enumerate(u._marked()))),
    b"}": lambda u: Inert(DICT),
    b"d": lambda u: _dict(u._marked()),
    b"2": lambda u: u._stack[-1],
    b"g": lambda u: u._memo[int(u._line())],
    b"h": lambda u: u._memo[u.reader.take(1)[0]],
    b"j": lambda u: u._memo[u.reader.unsigned(4)],
    b"c": lambda u: _global(u._line(), u._line()),
    b"\x93": lambda u: _global(*u._pop(2)),
    b"R": lambda u: _call(*u._pop(2)),
    b"\x81": lambda u: _call(*u._pop(2)),
    b"\x92": lambda u: _call(*u._pop(3)),
    b"o": lambda u: _call_listed(u._marked()),
    b"i": lambda u: _call(_global(u._line(), u._line()), tuple(u._marked())),
    b"P": lambda u: u._persistent(u._line()),
    b"Q": lambda u: u._persistent(u._stack.pop()),
}
_ACTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    b"\x80": lambda u: u.reader.skip(1),
    b"\x95": lambda u: u.reader.skip(8),
    b"(": Unpickler._mark,
    b"0": lambda u: u._stack.pop() if u._stack else u._marked(),
    b"1": Unpickler._marked,
    b"a": lambda u: u._append(u._pop(1)),
    b"e": lambda u: u._append(u._marked()),
    b"\x90": lambda u: u._append(u._marked()),
    b"s": lambda u: u._set_items(u._pop(2)),
    b"u": lambda u: u._set_items(u._marked()),
    b"b": lambda u: u._set_state(u._stack.pop()),
    b"p": lambda u: u._remember(int(u._line()) % (1 << 32)),
    b"q": lambda u: u._remember(u.reader.take(1)[0]),
    b"r": lambda u: u._remember(u.reader.unsigned(4)),
    b"\x94": lambda u: u._remember(len(u._memo)),
}
