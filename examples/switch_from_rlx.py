"""The parity check of rlx-torch-import: feed a port the reference's inputs, and judge its flat outputs."""

import json
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from tensorql.compat import parity_report, reference_inputs

rng = np.random.default_rng(0)
weight, x = rng.standard_normal((16, 4), np.float32), rng.standard_normal((2, 16), np.float32)


def ported_model(x):
    return [np.tanh(x @ weight.astype(np.float16)).ravel()]


with TemporaryDirectory() as folder:
    reference = f"{folder}/reference.safetensors"
    save_file({"in::x": x, "out::0": np.tanh(x @ weight)}, reference)
    outputs = ported_model(**reference_inputs(reference))
    print(json.dumps(parity_report(outputs, reference), indent=2))
