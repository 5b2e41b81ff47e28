"""What keeps the start quick must change nothing."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tensorql.core.records import dataclass
from tensorql.language.parser import parse_clauses
from tensorql.statements.call import DEFAULT_GATE, statement_of_flags


@dataclass(frozen=True)
class Base:
    name: str
    place: int = dataclasses.field(default=0, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Derived(Base):
    sizes: tuple = dataclasses.field(default_factory=tuple)


def test_a_record_behaves_as_a_dataclass_does():
    record = Derived("a", (1,), place=3)
    assert record == Derived("a", (1,)) != Derived("a") and record != Base("a")
    assert len({record, pickle.loads(pickle.dumps(record))}) == 1
    assert repr(dataclasses.replace(record, name="b")) == "Derived(name='b', sizes=(1,))"
    assert Derived.__match_args__ == ("name", "sizes")
    with pytest.raises(TypeError, match="missing 1 required"):
        Derived()
    own = dataclasses.make_dataclass("Own", [("more", int, 5)], bases=(Derived,), frozen=True)
    assert dataclasses.astuple(own("a")) == ("a", 0, (), 5)


def test_the_default_gate_is_what_the_parser_makes_of_it():
    texts = {"where": [], "with": [], "allow": [], "expect": [DEFAULT_GATE]}
    ours, parsed = statement_of_flags("diff", texts, False).clauses, parse_clauses({"expect": DEFAULT_GATE})
    assert (ours, ours.written, ours.expect.span) == (parsed, parsed.written, parsed.expect.span)


def test_a_plain_diff_loads_no_parser_compiler_or_quantisation_scheme():
    np.save("w.npy", np.ones(4))
    script = "import sys; from tensorql.shell.cli import exit_code; exit_code(['diff', 'w.npy', 'w.npy'])"
    printed = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"], text=True)
    assert "PASS" in printed
    assert not {"lark", "llvmlite", "tensorql.quantization.schemes"} & set(printed.split())
