"""Other tools call a column or a function by other names, which the hint of an error translates."""

from __future__ import annotations

from collections.abc import Collection

from tensorql.language import ast
from tensorql.language.unparse import unparse

_OTHER_NAMES = {
    "name": "key tensor tensor_name param parameter",
    "dtype": "type data_type",
    "numel": "size n_elements elements params n_params",
    "nbytes": "bytes memory",
    "ndim": "dim dims",
    "step": "epoch iteration iter",
    "rel_l2": "error err diff distance rel_error relative_error rel_diff",
    "max_abs": "max_diff maxdiff max_error max_err max_abs_diff max_abs_err abs_diff abs_err linf",
    "mean_abs": "mae mean_diff mean_error mean_abs_diff",
    "cosine": "cos cos_sim cosine_similarity similarity",
    "pearson": "corr correlation",
    "sqnr": "snr",
    "kl": "kld kl_div kl_divergence",
    "rmse * rmse": "mse",
    "std": "stddev stdev sd sigma",
    "std * std": "var variance",
    "mean": "avg average",
    "l2": "norm l2_norm",
    "absmax": "max_abs amax",
    "quantile(0.5)": "median",
    "quantile(0.99)": "p99",
    "n_nan": "nan_count nans has_nan isnan",
    "n_inf": "inf_count infs has_inf isinf",
    "zero_pct": "sparsity",
}
_INFIX = {
    "contains": "{} contains {}",
    "starts_with": "prefix = {1}",
    "startswith": "prefix = {1}",
    "regexp_matches": "{} matches {}",
    "matches": "{} matches {}",
    "like": "{} like {}",
    "coalesce": "case when {0} is null then {1} else {0} end",
    "ifnull": "case when {0} is null then {1} else {0} end",
    "greatest": "case when {0} > {1} then {0} else {1} end",
    "least": "case when {0} < {1} then {0} else {1} end",
}


def synonym_hints(node: ast.Name | ast.Call, known: Collection[str]) -> list[str]:
    if isinstance(node, ast.Call):
        if node.function in _INFIX and len(node.arguments) == 2:
            return [f"write {_INFIX[node.function].format(*map(unparse, node.arguments))}"]
        if node.function == "log" and len(node.arguments) == 1:
            return [f"write log10({unparse(node.arguments[0])}) or ln({unparse(node.arguments[0])})"]
        return []
    for ours, theirs in _OTHER_NAMES.items():
        if node.name.lower() in theirs.split():
            column = ours.replace("(", " ").split()[0]
            if column in known:
                return [f"write {ours}"]
            if f"act_{column}" in known:
                sided = [ours.replace(column, side + column) for side in ("ref_", "act_")]
                return [f"write {' or '.join(sided)}"]
    return []
