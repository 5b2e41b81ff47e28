"""Kernels are the compiled forms of the aggregations. Each describes the work on one `Segment`.

A kernel is compiled for the types, the mask and the options at hand. It refuses a segment that it cannot do
exactly, such as one that holds NaN, and numpy then does that segment.
"""
