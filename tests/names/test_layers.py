"""The columns `layer` and `pattern`."""

import numpy as np
import pytest

import tensorql as tql


def query(text, names):
    return tql.connect().query(text, x={name: np.ones(1) for name in names}).rows


CASES = [
    ({"h.3.mlp.0.w": (3, "h.*.mlp.*.w"), "h.3.ln_1.w": (3, "h.*.ln_1.w"), "wte.w": (None, "wte.w")}),
    {f"emb{n}": (None, f"emb{n}") for n in range(4)},
    {"blk7": (7, "blk*")},
    ({"layers_3/w": (3, "layers_*/w")}),
    ({"blk7.w": (7, "blk*.w"), "blk7.mlp.0.w": (7, "blk*.mlp.*.w")}),
    ({"params/layers/12/kernel": (12, "params/layers/*/kernel")}),
    ({f"Dense_{n}/kernel": (n, "Dense_*/kernel") for n in (0, 1)}),
    ({f"down{n}.conv1.w": (n, "down*.conv1.w") for n in (1, 2, 10)}),
    ({f"layers.{n}.w{k}": (n, f"layers.*.w{k}") for n in (0, 1) for k in (1, 2, 3)}),
    ({f"layers_0/expert_{k}/w": (0, "layers_*/expert_*/w") for k in range(3)}),
    ({"fc1.w": (None, "fc1.w"), "fc2.w": (None, "fc2.w")}),
    ({"wav2vec2.layers.5.w": (5, "wav2vec2.layers.*.w"), "wav2vec2.norm.w": (None, "wav2vec2.norm.w")}),
    ({"a*{n}.007.w": (7, "a*{n}.*.w"), "9" * 19 + ".w": (None, "*.w")}),
]


@pytest.mark.parametrize("expected", CASES, ids=lambda case: next(iter(case)))
def test_the_numbers_that_count(expected):
    rows = query("list $x select name, layer, pattern", expected)
    assert {row["name"]: (row["layer"], row["pattern"]) for row in rows} == expected


@pytest.mark.parametrize(
    "text",
    [
        "list $x where name = 'Dense_2/w' select layer, pattern",
        "list $x where layer = 2 select layer, pattern",
        "diff $x $x where name = 'Dense_2/w' select act_layer as layer, ref_pattern as pattern",
        "from (stats $x where name = 'Dense_2/w' select name, max) select layer, pattern",
    ],
)
def test_choosing_rows_does_not_change_them(text):
    assert query(text, [f"Dense_{n}/w" for n in range(4)]) == [{"layer": 2, "pattern": "Dense_*/w"}]
