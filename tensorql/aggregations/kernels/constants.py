"""An aggregation and its kernel must agree on these numbers. Importing this does not load LLVM."""

from __future__ import annotations

TOTAL = -1
"""In place of a row number, this marks the totals of the rows that are whole."""
RECORDS_PER_SEGMENT = 3
"""A segment gives a record for its first row, one for its last, and one for the totals."""

LEAST_SQUARES = 2.0**-100
"""A sum of squares below this may have lost terms that float32 is too coarse for."""
BELOW_ROUNDING = 1 - 2.0**-12
"""A test in float32 with a limit this much lower lets nothing through that the exact test would catch."""
LARGEST_FACTOR = 2.0**100
"""It fits in float32, and such a test catches more with it than with any larger factor."""
ALIKE_ENERGY = 16
"""Within this ratio of the two sides' squares, their dot product follows from those and the difference's."""

KL_UNIT = 2.0**64
"""Logits reach float64's limits. In this unit, neither their differences nor a sum over rows overflows."""
SHIFT_ROUNDING = 2.0**-5
"""Rounding may shift a whole row by this much, and by this share of its largest logit besides."""

BUCKET_BITS = 6
"""A sketch cuts each binade into buckets by this many bits. A bucket's middle is within 0.8% of all of it."""
FIRST_KEY = (1023 - 360) << BUCKET_BITS
N_KEYS = 720 << BUCKET_BITS
"""The kernel's table has a key for each bucket between 2**-360 and 2**360."""

SKETCH_COPIES = 2
BIN_COPIES = 8
"""A table is kept in several copies, so that neighbours in one bin do not wait for each other's count."""

ENTRY = ("abs_err", "id", "element", "ref_value", "act_value")
"""The top-k kernel lists these fields of an element."""
