"""This module wraps live torch tensors and modules. Whoever has one has imported torch, so it never does."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import DTYPES, FLOAT32, UNKNOWN, Array, DType, dtype_named
from tensorql.core.records import dataclass
from tensorql.core.task import thread_bound
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.formats.packed import PackedTensor
from tensorql.quantization.torchao_subclasses import Subclass, decoded_or_not

FLOAT4_PAIRS = "float4_e2m1fn_x2"
TORCH_DTYPES = {
    **{dtype.name: dtype for dtype in DTYPES if dtype.numeric and dtype.bits >= 8},
    FLOAT4_PAIRS: dtype_named("uint8"),
}
"""These are the dtypes by torch's names, which are also numpy's and ml_dtypes'."""


@dataclass(frozen=True, eq=False)
class ModuleTensor:
    """A `ModuleTensor` is a parameter or a buffer of a module."""

    tensor: Any
    kind: str


@dataclass(frozen=True, eq=False)
class TorchTensor(Tensor):
    """A `TorchTensor` may be on any device and in any layout. A read brings only its box to the host."""

    dtype: DType
    shape: Shape
    tensor: Any

    def __post_init__(self) -> None:
        thread_bound.add(self)

    def read(self, box: Box) -> Array:
        piece = self.tensor
        if piece.is_sparse:
            for axis, part in enumerate(box):
                piece = piece.narrow_copy(axis, part.start, part.stop - part.start)
            piece = piece.to_dense()
        else:
            piece = piece[box]
        return _host_array(piece.dequantize() if piece.is_quantized else piece, self.dtype)


@dataclass(frozen=True, eq=False)
class HostTensor(ArrayTensor):
    """A `HostTensor` shares its array with a torch tensor on the CPU."""

    tensor: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayTensor, (self.dtype, self.shape, self.array)


def reducible_in_torch(handle: Tensor) -> Any:
    """Return the torch tensor behind a handle, if its device can hold its values exactly as float64."""
    if not isinstance(handle, TorchTensor | HostTensor):
        return None
    tensor = handle.tensor
    is_exact = handle.dtype.kind != "complex" and (handle.dtype.inexact or handle.dtype.itemsize < 8)
    is_plain = not (tensor.is_sparse or tensor.is_quantized or tensor.is_mps)
    return tensor if is_exact and is_plain else None


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def nested_parts(value: Any) -> tuple[Any, ...] | None:
    """Return views of the sequences of a nested tensor. One with no values stays whole, and unchecked."""
    if not value.is_nested or value.is_meta:
        return None
    return tuple(value.detach().unbind()) or None


def members(module: Any) -> Iterator[tuple[str, ModuleTensor]]:
    """Yield the parameters and buffers. Unlike a state dict, these include the non-persistent buffers."""
    scales = dict(_bitsandbytes_scales(module))
    for kind, named in (("param", module.named_parameters), ("buffer", module.named_buffers)):
        yield from ((name, ModuleTensor(tensor, kind)) for name, tensor in named(remove_duplicate=False))
    yield from ((name, ModuleTensor(tensor, "buffer")) for name, tensor in scales.items())


def _bitsandbytes_scales(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the scales of bitsandbytes layers.

    They are neither parameters nor buffers: only a state dict has them.
    """
    for path, layer in module.named_modules(remove_duplicate=False):
        if any(type(own).__module__.startswith("bitsandbytes.") for own in layer.parameters(recurse=False)):
            registered = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
            for name, tensor in layer.state_dict().items():
                if name not in registered:
                    yield f"{path}.{name}".removeprefix("."), tensor


def torch_tensor(value: Any) -> Tensor:
    torch = sys.modules["torch"]
    type_name = str(value.dtype).removeprefix("torch.")
    dtype = FLOAT32 if value.is_quantized else TORCH_DTYPES.get(type_name, UNKNOWN)
    if torch.nn.parameter.is_lazy(value):
        return Undecodable(dtype, (), "it has not been initialised")
    if value.is_nested:
        return Undecodable(dtype, (), "it is a nested tensor")
    shape = tuple(map(int, value.shape))
    if dtype is UNKNOWN:
        return Undecodable(dtype, shape, f"its type, {value.dtype}, is not supported")
    if value.is_meta:
        return Undecodable(dtype, shape, "it is on the meta device, which holds no values")
    if _is_torchao(value):
        return decoded_or_not(_subclass(value))
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return Undecodable(dtype, shape, f"it is a {type(value).__name__}; convert it to a plain tensor")
    tensor = value.detach()
    if tensor.layout != torch.strided:
        return TorchTensor(dtype, shape, tensor.to_dense() if tensor.is_mkldnn else tensor.to_sparse_coo())
    if tensor.is_quantized and tensor.qscheme() != torch.per_tensor_affine:
        tensor = tensor.dequantize()  # torch cannot slice these.
    if tensor.is_cpu and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg()):
        handle: Tensor = HostTensor(dtype, shape, _host_array(tensor, dtype), tensor)
    else:
        handle = TorchTensor(dtype, shape, tensor)
    return unpaired(handle) if type_name == FLOAT4_PAIRS else handle


def _is_torchao(value: Any) -> bool:
    return type(value).__module__.startswith("torchao.") and hasattr(value, "__tensor_flatten__")


def _subclass(value: Any) -> Subclass:
    def described(attribute: Any) -> Any:
        if not is_torch_tensor(attribute):
            return attribute
        return _subclass(attribute) if _is_torchao(attribute) else torch_tensor(attribute)

    attributes = {key: described(attribute) for key, attribute in vars(value).items()}
    cpu = sys.modules["torch"].backends.cpu.get_cpu_capability()
    return Subclass(type(value).__name__, tuple(map(int, value.shape)), attributes, cpu)


def unpaired(pairs: Tensor) -> Tensor:
    """Split the pairs of float4 values that torch holds in each element, along the last axis."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1]) if pairs.shape else (2,)
    return PackedTensor(dtype_named("float4_e2m1fn"), shape, pairs)


def _host_array(tensor: Any, dtype: DType) -> Array:
    storage = getattr(sys.modules["torch"], dtype.storage.name)
    array: Array = tensor.cpu().resolve_conj().resolve_neg().view(storage).numpy()
    return array
