"""Plain values and unread parts in each kind of statement, by default and in strict mode."""

import json
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

import tensorql as tql

CONFIG = {"lr": 1e-6, "epoch": 3, "act": "silu", "tied": True, "window": None, "best": float("inf")}
CHANGES = [
    ("lr", 1e-8, "1e-06 against 1e-08"),
    ("lr", 1.000001e-6, "1e-06 against 1.000001e-06"),
    ("lr", float("nan"), "1e-06 against nan"),
    ("epoch", 4, "3 against 4"),
    ("epoch", "3", "3 against '3'"),
    ("act", "gelu", "'silu' against 'gelu'"),
    ("tied", False, "true against false"),
    ("window", 4096, "null against 4096"),
    ("window", "null", "null against 'null'"),
]


def model(folder, tensors=None, stray=False, **changes):
    Path(folder).mkdir()
    save_file({"w": np.arange(4.0)} if tensors is None else tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(CONFIG | changes))
    if stray:
        Path(folder, "extra.safetensors.part").write_bytes(b"\xff" * 8)
    return folder


@pytest.mark.parametrize(("key", "value", "shown"), CHANGES)
def test_a_changed_setting_is_named_and_fails_any_gate(key, value, shown):
    db, name = tql.connect(), f"config.{key}"
    model("a"), model("b", **{key: value})
    for verb, gate in (("diff", "bitwise"), ("why", "residual = 0")):
        result = db.query(f"{verb} 'a' 'b' expect {gate}")
        assert (result.passed, result.summary["values_differ"]) == (False, [name])
        assert f"{name} ({shown})" in str(result) and [row["name"] for row in result] == [name]
    plain = db.query("diff 'a' 'b'")
    assert f"{name} ({shown})" in str(plain) and f"{name} ({shown})" in plain.warnings[0]
    assert [row["name"] for row in plain] == ["w"]
    for clauses in ("expect max_abs < 1e9", "group by () expect true", "with atol = 9 expect true"):
        assert db.query(f"diff 'a' 'b' {clauses}").passed is False, clauses
    for clauses in ("expect true", "expect max_abs < 1e9", "group by () expect true", ", atol=9 expect true"):
        assert db.query(f"diff 'a' 'b' with strict = true {clauses}").passed is False, clauses
        assert db.query(f"diff 'a' 'a' with strict = true {clauses}").passed is True, clauses
    (row,) = db.query("diff 'a' 'b' with strict = true expect true select name, kind, status").rows
    assert row == {"name": name, "kind": "value", "status": "differs" if value == value else "nonfinite"}
    why = db.query("why 'a' 'b' with strict = true expect true")
    assert (why.passed, why.summary["fix"], [row["name"] for row in why]) == (False, None, [name])


def test_every_way_into_strict_mode():
    db, _, _ = tql.connect(), model("a", _name_or_path="here"), model("b", _name_or_path="there")
    assert tql.diff("a", "b", expect="bitwise").passed
    assert not tql.diff("a", "b", expect="bitwise", strict=True).passed
    with warnings.catch_warnings(action="error"):
        tql.assert_close("b", "a")
    with pytest.raises(AssertionError, match="config._name_or_path"):
        tql.assert_close("b", "a", strict=True)
    gate = "diff 'a' 'b' expect bitwise"
    results = db.execute(f"{gate}; set strict = true; {gate}; {gate} with strict = false")
    assert [result.passed for result in results] == [True, None, False, True]
    assert db.query(f"{gate} where name != 'config._name_or_path'").passed
    assert [tensorql(*flags).code for flags in (["diff", "a", "b"], ["diff", "a", "b", "--strict"])] == [0, 1]
    assert tensorql("--strict", "-c", gate).code == 1
    assert tensorql("-c", "diff 'a' 'b' with strict = true").code == 0
    for script in (["--strict", "-c", "diff 'a' 'b'"], ["-c", "set strict = true; diff 'a' 'b'"]):
        code, _, err = tensorql(*script)
        assert code == 2 and "has no gate" in err


def test_a_value_that_one_side_lacks_and_a_nan_that_both_have():
    db, _, _ = tql.connect(), model("a"), model("b", loss=float("nan"), more=1)
    for query in ("diff 'b' 'a'", "diff 'b' 'b'", "stats 'b'", "watch 'b' for has_nan"):
        assert db.query(query).summary["values_differ"][0] == "config.loss", query
    db.execute("set strict = true")
    assert {row["status"] for row in db.query("diff 'a' 'b' expect bitwise")} == {"extra"}
    for query in ("stats {} expect n_nan = 0", "watch {} for has_nan expect not hit"):
        assert db.query(query.format("'a'")).passed
        assert [row["name"] for row in db.query(query.format("'b'"))] == ["config.loss"]


def test_equal_values_do_not_stand_in_for_tensors():
    model("a"), model("b", {"v": np.ones(2)})
    assert not tql.diff("a", "b", allow="missing, extra", expect="bitwise", strict=True).passed


@pytest.mark.parametrize(
    "gate",
    [
        "diff 'a' 'b' allow missing, extra expect bitwise",
        "diff 'b' 'a' allow missing, extra expect bitwise",
        "diff 'b' ('b' | keep 'w' | map 'w' to x * 1) expect bitwise",
        "diff 'a' 'b' against 'a' expect error_ratio < 2",
        "why 'a' 'b' expect residual = 0",
        "stats 'b' expect n_nan = 0",
        "list 'b' expect numel > 0",
        "watch 'b' for has_nan expect not hit",
    ],
)
def test_an_unread_part_is_named_and_fails_only_strict_gates(gate):
    db, _, _ = tql.connect(), model("a"), model("b", stray=True)
    result = db.query(gate)
    assert (result.passed, result.summary["unread"]) == (True, ["extra.safetensors.part"])
    assert sum("extra.safetensors.part" in warning for warning in result.warnings) == 1
    assert "not read: 'extra.safetensors.part'" in str(result)
    (row,) = db.query(f"{gate} with strict = true").rows
    assert (row["name"], row.get("status", "unchecked")) == ("extra.safetensors.part", "unchecked")
    assert db.query(gate.replace("'b'", "'a'") + " with strict = true").passed


@pytest.mark.parametrize("strict", ["true", "false"])
@pytest.mark.parametrize("verb", ["worst", "hist", "heatmap"])
def test_statements_without_gates_name_them_too(verb, strict):
    model("a"), model("b", stray=True, act="gelu", lr=1)
    summary = tql.connect().query(f"{verb} 'a' 'b' with strict = {strict}").summary
    assert summary["unread"] == ["extra.safetensors.part"]
    assert summary["values_differ"] == ["config.lr", "config.act"]


@pytest.mark.parametrize("strict", ["true", "false"])
def test_series_pins_and_views_keep_them(strict):
    db = tql.connect()
    (
        model("a-0"),
        model("a-1", lr=2),
        model("a-2", lr=2),
        model("b-0"),
        model("b-1"),
        model("b-2", None, True, lr=2),
    )
    db.execute(f"let a = 'a-{{step}}'; let b = 'b-{{step}}' | rename 'w' to 'w'; set strict = {strict}")
    stray = "extra.safetensors.part"
    for sides, differing, unread in [
        ("a b", ["config.lr [step=1]"], [f"{stray} [step=2]"]),
        ("a[step=0] b[step=0]", [], []),
        ("a[step=1] b[step=1]", ["config.lr"], []),
        ("a[step=1] b[step=2]", [], [stray]),
        ("a across step", ["config.lr [step=1]"], []),
        ("'a-0' a", ["config.lr [step=1]", "config.lr [step=2]"], []),
    ]:
        result = db.query(f"diff {sides} expect bitwise")
        assert (result.summary["values_differ"], result.summary["unread"]) == (differing, unread), sides
        failing = differing + unread if strict == "true" else [] if "across" in sides else differing
        assert len(result) == len(failing), sides


def test_every_report_says_it_and_keeps_text_as_text():
    model("a"), model("b", stray=True, act="<b>&")
    reports = ["--junit", "r.xml", "--report", "r.html", "--report", "r.md"]
    code, out, err = tensorql("diff", "a", "b", "--format", "json", "--quiet", *reports)
    assert code == 1 and "extra.safetensors.part" in err
    assert json.loads(out)["summary"]["values_differ"] == ["config.act"]
    assert "'silu' against '<b>&'" in ElementTree.parse("r.xml").find(".//system-out").text
    assert [case.get("name") for case in ElementTree.parse("r.xml").findall(".//failure/..")] == [
        "config.act"
    ]
    for page in (Path("r.html").read_text(), Path("r.md").read_text()):
        assert "1 setting differs" in page and "'<b>&'" not in page and ";<b>&" not in page
    verdict = tensorql("-c", "diff 'a' 'b' allow value expect bitwise;" * 30).out.split("───\n")[-1]
    assert verdict.count("config.act") == 1
