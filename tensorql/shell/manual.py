"""This is what `help` says of each statement and clause.

The examples use snapshots called `ref` and `act`.
"""

from __future__ import annotations

from tensorql.core.records import dataclass


@dataclass(frozen=True)
class HelpEntry:
    syntax: str
    description: str
    examples: tuple[str, ...]
    more: str = ""


STATEMENTS = {
    "diff": HelpEntry(
        "diff REF ACT [against GOOD]",
        "compare, one row per tensor",
        (
            "diff 'ref.safetensors' 'act.safetensors'",
            "diff ref act having max_abs > 1e-3 order by rel_l2 desc limit 5",
            "diff ref act allow missing having born limit 1",
            "diff ref act group by pattern",
        ),
        "'against' names a run known to be good, as the noise floor for error_ratio. 'diff RUN across step' "
        "compares each step with the one before, and 'across rank' each rank with the lowest.",
    ),
    "why": HelpEntry(
        "why REF ACT [against GOOD]",
        "name the cause of each difference, and its fix",
        ("why ref act", "why ref act where prefix = 'slat'"),
        "It shows the exceptions, which are the likely bugs, then the conventions of each name pattern, then "
        "the view that undoes those. 'against' names a noise floor, and base='SNAP' the model that both "
        "sides come from. A cause is named only once it is verified on the whole tensor. See 'help causes'.",
    ),
    "worst": HelpEntry(
        "worst REF ACT", "the elements with the largest error", ("worst ref act", "worst ref act limit 3")
    ),
    "hist": HelpEntry(
        "hist SNAP [ACT]",
        "distribution of values, or of errors",
        ("hist ref where name like '*fc1.weight'", "hist ref act where name like '*fc1.weight'"),
    ),
    "heatmap": HelpEntry(
        "heatmap REF ACT",
        "where in a tensor the error lies",
        ("heatmap ref act where name like '*.1.mlp.fc1.weight'",),
    ),
    "peek": HelpEntry(
        "peek SNAP [ACT] 'name'[SLICE]",
        "print values, reading only those",
        (
            "peek act 'slat.blocks.1.mlp.fc1.weight'[0, :8]",
            "peek ref act 'slat.blocks.1.mlp.fc1.weight'[17, :8]",
        ),
    ),
    "stats": HelpEntry(
        "stats SNAP", "statistics, one row per tensor", ("stats ref", "stats act expect n_nan + n_inf = 0")
    ),
    "list": HelpEntry("list SNAP", "names, dtypes and shapes", ("list ref", "list ref where ndim = 2")),
    "watch": HelpEntry(
        "watch SNAP for COND, ...",
        "debugger watchpoints",
        ("watch act for has_nan, max_gt(param=1)",),
        "See 'help watchpoints'.",
    ),
    "ingest": HelpEntry(
        "ingest SNAP as NAME [replace]",
        "copy into the store",
        ("ingest 'ref.safetensors' as base replace",),
        "Files can be queried in place. Once ingested, their statistics and identical blocks cost no reads.",
    ),
    "let": HelpEntry(
        "let NAME = SNAP or STATEMENT",
        "name a path, a view or a result",
        (
            "let port = 'act.safetensors'",
            "let encoder = ref | keep 'encoder.*'",
            "let bad = diff ref act having rel_l2 > 1e-3",
        ),
        "A snapshot is opened anew on each use. A result is made now, and kept. See 'help from'.",
    ),
    "from": HelpEntry(
        "[select ...] from RESULT",
        "query the rows of a statement again",
        (
            "let bad = diff ref act having rel_l2 > 1e-3; from bad group by layer",
            "from (diff ref act order by rel_l2 desc limit 5) group by pattern",
            "select name, sqnr from diff ref act where rel_l2 > 0.05",
            "stats act where name in (diff ref act having status = 'differs')",
        ),
        "A result is a name from 'let', or a statement in parentheses. Broken rows stay broken.",
    ),
    "plot": HelpEntry(
        "plot STATEMENT",
        "draw its metrics over steps or groups",
        ("plot diff ref act group by layer", "plot stats act select name, absmax"),
        "Steps run along x if there are any, with a line for each run or other group. 'select' picks the "
        "metrics, and 'into' a .png, .svg or .html file draws the same chart there.",
    ),
    "export": HelpEntry(
        "export SNAP to 'path'",
        "write safetensors, npz, zarr or a dump",
        ("export ref to 'encoder.npz' where prefix = 'encoder'",),
    ),
    "explain": HelpEntry(
        "explain [analyze] STATEMENT", "the plan, and what it would read", ("explain diff ref act",)
    ),
    "show": HelpEntry(
        "show WHAT", "snapshots, metrics, formats or settings", ("show snapshots", "show formats")
    ),
    "set": HelpEntry("set KEY = VALUE", "change a setting", ("set workers = 1",), "See 'help settings'."),
    "verify": HelpEntry("verify NAME", "check every stored block", ("verify ref",)),
    "drop": HelpEntry("drop NAME", "remove from the store", ("ingest ref as spare replace; drop spare",)),
    "vacuum": HelpEntry("vacuum", "remove values that no snapshot uses", ("vacuum",)),
}

CLAUSES = {
    "where": HelpEntry(
        "where COND",
        "pick tensors",
        ("diff ref act where prefix = 'slat' and ndim = 2", "list ref where name matches 'fc[12]'"),
        "Testing what 'help columns' lists saves reads. Text has contains, like (with * and ?) and matches.",
    ),
    "with": HelpEntry(
        "with KEY=VALUE, ...",
        "tolerances and other options",
        ("diff ref act with atol=1e-3, rtol=1e-2",),
        "A gate compares settings as well as tensors; strict=true adds provenance and unread documents. "
        "See 'help options'.",
    ),
    "allow": HelpEntry(
        "allow STATUS [like 'PATTERN']",
        "accept missing, extra, shape or value rows",
        ("diff ref act allow extra, missing like 'optim.*'",),
        "'allow value' accepts a setting that differs, such as a config key. Otherwise that fails a gate.",
    ),
    "per": HelpEntry(
        "per axis N, ...",
        "one row per index along those axes",
        ("diff ref act where name like '*fc1.weight' per axis 0 having n_diff > 0 limit 5",),
    ),
    "group": HelpEntry(
        "group by EXPR, ...", "pool tensors", ("diff ref act group by layer", "stats ref group by ()")
    ),
    "expect": HelpEntry(
        "expect COND",
        "make the statement a gate",
        ("diff ref act expect rel_l2 <= 1e-3",),
        "It shows the rows that fail. A broken row always fails, and so does comparing nothing, "
        "a setting that differs, or a condition that is null or unknown.",
    ),
    "label": HelpEntry("label 'text'", "name it in reports", ("diff ref act expect bitwise label 'exact'",)),
    "having": HelpEntry(
        "having COND",
        "pick rows by their metrics",
        ("diff ref act having cosine < 0.999",),
        "A broken row counts as the worst possible value, and one whose metric is unknown is kept. "
        "See 'help metrics'.",
    ),
    "order": HelpEntry("order by EXPR [desc], ...", "sort", ("diff ref act order by rel_l2 desc limit 3",)),
    "limit": HelpEntry("limit N", "keep the first rows", ("diff ref act having n_mismatch > 0 limit 1",)),
    "select": HelpEntry(
        "select EXPR [as NAME], ...", "pick columns", ("diff ref act select name, sqnr, worst_index",)
    ),
    "into": HelpEntry(
        "into 'path'",
        "write a report or a picture",
        ("diff ref act into 'report.html'",),
        "The extension picks the format: .html .md .json .csv .xml .parquet .png .svg.",
    ),
}

VIEWS = HelpEntry(
    "(SNAP | STEP | STEP ...)",
    "align a snapshot without copying it",
    (
        "list (ref | keep 'slat.*' | rename 'slat.*' to '*')",
        "list (ref | map '*.fc1.weight' to transpose(x))",
    ),
    "Steps: rename PATTERN to TEMPLATE, rename PATTERN by node, keep PATTERN, skip PATTERN, map PATTERN to "
    "EXPR, derive TEMPLATE from EXPR, gather PATTERN axis N, split PATTERN into T1, T2 [sizes [A, B]] "
    "[groups N] axis N, unstack PATTERN to TEMPLATE axis N, stack PATTERN to TEMPLATE axis N, sort PATTERN "
    "by PATTERN, dequantize, merge 'ADAPTER', which adds a PEFT LoRA adapter to the weights. "
    "In a pattern, * captures any text and {n} text without dots. "
    "diff ref['a'] act['b'] pairs two tensors whatever their names. See 'help functions'.",
)

OTHER_TOPICS = {
    "across": HelpEntry(
        "diff SNAP across step|rank|run",
        "compare a series with itself",
        ("diff ref, act across run",),
        "Each step is compared with the one before, and each rank or run with the first. A row has the later "
        "value, and ref_step the earlier. See 'help series'.",
    ),
    "against": HelpEntry(
        "diff REF ACT against GOOD",
        "use a run that is known to be good as the noise floor",
        ("diff ref act against ref order by error_ratio desc limit 3",),
    ),
    "series": HelpEntry(
        "'ckpt-{step}.pt', `ddp-{rank}`, 'runs/{run}/model.pt' or a, b, c",
        "several files or stored snapshots as one, with coordinates",
        ("diff ref ref, act group by run", "list (ref, act)[run='act']"),
        "A reference without a coordinate is compared with each of its values. SNAP[step=3] pins one.",
    ),
    "expressions": HelpEntry(
        "+ - * / %, = != < <= > >=, in, between, is null, and, or, not, case",
        "what conditions and columns are made of",
        (
            "diff ref act where layer % 2 = 1 and name contains 'fc1'",
            "diff ref act select round(median(rel_l2), 4), count()",
        ),
        "Text has contains, like (with * and ?) and matches. The functions are abs, sqrt, exp, ln, log2, "
        "log10, floor, ceil and round. Over a group's rows run count, min, max, avg, median and sum.",
    ),
}

STATUS_MEANINGS = {
    "missing": "only in the reference",
    "extra": "only in the actual",
    "shape": "the shapes differ",
    "unchecked": "no value could be compared",
    "nonfinite": "a NaN or an infinity has no match",
    "differs": "beyond the tolerance",
    "close": "different, within the tolerance",
    "equal": "every value is equal",
}
