"""A form is another set of weights for a model, such as a quantised checkpoint, in the model's own layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from tensorql.capture.recorder import warn
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.diagnose.fix.align import counterparts
from tensorql.execution.scan.scanner import Scanner
from tensorql.locate.tape import Tape
from tensorql.plain.compare import Source, value_pairs
from tensorql.plain.pairs import ABSENT, Role, same, spelled
from tensorql.quantization.activations import SCALE_KIND, ZERO_POINT_KIND
from tensorql.quantization.sizes import stored_sizes
from tensorql.quantization.step import dequantize, looks_quantized
from tensorql.targets.architectures import DERIVED_TENSORS
from tensorql.targets.conversion import conversion_of
from tensorql.targets.settings import differing_settings
from tensorql.trace.parts import row_blocks


@dataclass(frozen=True)
class Weight:
    """A `Weight` is what a form has for one tensor of the model."""

    values: Tensor
    storage: str
    nbytes: int
    rel_l2: float
    sources: Mapping[str, str]
    """`sources` gives the storage of each tensor that it comes from, by the form's own names."""


@dataclass
class Form:
    label: str
    weights: dict[str, Weight]
    """`weights` has the model's names. A tied name is there only if the form has other values for it."""
    missing: list[str]
    paths: Sequence[str]
    unscaled: dict[str, Tensor] = field(default_factory=dict)
    """`unscaled` has the weights whose channels were rescaled to no effect, as they are without that."""


def read_form(
    label: str, given: Snapshot, model: Snapshot, ties: Mapping[str, str], scanner: Scanner, tape: Tape
) -> Form:
    """Decode the weights once, onto the tape. `ties` gives the first name of each tensor that has several."""
    if given.catalog.collision() or len(set(given.catalog.name)) < len(given.catalog):
        raise TensorQLError(f"{label} holds several sets of weights", hints=["choose one, as in run[step=3]"])
    source = dequantize(given) if looks_quantized(given) else given
    for message in source.warnings:
        warn(message)
    catalog = source.catalog
    if unread := catalog.name[~catalog.readable].tolist():
        problem = catalog.column("problem")[~catalog.readable][0]
        raise TensorQLError(f"{some_of(unread)} of {label} cannot be read: {problem}")
    sizes = stored_sizes(given, source)
    rows = {name: row for row, name in enumerate(catalog.name)}
    storages = {name: catalog.column("storage")[row] or catalog.dtype(row).name for name, row in rows.items()}
    own = {name: model.tensor(row) for row, name in enumerate(model.catalog.name)}
    weights: dict[str, Weight] = {}
    used: set[str] = set()
    for name, (tensor, sources) in _found(model, source, ties, scanner).items():
        used.update(sources)
        if tensor.shape != own[name].shape:
            shapes = f"the shape {list(tensor.shape)} in {label}, and {list(own[name].shape)} in the model"
            raise TensorQLError(f"'{name}' has {shapes}")
        values, rel_l2 = _decoded(name, own[name], tensor, label, tape)
        # A fused tensor's bytes are shared out among its parts.
        share = tensor.numel / max(1, sum(int(catalog.numel[rows[each]]) for each in sources))
        nbytes = round(share * sum(sizes[each] for each in sources))
        of_sources = {each: storages[each] for each in sources}
        weights[name] = Weight(
            values, ", ".join(dict.fromkeys(of_sources.values())), nbytes, rel_l2, of_sources
        )
    weights = _without_copies(weights, ties)
    form = Form(label, weights, _missing(model, weights, ties), given.inputs)
    _check_covers(form, source, used)
    if differing := _differing_settings(model, given):
        warn(f"only weights are changed, and {label} also has other settings: {'; '.join(differing)}")
    return form


def _found(
    model: Snapshot, source: Snapshot, ties: Mapping[str, str], scanner: Scanner
) -> dict[str, tuple[Tensor, Sequence[str]]]:
    theirs = {name: source.tensor(row) for row, name in enumerate(source.catalog.name)}
    shapes = dict(zip(model.catalog.name, model.catalog.shape))
    by_name = {name: (theirs[name], [name]) for name in shapes if name in theirs}
    alike = {ties.get(name, name) for name in by_name if theirs[name].shape == shapes[name]}
    is_parameter = model.catalog.column("kind") != "buffer"
    if alike.issuperset(ties.get(name, name) for name in model.catalog.name[is_parameter]):
        return dict(by_name)
    found = {**by_name, **counterparts(model.take(np.flatnonzero(is_parameter)), source, scanner)}
    return {name: found[name] for name in shapes if name in found}


def _decoded(name: str, own: Tensor, tensor: Tensor, label: str, tape: Tape) -> tuple[Tensor, float]:
    squares = np.zeros(2)

    def blocks() -> Iterator[Array]:
        for ours, theirs in zip(row_blocks(own), row_blocks(tensor)):
            for at, values in enumerate((theirs - ours, ours)):
                squares[at] += np.einsum("ij,ij", values, values, dtype=np.float64)
            yield theirs

    values = tape.append(FLOAT64 if tensor.dtype.bits > 32 else FLOAT32, tensor.shape, blocks())
    if not np.isfinite(squares).all():
        place = label if np.isfinite(squares[1]) else "the model"
        raise TensorQLError(f"'{name}' has NaN or inf in {place}, so no output can be compared")
    return values, float(np.sqrt(squares[0] / squares[1])) if squares[0] else 0.0


def _without_copies(weights: dict[str, Weight], ties: Mapping[str, str]) -> dict[str, Weight]:
    """A form may keep a tied tensor under any of its names, or under several."""
    found = {name: weight for name, weight in weights.items() if name not in ties}
    for name in (name for name in weights if name in ties):
        weight = weights[name]
        first = found.setdefault(ties[name], weight)
        blocks = zip(row_blocks(first.values), row_blocks(weight.values))
        if first is not weight and not all(np.array_equal(*pair) for pair in blocks):
            found[name] = weight
        elif first.storage == weight.storage:
            found[ties[name]] = replace(first, sources={**first.sources, **weight.sources})
    return found


def _missing(model: Snapshot, weights: Mapping[str, Weight], ties: Mapping[str, str]) -> list[str]:
    """Most buffers are tables that each side works out for itself."""
    parameters = model.catalog.name[model.catalog.column("kind") != "buffer"].tolist()
    return [name for name in parameters if name not in weights and name not in ties]


def _differing_settings(model: Snapshot, given: Snapshot) -> list[str]:
    if conversion := conversion_of(model, given):
        pairs = [pair for pair in differing_settings(conversion) if ".tokenizer." not in pair.name]
    else:
        pairs = value_pairs(Source(model.plain_values, None), Source(given.plain_values, None))
    return [
        f"{pair.name} is {spelled(pair.act)}, not {spelled(pair.ref)}"
        for pair in pairs
        if pair.role is Role.SETTING and ABSENT not in (pair.ref, pair.act) and not same(pair.ref, pair.act)
    ]


def _check_covers(form: Form, source: Snapshot, used: set[str]) -> None:
    catalog = source.catalog
    if not form.weights:
        hints = ["merge an adapter first, as in: let tuned = 'base/' | merge 'adapter/'"]
        is_adapter = any("lora" in name.lower() for name in catalog.name)
        raise TensorQLError(f"no tensor of {form.label} is one of the model's", hints=hints * is_adapter)
    if len(form.missing) > len(form.weights) and len(catalog) > 2 * len(used):
        raise TensorQLError(f"{form.label} is of another model: only {some_of(list(form.weights))} fit")
    if form.missing:
        warn(f"{form.label} lacks these, so they keep the model's values: {some_of(form.missing)}")
    is_of_activations = np.isin(catalog.column("kind"), (SCALE_KIND, ZERO_POINT_KIND))
    if is_of_activations.any():
        warn(f"{form.label} also quantises activations, which is not measured")
    is_weight = catalog.by_dtype(lambda dtype: dtype.inexact) & ~is_of_activations
    if extra := [
        name for name in catalog.name[is_weight] if name not in used and name not in DERIVED_TENSORS
    ]:
        warn(f"not measured, since the model has no place for them: {some_of(extra)} of {form.label}")
