"""A quantised weight reads as float32, and takes far fewer bytes where it is stored."""

from __future__ import annotations

from tensorql.core.snapshot import Snapshot
from tensorql.quantization.gguf.blocks import gguf_library
from tensorql.quantization.search import layers_of

_BITS = {str(bits): bits for bits in range(2, 9)}


def stored_sizes(stored: Snapshot, decoded: Snapshot) -> dict[str, int]:
    """Return the bytes of each tensor of `decoded`, which is `stored` after any `dequantize`."""
    catalog = stored.catalog
    sizes = dict(zip(catalog.name.tolist(), catalog.nbytes.tolist()))
    for name, storage, numel in zip(catalog.name, catalog.column("storage"), catalog.numel.tolist()):
        if storage:
            sizes[name] = _packed_size(storage, numel)
    kept = set(decoded.catalog.name)
    of_layers = {}
    for layer in layers_of(stored):
        parts = {layer.codes_name, *(name for name in layer.declared_parts if name not in kept)}
        of_layers[layer.name] = sum(sizes.get(name, 0) for name in parts)
    return sizes | of_layers


def _packed_size(storage: str, numel: int) -> int:
    """GGUF names its types in capitals. Of any other packed tensor, only the codes are counted."""
    if not storage.isupper():
        return numel * next((_BITS[letter] for letter in storage if letter in _BITS), 8) // 8
    gguf = gguf_library()
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[storage]]
    return int(numel // per_block * block_bytes)
