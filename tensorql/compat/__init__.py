"""These replace other tools' comparisons. Unlike some of those, none passes a NaN or an empty comparison."""

from importlib import import_module
from typing import Any

from tensorql.compat.models import compare_models
from tensorql.compat.rlx import parity_report, reference_inputs

__all__ = ["compare_models", "mindspore", "parity_report", "reference_inputs"]


def __getattr__(name: str) -> Any:
    if name != "mindspore":
        raise AttributeError(f"module 'tensorql.compat' has no attribute {name!r}")
    return import_module("tensorql.compat.mindspore")
