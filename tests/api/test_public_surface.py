"""What programs may rely on. Add to these lists freely; never remove from them."""

import inspect
import json

import numpy as np
import pytest
from support.commands import tensorql

import tensorql as tql
from tensorql.plugin import conformance

SIGNATURES = {
    "connect": "(store=None, *, scheduler=None, workers=None, memory=None)",
    "diff": "(ref, act, *, where=None, allow=None, expect=None, **options)",
    "why": "(ref, act, *, where=None, allow=None, expect=None, **options)",
    "impact": (
        "(model, weights, args=(), kwargs=None, *, batches=None, text=None, loss=None, budget=None, "
        "recipe=None, into=None, trust_remote_code=False)"
    ),
    "invariance": (
        "(model, input_ids=None, *, text=None, checks=None, precision=None, into=None, "
        "trust_remote_code=False)"
    ),
    "locate": (
        "(reference, port, args=(), kwargs=None, *, ops=False, grads=False, store=None, into=None, "
        "precision=None, include=None, exclude=None, text=None, runtime=None, trust_remote_code=False)"
    ),
    "assert_close": "(actual, expected, *, expect=None, **options)",
    "Connection.query": "(self, text, /, **parameters)",
    "Connection.execute": "(self, text, /, **parameters)",
    "Connection.ingest": "(self, source, name, *, replace=False, codec=None)",
    "Connection.capture": (
        "(self, model, name, *, include=None, exclude=None, grads=False, cache=False, replace=False, "
        "codec=None, ops=False, replay=None, optimizer=None, first_step=0, eager=False)"
    ),
    "Connection.capture_onnx": "(self, model, name, inputs, replay=None, *, replace=False)",
    "Connection.capture_jax": "(self, function, name, /, *args, replay=None, replace=False, **kwargs)",
    "Connection.writer": "(self, name, *, replace=False, codec=None, replay=None)",
    "compat.compare_models": "(model1, model2, verbose=True)",
    "compat.parity_report": "(outputs, reference, cosine_threshold=0.999, max_abs_threshold=0.01)",
    "compat.reference_inputs": "(reference)",
    "compat.mindspore.watchpoint_records": "(result)",
    "compat.mindspore.tensor_record": "(tensor)",
}
CATALOG = (
    "name dtype shape ndim numel nbytes seq kind layer pattern "
    "run step rank graph op node slot storage problem"
)
COLUMNS = {
    "list s": "name dtype shape numel nbytes",
    "stats s": "name dtype shape min max mean std n_nan n_inf zero_pct",
    "stats s select *": f"{CATALOG} min max mean std abs_mean absmax l2 range n_nan n_inf n_posinf "
    "n_neginf n_zero n_neg n_pos zero_pct digest",
    "diff s s": "name status dtype shape max_abs mean_abs rmse rel_l2 cosine",
    "diff s s group by ()": "count status max_abs mean_abs rmse rel_l2 cosine max(rel_l2)",
    "diff s s select *": f"{CATALOG} status max_abs mean_abs rmse bias rel_err max_rel rel_l2 sqnr "
    "rel_rms nmse psnr cosine pearson update_ratio max_ulp n_compared n_masked n_diff n_mismatch "
    "mismatch_pct n_nonfinite bitwise worst_index ref_value act_value excess born",
    "why s s": "name status cause detail fix residual exception",
    "worst s s": "name index ref_value act_value abs_err",
    "hist s": "name lo hi count",
    "heatmap s s": "name row col max_abs",
    "peek s 'w'": "name index value",
    "watch s for has_nan": "name step rank graph slot watchpoint_id condition parameter value hit "
    "actual_value error_code",
    "show snapshots": "name tensors nbytes codec created source",
    "show metrics": "name statement description",
    "show formats": "name extra description",
    "show settings": "name value description",
    "explain list s": "plan",
}
SUMMARIES = {
    "diff s s": "selected equal close differs nonfinite unchecked shape missing extra first "
    "order verdict origins replayed reason complete values_differ unread",
    "stats s": "selected complete values_differ unread",
    "explain stats s": "tasks workers bytes_to_read bytes_skipped memory",
}


def public(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def printed(statement):
    tql.connect().ingest({"w": np.ones(2)}, "s")
    return json.loads(tensorql("--format", "json", "-c", statement)[1])


def test_names():
    assert (
        " ".join(tql.__all__)
        == "Connection Result TensorQLError __version__ assert_close connect diff impact invariance "
        "locate why"
    )
    assert all(hasattr(tql, name) for name in tql.__all__)
    assert public(tql.Connection) == "capture capture_jax capture_onnx close execute ingest query writer"
    assert (
        public(tql.Result)
        == "columns explain label passed rows statement summary to_arrow to_dask to_pandas to_polars warnings"
    )
    assert " ".join(tql.compat.__all__) == "compare_models mindspore parity_report reference_inputs"
    assert " ".join(tql.plugin.__all__) == (
        "Blob ByteTensor Candidate DType Format Location Snapshot Tensor Undecodable dtype_named"
    )
    assert " ".join(conformance.__all__) == "CHECKS Sample check_place"
    db = tql.connect()
    with db.writer("s") as writer:
        assert public(writer) == "add tap"
        writer.add("w", np.ones(2))
    assert public(db["s"]["w"]) == "dtype name ndim shape size to_dask"


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    function = tql
    for part in path.split("."):
        function = getattr(function, part)
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[path]


@pytest.mark.parametrize("statement", COLUMNS)
def test_json_columns(statement):
    answer = printed(statement)
    assert list(answer) == ["statement", "columns", "rows", "summary", "passed", "label", "warnings"]
    assert (answer["statement"], answer["columns"]) == (statement.split()[0], COLUMNS[statement].split())


@pytest.mark.parametrize("statement", SUMMARIES)
def test_json_summaries(statement):
    assert list(printed(statement)["summary"]) == [*SUMMARIES[statement].split(), "bytes_read", "seconds"]


def test_the_pytest_fixture():
    from tensorql.regression.fixture import TensorRegression

    assert public(TensorRegression) == "check"
    parameters = inspect.signature(TensorRegression.check).parameters
    assert " ".join(parameters) == "self actual name expect against compact options"
