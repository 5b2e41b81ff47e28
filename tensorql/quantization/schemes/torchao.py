"""In a safetensors file, a subclass of torchao is its tensors and an entry of the metadata."""

from __future__ import annotations

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue
from tensorql.io.limits import parse_json
from tensorql.quantization.activations import kind_by_name
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.settings import HARMLESS, Settings, names
from tensorql.quantization.torchao_subclasses import Subclass, weight_of


def _decode(layer: Layer) -> Decoded:
    text = layer.values.get(f"{layer.folder}metadata.{layer.name.removeprefix(layer.folder)}")
    if not isinstance(text, str):
        raise UnknownLayout("its layout was in the metadata of torchao's file, which is not there")
    match parse_json(text, "its metadata"):
        case {"_type": str(name), "_data": dict(attributes), "_tensor_data_names": list(parts)}:
            of_weight = [key for key in map(str, parts) if key.isidentifier() and not kind_by_name(key)]
            tensors = {key: layer.part(f"{{module}}_{{leaf}}_{key}") for key in of_weight}
        case _:
            raise TensorQLError("its metadata does not describe a tensor subclass")
    plain = {
        key: value.get("_data") if isinstance(value, dict) else value for key, value in attributes.items()
    }
    weight = weight_of(Subclass(name, (), plain | tensors))
    return weight, str(weight.storage)


def describes_tensors(name: str, value: PlainValue) -> bool:
    """Tell whether a plain value is torchao's list of a file's tensors, or its entry for one of them."""
    if "metadata." not in name or not isinstance(value, str):
        return False
    return "metadata.tensor_names" in name or value.startswith('{"_type":')


# The metadata describes each tensor, so the config only says how they were made.
_RECIPE = names("include_input_output_embeddings quant_type quant_type_kwargs untie_embedding_weights")
TORCHAO = Scheme(
    "torchao",
    ("torchao",),
    {"_weight_qdata": "weight"},
    ("{module}_{leaf}_qdata",),
    tuple(f"{{module}}_{{leaf}}_{part}" for part in ("scale", "zero_point", "act_pre_scale")),
    _decode,
    Settings(harmless=HARMLESS | _RECIPE),
)
