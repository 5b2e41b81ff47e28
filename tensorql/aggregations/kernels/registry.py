"""Each kernel has a name, by which an aggregation asks for it."""

from collections.abc import Callable

from tensorql.aggregations.kernels import differences, maxima, moments, rows, tallies, topk

KERNELS: dict[str, Callable[..., None]] = {
    "differences": differences.differences,
    "details": differences.details,
    "max_error": maxima.max_error,
    "max_relative": maxima.max_relative,
    "max_ulp": maxima.max_ulp,
    "bytes_differ": maxima.bytes_differ,
    "grid": maxima.grid,
    "summary": moments.summary,
    "in_range": moments.in_range,
    "fourth_moments": moments.fourth_moments,
    "covariance": moments.covariance,
    "row_errors": rows.row_errors,
    "argmaxes": rows.argmaxes,
    "divergence": rows.divergence,
    "top_errors": topk.top_errors,
    "bins": tallies.bins,
    "sketch": tallies.sketch,
}
