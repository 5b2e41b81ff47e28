"""Statements made from the registries, some then damaged token by token, and run on small snapshots."""

import re
import shutil

import numpy as np
from support.formats import random_array

import tensorql as tql
from tensorql.diagnose.causes import CAUSES
from tensorql.metrics.registry import DIFF_METRICS, STATS_METRICS
from tensorql.output.formats import render
from tensorql.plan.columns import CATALOG_COLUMNS
from tensorql.plan.options import OPTIONS
from tensorql.plan.watchpoints import CONDITIONS
from tensorql.statements.settings import SETTINGS
from tensorql.views.functions import FUNCTIONS

# No literal can name a URL or anything outside the working folder, however the tokens are shuffled.
TEXTS = [
    "'w'",
    "'*'",
    "'l.{n}.*'",
    "'l.0.w'",
    "'mask'",
    "''",
    "'('",
    "'bf16'",
    "'int8'",
    "'flat'",
    "'squeeze'",
    "'*x*'",
]
NUMBERS = [
    "0",
    "1",
    "2",
    "-1",
    "3",
    "0.5",
    "1e-3",
    "1e308",
    "1e999",
    "nan",
    "inf",
    "9" * 19,
    "-" + "9" * 30,
    "1000000",
]
OTHERS = [
    "true",
    "false",
    "null",
    "[]",
    "[2,3]",
    "[0]",
    "[1,0]",
    "[-1]",
    "[[1]]",
    "$n",
    "$t",
    "$list",
    "$none",
]
NAMES = [
    *CATALOG_COLUMNS,
    *DIFF_METRICS,
    *STATS_METRICS,
    "status",
    "ref_dtype",
    "act_max",
    "index",
    "cause",
    "hit",
]
CALLS = ["abs", "sqrt", "log10", "count", "min", "max", "avg", "sum", "quantile", "quantile_abs", "range_pct"]
OPERATORS = ["+", "-", "*", "/", "=", "!=", "<", ">=", "and", "or", "like", "contains", "matches"]
STRAYS = [*"()[],;|=:*`$#\ufeff\u201c\0é", "--", "...", "not", "select", "as", "explain", "by", *CAUSES]
TOKEN = re.compile(r"'[^']*'|[\w$.]+|\S")


class Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice

    def some(self, make, most=3):
        return ", ".join(make() for _ in range(self.rng.randint(1, most)))

    def value(self):
        return self.pick(self.pick([TEXTS, NUMBERS, NUMBERS[:7], NUMBERS[:5], OTHERS]))

    def number(self):
        return self.pick(self.pick([NUMBERS[:5], NUMBERS[:5], NUMBERS]))

    def expression(self, depth=2):
        def inner():
            return self.expression(depth - 1)

        leaves = [lambda: self.pick(NAMES)] * 3 + [self.value]
        branches = [
            lambda: f"({inner()} {self.pick(OPERATORS)} {inner()})",
            lambda: f"{self.pick(CALLS)}({self.some(inner, self.pick([1, 1, 2]))})",
            lambda: f"(case when {self.condition(0)} then {inner()} else {inner()} end)",
            lambda: f"({self.pick(['-', 'not '])}{inner()})",
        ]
        return self.pick(leaves + branches * (depth > 0))()

    def condition(self, depth=1, names=NAMES):
        left = self.pick([self.pick(names), self.pick(names), self.expression(depth)])
        tests = [f"{self.pick(OPERATORS[4:8])} {self.value()}"] * 3 + [
            f"{self.pick(OPERATORS[4:])} {self.expression(depth)}",
            f"in ({self.some(self.value)})",
            f"between {self.value()} and {self.value()}",
            "is not null",
        ]
        return f"{left} {self.pick(tests)}"

    def subscripts(self):
        def one():
            return self.pick(
                [self.number(), ":", "...", f"{self.number()}:{self.number()}", f"::{self.number()}"]
            )

        return f"[{self.some(one, 2)}]"

    def tensor(self, depth=2):
        def inner():
            return self.tensor(depth - 1)

        def argument():
            keyword = self.pick(["axis", "axis", "heads", "zero", "block", "snapshot"])
            return self.pick([inner(), self.value(), self.value(), f"{keyword}={self.value()}"])

        leaves = ["x", "x", "x", f"tensor({self.pick(TEXTS[:5])})", self.number()]
        branches = [
            lambda: f"({inner()} {self.pick(OPERATORS[:4])} {inner()})",
            lambda: f"{inner()}{self.subscripts()}",
            lambda: f"{self.pick(list(FUNCTIONS))}({inner()})",
            lambda: f"{self.pick(list(FUNCTIONS))}({inner()}, {self.some(argument, 2)})",
        ]
        return self.pick(branches)() if depth and self.rng.random() < 0.7 else self.pick(leaves)

    def snapshot(self):
        name, pattern = self.pick(["ref", "act", "$live", "$run", "run"]), self.pick(TEXTS[:4])
        steps = [
            f"map {pattern} to {self.tensor()}",
            f"map {pattern} to {self.tensor()}",
            f"derive {self.pick(TEXTS)} from {self.tensor().replace('x', 'tensor(' + pattern + ')')}",
            f"rename {pattern} {self.pick(['by node', 'to ' + self.pick(TEXTS)])}",
            f"{self.pick(['keep', 'skip'])} {pattern}",
            f"gather {pattern} axis {self.number()}",
        ]
        pinned = f"run[{self.pick(['step', 'rank'])}={self.number()}]"
        return self.pick(
            [name] * 4 + [pinned, f"({name} | {self.pick(steps)})", f"({name} | {self.pick(steps)})"]
        )

    def clauses(self):
        clauses = [
            f"where {self.condition(names=list(CATALOG_COLUMNS))}",
            f"with {self.some(lambda: f'{self.pick(list(OPTIONS))}={self.value()}', 2)}",
            f"allow {self.pick(['missing', 'extra', 'shape'])} like {self.pick(TEXTS)}",
            f"per axis {self.some(self.number, 2)}",
            f"group by {self.pick(['()', self.expression(1)])}",
            f"expect {self.condition()}",
            f"label {self.pick(TEXTS)}",
            f"having {self.condition()}",
            f"order by {self.expression()} {self.pick(['', 'desc'])}",
            f"limit {self.number()}",
            f"select {self.pick(['*', self.some(self.expression, 2)])}",
            self.pick([f"into 'out.{self.pick(['csv', 'json', 'md', 'xml', 'html'])}'", "", ""]),
        ]
        return " ".join(self.rng.sample(clauses, self.pick([0, 1, 1, 2, 2, 3])))

    def watchpoint(self):
        name = self.pick(list(CONDITIONS))
        return f"{name}({', '.join(f'{key}={self.number()}' for key in CONDITIONS[name].parameters)})"

    def statement(self):
        one, two, rest = self.snapshot(), self.snapshot(), self.clauses()
        queries = [
            *(f"{verb} {one}" for verb in ("list", "stats", "stats", "hist")),
            *(f"{verb} {one} {two}" for verb in ("diff", "diff", "diff", "why", "worst", "hist", "heatmap")),
            f"diff {one} {two} against {self.snapshot()}",
            f"diff {one} across {self.pick(['step', 'rank'])}",
            f"peek {one} {self.pick(TEXTS[:5])}{self.subscripts()}",
            f"watch {one} for {self.some(self.watchpoint)}",
        ]
        effects = [
            f"export {one} to 'out' with format={self.pick(['safetensors', 'npz', 'zarr', 'mindspore'])}",
            f"ingest {one} as made; verify made; stats made; drop made; vacuum",
            f"let it = {one}; diff it {two} {rest}",
            f"set {self.pick(list(SETTINGS))} = {self.value()}; diff {one} {two}",
            f"show {self.pick(['snapshots', 'metrics', 'formats', 'settings'])} {rest}",
        ]
        statement = self.pick(effects) if self.rng.random() < 0.15 else f"{self.pick(queries)} {rest}"
        return self.pick([""] * 8 + ["explain ", "explain analyze "]) + statement

    def damaged(self, text):
        tokens = TOKEN.findall(text)
        at = self.rng.randrange(len(tokens))
        stray = [self.pick(STRAYS)] * self.pick([1, 1, 1, 2000])
        tokens[at : at + self.pick([0, 1, 1, 5])] = self.pick(
            [[], stray, [self.pick(tokens)], [self.value()]]
        )
        return " ".join(tokens)


def tensors(seed):
    types = {
        "w": "float32",
        "l.0.w": "bfloat16",
        "l.1.w": "int64",
        "c": "complex64",
        "b": "bool",
        f"only{seed}": "u1",
    }
    return {name: random_array(dtype, (4, 6), seed) for name, dtype in types.items()} | {
        "mask": np.array([1, 0, 1, 1]),
        "scalar": np.float64(1e300 * seed),
        "empty": np.ones((0, 2), np.float16),
        "special": np.array([np.nan, np.inf, -0.0, seed]),
        "reshaped": np.ones((seed + 1, 2, 1)),
        "text": np.array(["a"]),
    }


def queries(root):
    for step in (0, 1):
        for rank in (0, 1):
            np.savez(root / f"s{step}r{rank}.npz", **tensors(step) | {"l.0.w": np.full((2, 2), rank)})
    parameters = {
        "live": tensors(2),
        "run": "s{step}r{rank}.npz",
        "n": 2,
        "t": "w",
        "list": [1, "a"],
        "none": None,
    }
    with tql.connect(root / "store") as db:
        for name, source in {"ref": tensors(0), "act": tensors(1), "run": parameters["run"]}.items():
            db.ingest(source, name)
    shutil.copytree(root / "store", root / "pristine")

    def attempt(rng):
        writer = Writer(rng)
        text = writer.statement()
        text = writer.damaged(text) if rng.random() < 0.25 else text
        try:
            with tql.connect(root / "store") as db:
                for result in db.execute(text, **parameters):
                    render(result._answer, rng.choice(["table", "json", "csv", "markdown"]), 80)
        except BaseException as error:
            error.add_note(text[:1000])
            raise
        finally:
            if "made" in text or "out" in text:
                for folder in ("store", "out"):
                    shutil.rmtree(root / folder, ignore_errors=True)
                (root / "out").unlink(missing_ok=True)
                shutil.copytree(root / "pristine", root / "store")

    return attempt
