"""The `{uid: array}` results of a hipDNN graph run, checked as each of its two validators would."""

import numpy as np

import tensorql as tql

rng = np.random.default_rng(0)
a, b = (rng.standard_normal((32, 32)).astype(np.float16) for _ in range(2))
reference = {3: a.astype(np.float32) @ b.astype(np.float32)}
produced = {3: a @ b}

# Both validators refuse an infinity even where the two sides agree on it.
tql.assert_close(produced, reference, atol=1e-2, rtol=1e-2, expect="n_mismatch = 0 and ref_n_inf = 0")
tql.assert_close(produced, reference, expect="rel_rms <= 1e-2 and ref_n_inf = 0")
print("both validators pass at the tolerance of float16")

try:
    tql.assert_close(produced, reference, expect="rel_rms <= 1e-5 and ref_n_inf = 0")
except AssertionError as failure:
    print(f"at the tolerance of float32: {failure}")
