"""These means and spreads survive a large mean with a small spread.

A mean is held as `shift + offset`, never added up, so that its low digits are not lost.
"""

from tensorql.aggregations.batch import Segments, without
from tensorql.core.dtypes import Array


def centre(
    values: Array, remainder: Array | None, left_out: Array | None, segments: Segments
) -> tuple[Array, Array, Array]:
    """Return each segment's shift and offset, and each element's distance from its segment's mean."""
    shift = values[segments.starts if left_out is None else segments.first(~left_out)]
    shifted = values - segments.spread(shift)
    shifted = without(shifted if remainder is None else shifted + remainder, left_out)
    offset = segments.sum(shifted) / (segments.lengths - segments.count(left_out)).clip(min=1)
    return shift, offset, without(shifted - segments.spread(offset), left_out)


def merge_centres(count: Array, shift: Array, offset: Array, groups: Segments) -> tuple[Array, Array, Array]:
    """Return each group's shift and offset by Chan's formula, and each member's distance from its group's
    mean.
    """
    common_shift = shift[groups.first(count > 0)]
    means = without((shift - groups.spread(common_shift)) + offset, count == 0)
    common_offset = groups.sum(count * means) / groups.sum(count).clip(min=1)
    return common_shift, common_offset, means - groups.spread(common_offset)
