"""Each element type has a `storage` type that plain numpy has, in which its values travel.

bfloat16 travels as its bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import ldexp
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tensorql.core.errors import TensorQLError, did_you_mean

Array = NDArray[Any]
Kind = Literal["bool", "int", "float", "complex", "opaque", "raw"]
"""`opaque` codes can be compared for equality only; `raw` bytes have lost their type and may hide a NaN."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Kind
    storage: np.dtype[Any]
    bits: int
    mantissa_bits: int = 0
    min_exponent: int = 0
    """`min_exponent` is that of the smallest normal value."""
    rtol: float = 0.0
    atol: float = 0.0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)  # Keeps `is` true across processes.

    @property
    def is_narrow(self) -> bool:
        """Tell whether it is a float of 16 bits or fewer, whose metrics are stated to 1e-6."""
        return self.inexact and self.itemsize <= 2

    @property
    def may_be_codes(self) -> bool:
        """Tell whether a quantised layer could keep its codes in this type."""
        return self.kind == "int" or (self.inexact and self.bits <= 8)

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def numeric(self) -> bool:
        return self.kind not in ("opaque", "raw")

    @property
    def native(self) -> bool:
        """Tell whether stored values mean what numpy takes them to mean."""
        return self.name not in _MINIFLOATS and self.name != "bfloat16"

    @property
    def epsilon(self) -> float:
        return 2.0**-self.mantissa_bits if self.inexact else 0.0

    def decode(self, stored: Array) -> Array:
        """Return the exact values, in a type that numpy computes with."""
        if self.native:
            return stored
        if self.name == "bfloat16":
            return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
        return np.asarray(value_table(self.name)[stored])

    def encode(self, values: Array) -> Array:
        """Return `values` converted to this type, as stored."""
        with np.errstate(all="ignore"):
            return np.asarray(values).astype(self.storage if self.native else self.numpy).view(self.storage)

    @property
    def numpy(self) -> np.dtype[Any]:
        """Return the type in which users get these values. Imports ml_dtypes where numpy has none."""
        if not self.numeric or self.storage.name == self.name:
            return self.storage
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar_type)

    def to_numpy(self, stored: Array) -> Array:
        return stored.astype(self.numpy) if self.kind == "int" else stored.view(self.numpy)


# Each has its exponent bits, its mantissa bits, its bias, and the codes that are not numbers.
_MINIFLOATS = {
    "float8_e4m3fn": (4, 3, 7, "top"),
    "float8_e5m2": (5, 2, 15, "ieee"),
    "float8_e4m3fnuz": (4, 3, 8, "negative zero"),
    "float8_e5m2fnuz": (5, 2, 16, "negative zero"),
    "float8_e4m3b11fnuz": (4, 3, 11, "negative zero"),
    "float8_e4m3": (4, 3, 7, "ieee"),
    "float8_e3m4": (3, 4, 3, "ieee"),
    "float8_e8m0fnu": (8, 0, 127, "top"),
    "float6_e2m3fn": (2, 3, 1, "none"),
    "float6_e3m2fn": (3, 2, 3, "none"),
    "float4_e2m1fn": (2, 1, 1, "none"),
}


@cache
def value_table(name: str) -> NDArray[np.float32]:
    """Return the value of each code of a one-byte float.

    It is computed, since importing ml_dtypes can take a second.
    """
    exponent_bits, mantissa_bits, bias, specials = _MINIFLOATS[name]
    codes = np.arange(256)
    magnitude_bits = exponent_bits + mantissa_bits
    magnitude = codes & ((1 << magnitude_bits) - 1)
    exponent = magnitude >> mantissa_bits
    fraction = magnitude % (1 << mantissa_bits) / (1 << mantissa_bits)
    subnormal = (exponent == 0) & (mantissa_bits > 0)
    values = np.where(subnormal, fraction * 2.0 ** (1 - bias), (1 + fraction) * 2.0 ** (exponent - bias))
    if specials == "ieee":
        values = np.where(exponent == exponent.max(), np.where(fraction == 0, np.inf, np.nan), values)
    elif specials == "top":
        values[magnitude == magnitude.max()] = np.nan
    elif specials == "negative zero":
        values[0x80] = np.nan
    return np.where(codes >> magnitude_bits, -values, values).astype(np.float32)


_U8 = np.dtype("uint8")

# The tolerances are those of torch.testing.
DTYPES: tuple[DType, ...] = (
    DType("bool", "bool", np.dtype("bool"), 8),
    *(DType(f"{u}int{n}", "int", np.dtype(f"{u}int{n}"), n) for u in ("", "u") for n in (8, 16, 32, 64)),
    *(DType(f"{u}int{n}", "int", np.dtype(f"{u}int8"), n) for u in ("", "u") for n in (2, 4)),
    DType("float16", "float", np.dtype("float16"), 16, 10, -14, 1e-3, 1e-5),
    DType("bfloat16", "float", np.dtype("uint16"), 16, 7, -126, 1.6e-2, 1e-5),
    DType("float32", "float", np.dtype("float32"), 32, 23, -126, 1.3e-6, 1e-5),
    DType("float64", "float", np.dtype("float64"), 64, 52, -1022, 1e-7, 1e-7),
    DType("complex64", "complex", np.dtype("complex64"), 64, 23, -126, 1.3e-6, 1e-5),
    DType("complex128", "complex", np.dtype("complex128"), 128, 52, -1022, 1e-7, 1e-7),
    *(
        DType(name, "float", _U8, int(name[5]), mantissa, (mantissa > 0) - bias)
        for name, (_, mantissa, bias, _) in _MINIFLOATS.items()
    ),
    # Safetensors states no bit order for these, so their 6-bit codes are not values.
    DType("packed_float6_e2m3", "opaque", _U8, 6),
    DType("packed_float6_e3m2", "opaque", _U8, 6),
    DType("text", "opaque", _U8, 8),  # A plain value that is a row and no number has this type.
    DType("void8", "raw", _U8, 8),
    DType("void16", "raw", np.dtype("uint16"), 16),
    DType("unknown", "raw", _U8, 8),
)
_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
_ALIASES = {
    **{f"{short}{n}": f"float{n}" for short in ("f", "fp") for n in (16, 32, 64)},
    **{f"{name[0]}{n}": f"{name}{n}" for name in ("int", "uint") for n in (4, 8, 16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    "c64": "complex64",
    "c128": "complex128",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
}

FLOAT32 = _BY_NAME["float32"]
FLOAT64 = _BY_NAME["float64"]
UNKNOWN = _BY_NAME["unknown"]


def dtype_named(name: str) -> DType:
    dtype = _BY_NAME.get(_ALIASES.get(name.lower(), name.lower()))
    if dtype is None:
        raise TensorQLError(f"unknown dtype '{name}'", hints=did_you_mean(name, [*_BY_NAME, *_ALIASES]))
    return dtype


@cache
def dtype_of(numpy_dtype: np.dtype[Any]) -> DType:
    """Return the type of an array, which is `UNKNOWN` for text, objects, records and long doubles."""
    return UNKNOWN if numpy_dtype.names else _BY_NAME.get(numpy_dtype.name, UNKNOWN)


def to_storage(array: Array) -> Array:
    """Return a numpy or ml_dtypes array in its storage type and this machine's byte order."""
    dtype = dtype_of(array.dtype)
    if dtype.kind == "int" or not array.dtype.isnative:
        return array.astype(dtype.storage, copy=False)
    return array.view(dtype.storage)


def narrower_float(first: DType, second: DType) -> DType | None:
    """Return whichever of the inexact types has the coarser steps."""
    inexact = [dtype for dtype in (first, second) if dtype.inexact]
    return min(inexact, key=lambda dtype: (dtype.mantissa_bits, dtype.name), default=None)


def largest_value(dtype: DType) -> float:
    if dtype.kind == "int":
        return float((1 << dtype.bits - (dtype.storage.kind == "i")) - 1)
    if not dtype.inexact:
        return float("inf")
    if dtype.itemsize == 1:
        table = value_table(dtype.name)
        return float(table[np.isfinite(table)].max())
    return ldexp(2 - dtype.epsilon, 1 - dtype.min_exponent)
