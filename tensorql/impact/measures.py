"""A measure says how far an output is from the model's own, on one batch."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorql.capture.names import Path, parts_of
from tensorql.core.errors import TensorQLError
from tensorql.runtimes.runtime import Arguments

Loss = str | Callable[..., Any] | None
_ELEMENTS_AT_ONCE = 1 << 17


class Measure(ABC):
    """The batches' sums are added up, and divided by the sum of their weights."""

    name: str
    weight: float
    is_distance = True
    """A distance is least at the model's own output, so that its gradient there is known to be zero."""

    @abstractmethod
    def sum(self, output: Any) -> float: ...

    @abstractmethod
    def root(self, output: Any) -> Any:
        """Return a number that has the gradient of the sum, and holds on to as little as it can."""


def measure_of(loss: Loss, reference: Any, arguments: Arguments, model: Any) -> Measure:
    if callable(loss):
        return _OwnLoss(loss, reference)
    floats = {keys: part for keys, part in parts_of(reference) if _is_result(keys, part)}
    if not floats:
        raise TensorQLError("the model returns no tensor of floats", hints=["give a function as loss="])
    logits = {keys: part for keys, part in floats.items() if _are_logits(keys, part, model)}
    masks = [arguments.kwargs.get(name) for name in ("decoder_attention_mask", "attention_mask")]
    mask = masks[0] if any(name.startswith("decoder_") for name in arguments.kwargs) else masks[1]
    if loss == Divergence.name or (loss is None and logits):
        logits = logits or dict([next(iter(floats.items()))])
        if any(part.shape[-1] < 2 for part in logits.values()):
            raise TensorQLError("KL needs two logits or more along the last axis, and the output has one")
        return Divergence(logits, mask)
    return SquaredError(floats, mask)


def _is_result(keys: Path, part: Any) -> bool:
    is_aside = any(str(key).endswith(("loss", "router_logits", "past_key_values")) for key in keys)
    return torch.is_tensor(part) and part.is_floating_point() and part.ndim > 0 and not is_aside


def _are_logits(keys: Path, part: Any, model: Any) -> bool:
    """A result without a name holds logits if it has a score for each token of the vocabulary."""
    if part.shape[-1] < 2 or part.ndim > 3:
        return False
    if keys and isinstance(keys[-1], str):
        return keys[-1].endswith("logits")
    tables = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    return any(table.num_embeddings == part.shape[-1] != table.embedding_dim for table in tables)


class _OfRows(Measure):
    """Rows lie along the last axis. Those of padding do not count."""

    def __init__(self, reference: dict[Path, Any], mask: Any) -> None:
        self._kept = {keys: _real_rows(part, mask) for keys, part in reference.items()}
        self._reference = {
            keys: self._prepared(part.flatten(0, -2) if part.ndim > 1 else part[None])
            for keys, part in reference.items()
        }
        self.weight = sum(
            float(self._weights(rows)[self._kept[keys]].sum()) for keys, rows in self._reference.items()
        )

    @abstractmethod
    def _prepared(self, rows: Any) -> Any: ...

    @abstractmethod
    def _weights(self, reference: Any) -> Any: ...

    @abstractmethod
    def _errors(self, rows: Any, reference: Any) -> Any: ...

    @abstractmethod
    def _gradient(self, rows: Any, reference: Any) -> Any: ...

    def sum(self, output: Any) -> float:
        total = 0.0
        for part, reference, kept in self._parts(output):
            n_rows = max(1, _ELEMENTS_AT_ONCE // reference.shape[1])
            rows = part.detach().reshape(reference.shape)
            for *pair, is_kept in zip(*(each.split(n_rows) for each in (rows, reference, kept))):
                total += float(self._errors(*pair)[is_kept].sum())
        return total

    def root(self, output: Any) -> Any:
        terms = []
        for part, reference, kept in self._parts(output):
            gradient = self._gradient(part.detach().reshape(reference.shape), reference)
            gradient[~kept] = 0
            terms.append(torch.dot(part.reshape(-1), gradient.reshape(-1)))
        return sum(terms)

    def _parts(self, output: Any) -> Iterator[tuple[Any, Any, Any]]:
        parts = dict(parts_of(output))
        for keys, reference in self._reference.items():
            if keys not in parts or parts[keys].numel() != reference.numel():
                hint = "give a function as loss= that compares two such outputs"
                raise TensorQLError("the shape of the model's output depends on its weights", hints=[hint])
            yield parts[keys], reference, self._kept[keys]


def _real_rows(part: Any, mask: Any) -> Any:
    mask = None if mask is None else torch.as_tensor(mask, device=part.device)
    if mask is not None and mask.ndim == 2 and part.shape[:-1] == mask.shape:
        return mask.reshape(-1) != 0
    return torch.ones(part.shape[:-1].numel(), dtype=torch.bool, device=part.device)


class Divergence(_OfRows):
    name = "kl"

    def _prepared(self, rows: Any) -> Any:
        return rows.softmax(-1)

    def _weights(self, reference: Any) -> Any:
        return reference.new_ones(len(reference))

    def _errors(self, rows: Any, reference: Any) -> Any:
        """No term of p (exp(x) - 1 - x) is negative, so a small divergence keeps its digits."""
        log_q = rows.log_softmax(-1)
        x = log_q - reference.log()
        terms = torch.where(x < 1, reference * (x.expm1() - x), log_q.exp() - reference * (1 + x))
        return torch.where(reference > 0, terms, log_q.exp()).sum(-1)

    def _gradient(self, rows: Any, reference: Any) -> Any:
        return rows.softmax(-1).sub_(reference)


class SquaredError(_OfRows):
    name = "squared_error"

    def _prepared(self, rows: Any) -> Any:
        return rows

    def _weights(self, reference: Any) -> Any:
        return reference.square().sum(-1)

    def _errors(self, rows: Any, reference: Any) -> Any:
        return (rows - reference).square().sum(-1)

    def _gradient(self, rows: Any, reference: Any) -> Any:
        return 2 * (rows - reference)


class _OwnLoss(Measure):
    """It counts from the loss of the model's own output."""

    name = "loss"
    weight = 1.0
    is_distance = False

    def __init__(self, function: Callable[..., Any], reference: Any) -> None:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        n_needed = sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)
        self._function: Callable[[Any], Any] = (
            function if n_needed == 1 else lambda output: function(output, reference)
        )
        self._own = float(self._loss(reference))

    def sum(self, output: Any) -> float:
        return float(self._loss(output).detach()) - self._own

    def root(self, output: Any) -> Any:
        return self._loss(output)

    def _loss(self, output: Any) -> Any:
        loss = self._function(output)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            raise TensorQLError("the loss must return a torch tensor that holds one number")
        return loss


MEASURES = (Divergence.name, SquaredError.name)
