"""A statistic of a tensor or a group with a NaN never prints as if all were well."""

from pathlib import Path

import numpy as np
import pytest

import tensorql as tql
from tensorql.formats.source import open_source

TENSORS = {"h.0.a": np.array([3.0, 4]), "h.1.a": np.array([3.0, 4]), "h.1.b": np.array([0, np.nan])}


def last(script, tensors=TENSORS):
    return tql.connect().execute(script, t=tensors)[-1]


@pytest.mark.parametrize(
    "script",
    [
        "stats $t group by layer select layer, l2",
        "stats $t group by layer select max(l2)",
        "stats $t group by layer select 2 * absmax as size, n_inf",
        "stats $t where l2 >= 0 group by layer select l2",
        "stats $t where name != 'h.1.a' select name, mean",
        "from (stats $t select name, l2) group by layer select sum(l2)",
        "let s = stats $t group by layer; select l2 from s",
    ],
)
def test_a_broken_row_gets_a_status(script):
    assert [row["status"] for row in last(script)] == [None, "nonfinite"]


def test_a_group_with_an_unreadable_tensor_gets_a_status():
    source = open_source(TENSORS).with_columns(problem=[None, None, "it is damaged"])
    rows = last("stats $t group by layer select l2, max(l2) as most", source).rows
    assert [(row["l2"], row["status"]) for row in rows] == [(5, None), (None, "unchecked")]


@pytest.mark.parametrize(
    "script",
    [
        "stats $t group by layer select l2, n_nan",
        "stats $t group by layer select l2 with finite_only = true",
        "stats $t group by layer select layer, numel",
        "stats $t select name, l2 limit 2",
    ],
)
def test_no_status_is_added_where_nothing_misleads(script):
    assert "status" not in last(script).rows[0]


@pytest.mark.parametrize("suffix", ["json", "csv", "md", "html"])
def test_every_report_shows_it(suffix):
    query = "stats $t group by layer select layer, l2"
    assert "nonfinite" in str(last(query))
    last(f"{query} with finite_only = true into 'sound.{suffix}'")
    last(f"{query} into 'broken.{suffix}'")
    sound, broken = (Path(f"{stem}.{suffix}").read_text().count("nonfinite") for stem in ("sound", "broken"))
    assert broken > sound
