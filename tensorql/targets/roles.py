"""The name map of the `gguf` package gives each Hugging Face tensor its role, and so what it must undergo."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tensorql.core.errors import require
from tensorql.core.records import dataclass
from tensorql.targets.architectures import Architecture
from tensorql.targets.conversion import Conversion

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})(\..*)")
_LAYER = re.compile(r"(?<![^.])[0-9]{1,4}(?=\.)")
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_WRAPPERS = re.compile(r"language_model\.|^bert\.|^_orig_mod\.")
_FUSED_EXPERTS = re.compile(r".*\.layers\.([0-9]+)\.\w+\.experts\.gate_up_proj")


@dataclass(frozen=True)
class Role:
    """A `Role` is a GGUF tensor's name in parts: `blk.3.`, `attn_q` and `.weight`."""

    layer: str
    kind: str
    ending: str
    expert: int | None = None
    """`expert` is the slice that it is, where the file stacks the experts."""

    @property
    def name(self) -> str:
        return self.layer + self.kind + self.ending

    @staticmethod
    def of(name: str, expert: int | None = None) -> Role:
        layer, kind, ending = re.fullmatch(r"((?:blk\.[0-9]+\.)?)([^.]*)(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
        return Role(layer, kind, ending, expert)

    @property
    def has_a_row_for_each_token(self) -> bool:
        return self.kind in ("token_embd", "output")

    @property
    def holds_keys(self) -> bool:
        return self.kind == "attn_k"

    def is_interleaved(self, rules: Architecture) -> bool:
        return rules.interleaves and self.kind in ("attn_q", "attn_k")

    def is_transposed(self, rules: Architecture) -> bool:
        is_projection = self.kind in ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
        return rules.transposes and is_projection and self.ending == ".weight"

    def offset(self, rules: Architecture) -> float:
        return rules.norm_offset if self.kind.endswith("norm") and self.ending == ".weight" else 0


def roles_of(architecture: str, names: Iterable[str]) -> dict[str, Role]:
    """Return the role of each name that has one."""
    gguf = require("gguf", "formats", "comparing a model with its GGUF file")
    names = list(names)
    n_layers = 1 + max((int(found[0]) for name in names if (found := _LAYER.search(name))), default=0)
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    code = codes.get(architecture, codes["llama"])  # One that is being added most likely follows Llama.
    name_map = gguf.get_tensor_name_map(code, n_layers)
    roles = {}
    for name in names:
        stem, dot, ending = _WRAPPERS.sub("", name).rpartition(".")
        plain = stem + dot + _OLD_ENDINGS.get(ending, ending)
        expert = _EXPERT.fullmatch(plain)
        plain = expert[1] + expert[3] if expert else plain
        spelled = (
            name_map.get_name(prefix + plain, (".weight", ".bias"))
            for prefix in ("", "model.", "transformer.")
        )
        if fused := _FUSED_EXPERTS.fullmatch(plain):
            roles[name] = Role(f"blk.{fused[1]}.", "ffn_gate_up_exps", ".weight")
        elif mapped := next(filter(None, spelled), None):
            role = Role.of(mapped, int(expert[2]) if expert else None)
            roles[name] = Role(role.layer, role.kind, role.ending or ".weight", role.expert)
    return roles


def is_omitted(conversion: Conversion, name: str) -> bool:
    return re.fullmatch(conversion.architecture.omits, name) is not None


def with_expert_as(slot: str, name: str) -> str:
    return _EXPERT.sub(lambda found: f"{found[1]}.{slot}{found[3]}", name)
