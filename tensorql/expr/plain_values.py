"""The kinds of row that are no tensors."""

from tensorql.plain.pairs import UNREAD_KIND

__all__ = ["UNREAD_KIND"]
