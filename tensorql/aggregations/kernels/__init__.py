"""The numba kernels, for types whose values all fit float32. Each fills one record of `out` per segment.

A record has the `FIELDS` of the kernel's aggregation. NaN in its first field asks numpy to redo the segment.

The loops vectorise because sums may be reassociated and maxima are taken on integer bits. Those bits also put
NaN and inf above every finite value, so one look at a maximum tells whether a segment holds any.
"""

from tensorql.aggregations.kernels import differences, histogram, maxima, moments

KERNELS = {
    "differences": differences.differences,
    "details": differences.details,
    "max_relative": maxima.max_relative,
    "max_ulp": maxima.max_ulp,
    "summary": moments.summary,
    "covariance": moments.covariance,
    "bins": histogram.bins,
}
