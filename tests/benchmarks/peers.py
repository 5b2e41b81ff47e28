"""What people run instead of TensorQL: python peers.py FUNCTION REF ACT

The loops compute the default columns of `diff` in float64, and look for the mismatch behind `status`.
"""

import os
import sys
import time
from contextlib import suppress

BLOCK = 256 * 1024
ATOL, RTOL = 1e-5, 1.6e-2
SCANS = {
    "scan": "",
    "scan, all close": "with atol=1e-5, rtol=1e9",
    "scan with counts": "having n_mismatch > 0",
}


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


def scan_against_floor(ref, act, rounds):
    """Prints median seconds, in a process that has started up: of the read floor, then of each of `SCANS`."""
    import statistics

    import tensorql as tql

    def seconds(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def scan(clauses):
        return lambda: tql.connect().execute(f"diff $ref $act {clauses}", ref=ref, act=act)

    works = [lambda: read_floor(ref, act), *map(scan, SCANS.values())]
    runs = [[seconds(work) for work in works] for _ in range(int(rounds) + 1)]
    print(*map(statistics.median, zip(*runs[1:])))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
