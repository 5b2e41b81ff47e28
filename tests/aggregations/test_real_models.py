import ml_dtypes  # noqa: F401  Lets safetensors hand bfloat16 to numpy.
import numpy as np
import pytest
from safetensors import safe_open
from support import exact

import tensorql as tql


@pytest.mark.models
def test_a_fine_tuned_model_against_its_base_agrees_with_float64_numpy():
    hub = pytest.importorskip("huggingface_hub")
    paths = [
        hub.hf_hub_download(f"HuggingFaceTB/SmolLM2-135M{end}", "model.safetensors")
        for end in ("", "-Instruct")
    ]
    expected = {}
    with safe_open(paths[0], "np") as base, safe_open(paths[1], "np") as tuned:
        for name in base.keys():  # noqa: SIM118
            r, a = (file.get_tensor(name).astype(np.float64).reshape(-1) for file in (base, tuned))
            d = a - r
            expected[name] = {
                "max_abs": np.abs(d).max(),
                "mean_abs": np.abs(d).mean(),
                "bias": d.mean(),
                "rmse": np.sqrt(d @ d / d.size),
                "rel_l2": np.sqrt(d @ d / (r @ r)),
                "cosine": r @ a / np.sqrt((r @ r) * (a @ a)),
                "pearson": np.corrcoef(r, a)[0, 1],
                "ref_std": r.std(ddof=1),
                "n_diff": np.count_nonzero(d),
            }
    db = tql.connect()
    db.execute("ingest $base as base; ingest $tuned as tuned", base=paths[0], tuned=paths[1])
    for ref, act in (paths, ("base", "tuned")):
        rows = db.query(f"diff $ref $act select name, {', '.join(expected[name])}", ref=ref, act=act).rows
        assert len(rows) == len(expected) == 272
        wrong = [exact.disagreements(row, expected[row["name"]], in_float32=True) for row in rows]
        assert not any(wrong)
