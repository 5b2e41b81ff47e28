"""A scheme is given a `Layer` to decode, which holds its tensors and its settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field

from tensorql.core.boxes import whole
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.core.units import MIB
from tensorql.quantization.config import QuantizationConfig
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.settings import Settings

Decoded = tuple[Tensor, str]
"""A scheme gives a weight, and the text of its `storage` column."""


@dataclass(frozen=True)
class Scheme:
    """Names of parts are templates: for `fc.weight`, `{weight}` is that and `{module}` is `fc.`."""

    name: str
    methods: tuple[str, ...]
    """`methods` holds the values of `quant_method` that mean this scheme."""
    endings: Mapping[str, str]
    """`endings` gives each way that the codes' name can end, and how the weight's name then ends."""
    signs: tuple[str, ...]
    """`signs` are the parts that give a layer away, with or without a config."""
    parts: tuple[str, ...]
    """`parts` lists every other part that the weight replaces."""
    decode: Callable[[Layer], Decoded]
    settings: Settings | None = None
    """Any other setting, and any side tensor that `decode` does not ask for, makes the weight `unchecked`.

    `settings` is None where there is neither a config nor a module, as in a graph.
    """
    in_force: Callable[[Layer], QuantizationConfig] | None = None
    """`in_force` gives a layer's own settings, if the config can override them for some modules."""
    float8_signs: tuple[str, ...] = ()
    """These parts have names so common that they are signs only beside 8-bit floats."""


@dataclass
class Layer:
    name: str
    """`name` is that of the weight."""
    scheme: Scheme
    row: int
    """`row` is that of the tensor by which the layer was found."""
    snapshot: Snapshot
    rows: Mapping[str, int]
    """`rows` holds the tensors at the same step and rank, by name."""
    values: Mapping[str, PlainValue]
    config: QuantizationConfig
    folder: str
    """`folder` is what precedes the names that the config uses."""
    used: set[int] = field(default_factory=set)
    """`used` holds the rows of the parts that were asked for."""
    warnings: list[str] = field(default_factory=list)
    """Each warning will be followed by the names of the layers that it is about."""

    @property
    def codes_name(self) -> str:
        return str(self.snapshot.catalog.name[self.row])

    @property
    def module(self) -> str:
        return self.name.removeprefix(self.folder).rpartition(".")[0]

    @property
    def declared_parts(self) -> list[str]:
        return [self.name_of(template) for template in (*self.scheme.signs, *self.scheme.parts)]

    def name_of(self, template: str) -> str:
        module, dot, leaf = self.name.rpartition(".")
        return template.format(weight=self.name, module=module + dot, leaf=leaf)

    def has(self, template: str) -> bool:
        return self.name_of(template) in self.rows

    def optional(self, template: str) -> Tensor | None:
        return self.part(template) if self.has(template) else None

    def part(self, template: str, *dtypes: str, ndim: int | None = None) -> Tensor:
        name = self.name_of(template)
        if name not in self.rows:
            raise TensorQLError(f"'{name}' is absent")
        self.used.add(self.rows[name])
        tensor = self.snapshot.tensor_at(self.rows[name])
        if isinstance(tensor, Undecodable):
            raise UnknownLayout(f"a part of it cannot be read: {tensor.problem}")
        if (dtypes and tensor.dtype.name not in dtypes) or ndim not in (None, len(tensor.shape)):
            found = f"{tensor.dtype} with {len(tensor.shape)} axes"
            raise UnknownLayout(f"its {name.rpartition('.')[2]} is {found}, a layout that is not known")
        return tensor

    def small_part(self, template: str, *dtypes: str) -> Array:
        """Return the values of a part that describes the others."""
        tensor = self.part(template, *dtypes)
        if tensor.numel > MIB:
            raise TensorQLError(f"'{self.name_of(template)}' is too large to be a description")
        return tensor.read(whole(tensor.shape)).reshape(-1)


def literal(name: str) -> str:
    """Return the template for exactly this name."""
    return name.replace("{", "{{").replace("}", "}}")


def require_shape(tensor: Tensor, role: str, shape: tuple[int, ...], settings: str) -> None:
    if tensor.shape != shape:
        raise TensorQLError(
            f"its {role} has the shape {list(tensor.shape)}, but {settings} takes {list(shape)}"
        )
