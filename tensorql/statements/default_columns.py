"""The columns of `stats` and `diff` without `select`, and under `select *`."""

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.language import ast as n
from tensorql.planner.clauses import Presentation, names
from tensorql.planner.comparison import Comparison

EVERY_CATALOG_COLUMN = tuple(name for name in CATALOG_COLUMNS if name != "prefix")
_OF_DIFF = ("max_abs", "mean_abs", "rmse", "rel_l2", "cosine")
_OF_STATS = ("min", "max", "mean", "std", "n_nan", "n_inf", "zero_pct")
_OF_ONE_TENSOR = ("worst_index", "ref_value", "act_value", "digest")


def plain_metrics(comparison: Comparison, grouped: bool = False) -> list[str]:
    metrics = STATS_METRICS if comparison.join.one_sided else DIFF_METRICS
    left_out = _OF_ONE_TENSOR if grouped else ("digest",) if comparison.per_axis else ()
    return [name for name, metric in metrics.items() if metric.plain and name not in left_out]


def presentation_of(clauses: n.Clauses, comparison: Comparison, against: bool) -> Presentation:
    is_diff, keys = not comparison.join.one_sided, Presentation.bind(clauses, (), ()).clauses.group_by
    status, index, ratio = (
        ["status"] * is_diff,
        ["index"] * bool(comparison.per_axis),
        ["error_ratio"] * against,
    )
    metrics = [*(_OF_DIFF if is_diff else _OF_STATS), *ratio]
    every = [*plain_metrics(comparison, keys is not None), *ratio]
    if keys is None:
        default = names("name", *comparison.join.coordinates, *index, *status, "dtype", "shape", *metrics)
        return Presentation.bind(clauses, default, names(*EVERY_CATALOG_COLUMN, *index, *status, *every))
    worst = [n.Call("max", (n.Name("rel_l2"),))] * is_diff
    lead = [*keys, *names("count", *status)]
    return Presentation.bind(clauses, [*lead, *names(*metrics), *worst], [*lead, *names(*every), *worst])
