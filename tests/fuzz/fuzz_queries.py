"""Statements made from the registries, some then damaged token by token, and run on small snapshots."""

import re
import shutil

import numpy as np
from support.formats import random_array

import tensorql as tql
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.answer.causes import CAUSES
from tensorql.core.dtypes import DTYPES
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.formats.export.run import WRITERS
from tensorql.output.formats import render
from tensorql.planner.options import OPTIONS, STATS_OPTIONS
from tensorql.planner.settings import SETTINGS
from tensorql.planner.watchpoints import CONDITIONS
from tensorql.views.steps.functions import FUNCTIONS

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
SUBJECT = re.compile(r"\bx\b")
TOKEN = re.compile(r"'[^']*'|[\w$.]+|\S")
VALUES = TEXTS + NUMBERS + OTHERS
PLACES = ["ndim", "numel", "nbytes", "seq", "layer", "step", "slot"]
CLAUSES = {
    **dict.fromkeys(["diff", "stats"], ""),
    **dict.fromkeys(["list", "watch"], "where group expect having order limit select into"),
    **dict.fromkeys(["why", "worst"], "where with allow having order limit select into"),
    **dict.fromkeys(["hist", "heatmap"], "where with into"),
    "peek": "into label",
}
OPTION_VALUES = {
    **{option: ["true", "false"] for option in ("equal_nan", "finite_only")},
    "shapes": ["'flat'", "'squeeze'"],
    "mask": ["'mask'", "'b'", "'w'", "'scalar'", "'special'"],
    "mask_axes": [f"{axes}, mask='mask'" for axes in ("[0]", "[1]", "[-1]", "[0, 0]")],
}
ARGUMENTS = {
    "permute": ", [1, {n}]",
    "reshape": ", [{n}, -1]",
    "take": ", [0, {n}], axis={n}",
    "roll": ", {n}, axis={n}",
    "pad": ", [{n}, 1]",
    "where": " > {n}, {x}, {n}",
    **dict.fromkeys(["pow", "minimum", "maximum"], ", {x}"),
    **dict.fromkeys(["flip", "sum", "mean", "max", "argmax", "softmax"], ", axis={n}"),
    "matmul": ", transpose({x})",
    "dequantize": ", {x}, zero={n}",
    **dict.fromkeys(["concat", "stack"], ", {x}, axis={n}"),
    **dict.fromkeys(["cast", "bitcast"], ", '{dtype}'"),
    **dict.fromkeys(["interleave", "deinterleave"], ", heads={n}"),
}


def numeric_columns(metrics, prefix=""):
    return [
        prefix + name + (f"({', '.join(['0.5'] * len(metric.arguments))})" if metric.arguments else "")
        for name, metric in metrics.items()
        if metric.kind in ("value", "count", "share")
    ]


COLUMNS = {
    "diff": numeric_columns(DIFF_METRICS) + numeric_columns(STATS_METRICS, "act_"),
    "stats": numeric_columns(STATS_METRICS),
}


class Writer:
    """Mostly writes what makes sense, so that a case gets past the binder; now and then, anything."""

    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice
        self.verb = self.pick([*CLAUSES, "diff", "diff", "diff", "stats"])

    def usually(self, sensible, anything=None):
        return self.pick(sensible) if self.rng.random() < 0.93 else self.pick(anything or VALUES)

    def some(self, make, most=3):
        return ", ".join(make() for _ in range(self.rng.randint(1, most)))

    def number(self):
        return self.usually(NUMBERS[:3], NUMBERS)

    def numeric(self, names, depth=2):
        def inner():
            return self.numeric(names, depth - 1)

        leaves = [lambda: self.usually(names, NAMES)] * 4 + [lambda: self.usually(NUMBERS)]
        branches = [
            lambda: f"({inner()} {self.usually('+-*/', OPERATORS)} {inner()})",
            lambda: f"{self.usually(CALLS[:3], CALLS)}({inner()})",
            lambda: f"(case when {self.condition(names, 0)} then {inner()} else {inner()} end)",
            lambda: f"(-{inner()})",
        ]
        return self.pick(leaves + branches * (depth > 0))()

    def condition(self, names, depth=1):
        number, text = self.numeric(names, depth), self.usually(["name", "name", "dtype", "kind"], NAMES)
        tests = [
            *[f"{number} {self.usually(OPERATORS[4:8], OPERATORS)} {self.numeric(names, 0)}"] * 3,
            f"{number} in ({self.some(self.number)})",
            f"{number} between {self.number()} and {self.usually(NUMBERS)}",
            f"{self.pick([number, text])} is {self.pick(['', 'not'])} null",
            f"{text} {self.usually(['=', '!=', *OPERATORS[-3:]], OPERATORS)} {self.usually(TEXTS)}",
        ]
        test = self.pick(tests)
        return (
            f"not ({test}) {self.pick(['and', 'or'])} {self.pick(tests)}" if self.rng.random() < 0.2 else test
        )

    def subscripts(self):
        def one():
            return self.pick(
                [
                    self.number(),
                    ":",
                    "...",
                    f"{self.number()}:-{self.number()}",
                    f"::{self.usually(['2', '-1'])}",
                ]
            )

        return f"[{self.some(one, 2)}]"

    def tensor(self, depth=2):
        if not depth or self.rng.random() < 0.25:
            return self.usually(["x", "x", "tensor('w')", "tensor('mask')", "tensor('w', snapshot='ref')"])
        first, second, number = self.tensor(depth - 1), self.tensor(depth - 1), self.number()
        function = self.pick(list(FUNCTIONS))
        arguments = self.usually(
            [ARGUMENTS.get(function, "")], [f", {text}" for text in (*VALUES, "axis=$none")]
        )
        forms = [
            f"({first} {self.pick('+-*/')} {self.pick([second, *NUMBERS[:8]])})",
            first + self.subscripts(),
        ]
        dtype = self.pick(DTYPES).name
        return self.pick(
            forms + [f"{function}({first}{arguments.format(x=second, n=number, dtype=dtype)})"] * 3
        )

    def snapshot(self, names=("ref", "act", "$live", "run[step=1, rank=0]")):
        name, pattern = (
            self.usually(names, ["run", "$run", "$n", "$t", f"run[step={self.number()}]"]),
            self.pick(TEXTS[:4]),
        )
        template = self.usually([pattern[:-1] + ".x'"], TEXTS)
        steps = [
            *[f"map {pattern} to {self.tensor()}"] * 4,
            f"derive 'new' from {SUBJECT.sub('tensor($t)', self.tensor())}",
            f"rename {pattern} {self.pick(['by node', f'to {template}'])}",
            f"{self.pick(['keep', 'skip'])} {pattern}",
        ]
        gathered = f"(run[step=0] | gather {pattern} axis {self.number()})"
        return self.usually([name, name, f"({name} | {self.pick(steps)})"], [gathered])

    def clauses(self):
        names = [*PLACES, *COLUMNS.get(self.verb, ())]
        option = self.usually(list(OPTIONS)[:-1] if self.verb != "stats" else STATS_OPTIONS, list(OPTIONS))
        shown = self.pick(
            ["*", self.some(lambda: self.pick([self.numeric(names), self.usually(names, NAMES)]), 2)]
        )
        clauses = {
            "where": self.condition(PLACES),
            "with": f"{option}={self.usually(OPTION_VALUES.get(option, NUMBERS))}",
            "allow": f"{self.pick(['missing', 'extra', 'shape'])} like {self.pick(TEXTS)}",
            "per": f"axis {self.some(self.number, 2)}",
            "group": f"by {self.pick(['()', 'dtype', 'shape', 'name', self.numeric(PLACES, 1)])}",
            "expect": self.condition(names),
            "label": self.pick(TEXTS),
            "having": self.condition(names),
            "order": f"by {self.usually([self.numeric(names)], NAMES)} {self.pick(['', 'desc'])}",
            "limit": self.number(),
            "select": shown,
            "into": f"'out.{self.pick(['csv', 'json', 'md', 'xml', 'html'])}'",
        }
        allowed = CLAUSES[self.verb].split() or list(clauses)
        chosen = {self.usually(allowed, list(clauses)): None for _ in range(self.rng.randrange(4))}
        return " ".join(f"{keyword} {clauses[keyword]}" for keyword in chosen)

    def watchpoint(self):
        name = self.pick(list(CONDITIONS))
        return f"{name}({', '.join(f'{key}={self.number()}' for key in CONDITIONS[name].parameters)})"

    def statement(self):
        one, two, series = self.snapshot(), self.snapshot(), self.snapshot(["run", "$run"])
        pair = f"{one} {two}"
        operands = {
            "list": [one, series],
            "stats": [one, series],
            "hist": [one, pair],
            "diff": [
                pair,
                pair,
                f"{pair} against {self.snapshot()}",
                f"{series} across {self.pick(['step', 'rank'])}",
            ],
            "peek": [f"{one} {self.usually([TEXTS[0], TEXTS[3]])}{self.subscripts()}"],
            "watch": [f"{series} for {self.some(self.watchpoint)}"],
        }
        effects = [
            f"export ({one} | skip 'text', 'c') to 'out' with format={self.pick(list(WRITERS))}",
            f"ingest {one} as made; verify made; stats made; drop made; vacuum",
            f"let it = {one}; diff it {two}",
            f"set {self.pick(list(SETTINGS))} = {self.pick(VALUES)}; diff {pair}",
            f"show {self.pick(['snapshots', 'metrics', 'formats', 'settings'])} {self.clauses()}",
        ]
        query = f"{self.verb} {self.pick(operands.get(self.verb, [pair]))} {self.clauses()}"
        return self.usually([""], ["explain ", "explain analyze "]) + (
            self.pick(effects) if self.rng.random() < 0.12 else query
        )

    def damaged(self, text):
        tokens = TOKEN.findall(text)
        at = self.rng.randrange(len(tokens))
        stray = [self.pick(STRAYS)] * self.pick([1, 1, 1, 2000])
        tokens[at : at + self.pick([0, 1, 1, 5])] = self.pick(
            [[], stray, [self.pick(tokens)], [self.pick(VALUES)]]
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
        text = writer.damaged(text) if rng.random() < 0.15 else text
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
