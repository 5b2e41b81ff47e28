"""Each statement's real answer on awkward tensors, drawn in every format."""

import csv
import importlib.util
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.cells import cell_len

import tensorql as tql
from tensorql.output.files import write_report
from tensorql.output.formats import render
from tensorql.output.html.notebook import to_html

SHARED = {
    "scalar": np.float32(1),
    "empty": np.ones((0, 3)),
    "flags": np.array([[True, False]]),
    "complex": np.array([1 + 2j, 3j]),
    "big": np.array([2**64 - 1, 0], np.uint64),
    "huge": np.array([[1.7e308, -1.7e308]]),
    "tiny": np.array([[5e-324, 0]]),
    "text": np.array(["a"]),
    "<b>\x1b[2J$^$": np.zeros((2, 2)),
}
REF = {**SHARED, "nan": np.ones((2, 2)), "gone": np.ones(1), "turned": np.arange(6.0).reshape(2, 3)}
ACT = {
    **{name: np.flip(values) for name, values in SHARED.items()},
    "<b>\x1b[2J$^$": np.eye(2),
    "nan": np.array([[np.nan, np.inf], [1, 1]]),
    "new": np.ones(1),
    "turned": REF["turned"].T,
}
STATEMENTS = [
    "list $ref select *",
    "stats $act expect n_nan = 0 select *",
    "diff $ref $act select *",
    "diff $ref $act expect cosine > 0.5 label 'gate'",
    "diff $ref $act where ndim = 2 per axis 0, 1",
    "diff $ref $act group by dtype expect rel_l2 < 1",
    "diff $ref $act where name = 'nothing' expect bitwise",
    "diff $ref $act where name = 'complex' expect bitwise",
    "why $ref $act",
    "why $ref $act select name, cause",
    "worst $ref $act",
    "hist $act",
    "hist $ref $act",
    "heatmap $ref $act",
    "peek $act 'nan'",
    "peek $act 'nan' order by value limit 3",
    "peek $act 'complex'[::-1]",
    "peek $act 'scalar'",
    "peek $act 'empty'",
    "peek $act 'flags' select value",
    "watch $act for has_nan, max_gt(param=0)",
    "explain analyze diff $ref $act expect bitwise",
    "show settings",
    "show snapshots",
    "let name = $ref",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_every_format_draws_it(statement, tmp_path):
    answer = tql.connect(tmp_path / "store").query(statement, ref=REF, act=ACT)._answer
    assert render(answer, "table").replace("\n", "").isprintable()
    fitted = render(answer, "table", 60).partition("To apply the fix")[0]
    assert max(map(cell_len, fitted.splitlines())) <= 60
    assert len(json.loads(render(answer, "json"), parse_constant=pytest.fail)["rows"]) == answer.n_rows
    assert len(list(csv.DictReader(io.StringIO(render(answer, "csv"))))) == answer.n_rows
    for extension in ("html", "md", "xml"):
        write_report([answer], tmp_path / f"out.{extension}")
        assert "<b>" not in (tmp_path / f"out.{extension}").read_text("utf-8")
    assert "<b>" not in to_html(answer)
    assert (ElementTree.parse(tmp_path / "out.xml").getroot().get("failures") != "0") == (
        answer.passed is False
    )
    if importlib.util.find_spec("pyarrow") and importlib.util.find_spec("pandas"):
        import pandas

        write_report([answer], tmp_path / "out.parquet")
        assert len(pandas.read_parquet(tmp_path / "out.parquet")) == answer.n_rows


@pytest.mark.parametrize("statement", ["hist $act", "hist $ref $act", "heatmap $ref $act", "diff $ref $act"])
def test_every_picture_is_drawn(statement, tmp_path):
    pytest.importorskip("matplotlib")
    tql.connect(tmp_path / "store").query(
        f"{statement} into $path", ref=REF, act=ACT, path=tmp_path / "out.svg"
    )
    texts = list(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    assert any("<b>\\x1b[2J$^$" in text for text in texts)
