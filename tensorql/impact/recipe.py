"""A choice of forms is written as a recipe: for `llama-quantize --tensor-type-file`, or as JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tensorql.core.errors import TensorQLError
from tensorql.impact.budget import Choice
from tensorql.impact.forms import Form
from tensorql.io.atomic import replacing

_GGUF_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_GGUF_NAME = re.compile(r"[a-z0-9_.]+")


def is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def check_recipe(path: str, kinds: Sequence[str | None]) -> None:
    """`kinds` names the format of each form."""
    if not is_json(path) and any(kind != "gguf" for kind in kinds):
        raise TensorQLError(
            "a recipe for llama-quantize needs forms that are GGUF files", hints=["or name it *.json"]
        )


def write_recipe(path: str, forms: Sequence[Form], choice: Choice) -> None:
    text = (_as_json if is_json(path) else _for_llama_quantize)(forms, choice)
    with replacing(path) as draft:
        Path(draft).write_text(text + "\n", encoding="utf-8")


def _as_json(forms: Sequence[Form], choice: Choice) -> str:
    tensors = {}
    for name, number in choice.forms.items():
        weight = forms[number].weights[name]
        tensors[name] = {
            "form": forms[number].label,
            "storage": weight.storage,
            "nbytes": weight.nbytes,
            "sources": list(weight.sources),
        }
    return json.dumps({"nbytes": choice.nbytes, "predicted": choice.predicted, "tensors": tensors}, indent=2)


def _for_llama_quantize(forms: Sequence[Form], choice: Choice) -> str:
    """It reads each line as a regular expression, which may match any part of a name."""
    types = {
        source: _GGUF_TYPES.get(storage, storage.lower())
        for name, number in choice.forms.items()
        for source, storage in forms[number].weights[name].sources.items()
    }
    if odd := next((name for name in types if not _GGUF_NAME.fullmatch(name)), None):
        raise TensorQLError(
            f"llama-quantize cannot be told the name '{odd}'", hints=["name the recipe *.json"]
        )
    return "\n".join(f"^{re.escape(name)}$={kind}" for name, kind in types.items())
