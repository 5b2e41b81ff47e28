"""The functions that an expression may call."""

from tensorql.language.functions import FUNCTIONS

__all__ = ["FUNCTIONS"]
