"""Final gradients and optimiser state, in one process and in real distributed jobs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorql as tql

torch = pytest.importorskip("torch")


def trained(name, n_parts=1, first_step=0):
    torch.manual_seed(0)
    model, seen = torch.nn.Sequential(torch.nn.Linear(4, 3)), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    with tql.connect().capture(model, name, grads="final", optimizer=optimizer, first_step=first_step):
        for batch in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            for part in batch.chunk(n_parts):
                (model(part).square().mean() / n_parts).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            seen.append(model[0].weight.grad.clone())
            optimizer.step()
    return seen, optimizer.state[model[0].weight], model


def test_final_gradients_and_state_are_what_the_optimiser_had():
    gradients, state, model = trained("run", first_step=10)
    db = tql.connect()
    for step, gradient in enumerate(gradients, 10):
        np.testing.assert_array_equal(db[f"run[step={step}]"]["0.weight:grad"], gradient)
    last = db["run[step=12]"]
    for key, value in state.items():
        np.testing.assert_array_equal(last[f"0.weight:{key}"], value)
    np.testing.assert_array_equal(last["0.weight"], model[0].weight.detach())
    assert last["optimizer.0:lr"][()] == 0.5


def test_accumulation_lines_up_with_whole_batches():
    trained("whole")
    trained("parts", n_parts=4)
    result = tql.connect().query("diff whole parts where kind = 'grad' expect rel_l2 < 1e-4")
    assert result.passed and result.summary["selected"] == 6


def test_gradients_that_no_update_takes_are_read_at_the_end():
    model, db = torch.nn.Linear(2, 1), tql.connect()
    with db.capture(model, "run", grads="final", include="*:grad"):
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
    assert np.asarray(db["run"]["weight:grad"]).tolist() == [[3, 3]]
    model.zero_grad()
    with pytest.warns(UserWarning, match="recorded nothing"), db.capture(model, "idle", grads="final"):
        model(torch.ones(2))
    with pytest.raises(tql.TensorQLError, match="'final', not 'last'"), db.capture(model, "x", grads="last"):
        pass


@pytest.mark.heavy
def test_two_real_processes_match_one():
    job = [sys.executable, Path(__file__).with_name("distributed_job.py")]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*job, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(280) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    db = tql.connect()
    for run, chosen, n_tensors in [
        ("ddp", "kind in ('grad', 'buffer', 'param')", 12),
        ("fsdp", "kind in ('grad', 'buffer', 'param')", 12),
        ("flat", "kind = 'grad'", 4),
        ("tp", "kind != 'constant' and name != '1'", 16),
    ]:
        result = db.query(f"diff single `{run}-{{rank}}` where {chosen} expect rel_l2 < 1e-5")
        assert result.passed and result.summary["selected"] == 2 * 2 * n_tensors, str(result)
    rows = db.query("why single[step=0] `summed-0`[step=0] where kind = 'grad'").rows
    assert [row["cause"] for row in rows] == ["scaled"] * 4
    assert all("2" in row["detail"] and row["residual"] < 1e-5 for row in rows)
