"""What people run instead of TensorQL: python peers.py FUNCTION REF ACT

The loops compute the default columns of `diff`, and look for the mismatch behind `status`. All but
`compiled_float32` sum in float64.
"""

import os
import sys
from contextlib import suppress
from functools import cache

BLOCK = 256 * 1024
ATOL, RTOL = 1e-5, 1.6e-2


def tensors(ref, act, framework):
    from safetensors import safe_open

    with safe_open(ref, framework) as first, safe_open(act, framework) as second:
        for name in first.keys():  # noqa: SIM118
            yield name, first.get_tensor(name).reshape(-1), second.get_tensor(name).reshape(-1)


def partial(r, a):
    d = a - r
    error = abs(d)
    sums = (error.sum(), d @ d, r @ r, a @ a, r @ a, (error > ATOL + RTOL * abs(r)).any())
    return float(error.max()), *map(float, sums)


def report(name, n, partials):
    largest, *columns = zip(*partials)
    total, dd, rr, aa, ra, mismatches = map(sum, columns)
    print(
        name,
        mismatches > 0,
        max(largest),
        total / n,
        (dd / n) ** 0.5,
        (dd / rr) ** 0.5,
        ra / (rr * aa) ** 0.5,
    )


def torch_per_tensor(ref, act):
    for name, r, a in tensors(ref, act, "pt"):
        report(name, len(r), [partial(r.double(), a.double())])


def torch_in_blocks(ref, act):
    """Tuned: its buffers are reused, since fresh ones cost more in page faults than the arithmetic does."""
    import torch

    buffers = torch.empty(3, BLOCK, dtype=torch.float64)
    for name, whole_r, whole_a in tensors(ref, act, "pt"):
        partials, mismatched = [], False
        for x, y in zip(whole_r.split(BLOCK), whole_a.split(BLOCK)):
            r, a, error = buffers[:, : len(x)]
            torch.sub(a.copy_(y), r.copy_(x), out=error).abs_()
            mismatched = mismatched or bool((error > ATOL + RTOL * r.abs()).any())
            sums = (error.max(), error.sum(), error @ error, r @ r, a @ a, r @ a, mismatched)
            partials.append([float(value) for value in sums])
        report(name, len(whole_r), partials)


@cache
def fused_pass(sum_type):
    """One pass over both sides, with no temporaries. It needs a C++ compiler."""
    import torch

    def sums(x, y):
        r, a = x.to(sum_type), y.to(sum_type)
        error = (a - r).abs()
        products = ((error * error).sum(), (r * r).sum(), (a * a).sum(), (r * a).sum())
        return error.amax(), error.sum(), *products, (error - RTOL * r.abs()).amax() > ATOL

    return torch.compile(sums, dynamic=False)


def torch_compiled(ref, act, sum_type):
    import torch

    for name, r, a in tensors(ref, act, "pt"):
        report(name, len(r), [[float(value) for value in fused_pass(getattr(torch, sum_type))(r, a)]])


def compiled_float32(ref, act):
    torch_compiled(ref, act, "float32")


def compiled_float64(ref, act):
    torch_compiled(ref, act, "float64")


def torch_assert_close(ref, act):
    import torch

    for _, r, a in tensors(ref, act, "pt"):
        with suppress(AssertionError):
            torch.testing.assert_close(a, r)


def numpy_loop(ref, act):
    with open(ref, "rb") as file:
        if b"BF16" in file.read(1000):
            import ml_dtypes  # noqa: F401
    for name, r, a in tensors(ref, act, "np"):
        report(name, len(r), [partial(r.astype(float), a.astype(float))])


def polygraphy(ref, act):
    """Its default comparison, from float32 arrays in memory, which spares it its JSON files."""
    import ml_dtypes  # noqa: F401
    from polygraphy.comparator import Comparator, IterationResult, RunResults
    from safetensors.numpy import load_file

    results = RunResults()
    for path in (ref, act):
        outputs = {name: values.astype("float32") for name, values in load_file(path).items()}
        results.append((path, [IterationResult(outputs, runner_name=path)]))
    Comparator.compare_accuracy(results)


def read_floor(*paths):
    """Read the bytes and do nothing: a thread a core, each with one small buffer that stays in its cache."""
    from concurrent.futures import ThreadPoolExecutor

    span = 128 * BLOCK

    def read(start):
        buffer = bytearray(BLOCK)
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                for offset in range(start, start + span, BLOCK):
                    os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(read, range(0, max(map(os.path.getsize, paths)), span)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
