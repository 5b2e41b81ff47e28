"""The clauses of `worst`, `hist`, `heatmap` and `peek` see every row. numpy and DuckDB give the answers."""

import duckdb
import numpy as np
import pytest

import tensorql as tql

SHAPES = {"a": (300, 500), "b": (7, 5), "c": (40,), "d": (6, 3)}
RNG = np.random.default_rng(0)
REF = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
SHARE = {"a": 0.002, "b": 0.9, "c": 0.9, "d": 0.9}
ACT = {
    name: np.where(RNG.random(w.shape) < SHARE[name], w + RNG.normal(size=w.shape).astype("f4"), w)
    for name, w in REF.items()
}


def query(text, ref=REF, act=ACT, kernel="numpy"):
    db = tql.connect()
    db.execute(f"set kernel = {kernel}")
    return db.query(text, r=ref, a=act)


@pytest.fixture(scope="module")
def elements():
    rows = [
        (name, at.tolist(), float(REF[name][tuple(at)]), float(ACT[name][tuple(at)]))
        for name in REF
        for at in np.argwhere(REF[name] != ACT[name])
    ]
    oracle = duckdb.connect()
    oracle.execute("create table pairs (name text, index int[], ref_value double, act_value double)")
    oracle.executemany("insert into pairs values (?, ?, ?, ?)", rows)
    oracle.execute("create view elements as select *, abs(act_value - ref_value) as abs_err from pairs")
    return oracle


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
@pytest.mark.parametrize("test", ["true", "ref_value > 0 and name != 'c'", "abs_err > 2.5"])
@pytest.mark.parametrize(
    "order",
    ["abs_err desc", "abs_err", "name desc, index desc", "index, name", "name", "act_value / ref_value"],
)
def test_worst_sorts_every_element(elements, test, order, kernel):
    expected = elements.execute(f"from elements where {test} order by {order}, abs_err desc").fetchall()
    for clause, count in (("", 10), ("limit 3", 3)):
        result = query(f"worst $r $a having {test} order by {order} {clause}", kernel=kernel)
        assert [tuple(row.values()) for row in result] == expected[:count]
        assert result.summary["complete"] == (len(expected) <= count)


@pytest.mark.parametrize("test", ["true", "abs_err > 1 and name != 'c'", "abs_err > 99"])
def test_worst_groups_every_element(elements, test):
    columns = "name, count() as n, min(abs_err), max(ref_value)"
    clauses = f"where {test} group by name having n > 3 order by n desc, name limit 2"
    expected = elements.execute(f"select {columns} from elements {clauses}").fetchall()
    assert [tuple(row.values()) for row in query(f"worst $r $a {clauses} select {columns}")] == expected


def test_worst_refuses_groups_that_it_cannot_count():
    sides = {"w": np.zeros(100_001)}, {"w": np.arange(1.0, 100_002)}
    with pytest.raises(tql.TensorQLError, match="100,001 differ") as caught:
        list(query("worst $r $a select count()", *sides))
    assert query(caught.value.hints[0].removeprefix("try: "), *sides).rows[0]["n_diff"] == 100_001
    assert query("worst $r $a where abs_err > 99990 select count()", *sides).rows == [{"count": 11}]


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
@pytest.mark.parametrize("order", ["abs_err desc", "abs_err", "act_value"])
def test_a_nan_sorts_first_in_worst(order, kernel):
    act = {"w": np.array([*[np.inf] * 20, *range(1, 20), *[np.nan] * 5])}
    result = query(f"worst $r $a order by {order} limit 1", {"w": np.zeros(44)}, act, kernel)
    assert result.rows[0]["index"] == [39]


@pytest.mark.parametrize(
    ("statement", "column"),
    [("heatmap $r $a", "max_abs"), ("hist $r $a", "hi"), ("hist $a", "count"), ("peek $r $a 'b'", "abs_err")],
)
@pytest.mark.parametrize("limit", [0, 1, 30])
def test_limit_keeps_the_first_rows_that_having_and_order_by_leave(statement, column, limit):
    every = query(statement)
    assert every.summary["complete"]
    first = query(f"{statement} limit {limit}")
    assert first.rows == every.rows[:limit]
    assert first.summary["complete"] is False
    large = [row for row in every if row[column] > 0.5]
    assert query(f"{statement} having {column} > 0.5 limit {limit}").rows == large[:limit]
    expected = sorted(every, key=lambda row: -row[column])[:limit]
    assert query(f"{statement} order by {column} desc limit {limit}").rows == expected


def test_the_picture_is_that_of_the_row():
    act = REF | {"d": REF["d"] + 9, "b": REF["b"] + 1}
    result = query("heatmap $r $a order by max_abs desc limit 1", act=act)
    assert [line.split()[0] for line in str(result).splitlines() if line[:2] in ("a ", "b ", "c ", "d ")] == [
        "d"
    ]
    assert result.summary["complete"] is False
