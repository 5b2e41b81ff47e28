"""`why` claims only what the data supports."""

import copy

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql
from support.why import causes, query, why

import tensorql as tql

BFLOAT16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layers(parts, count=4, shape=(16, 16)):
    names = [f"layers.{n}.{part}.weight" for n in range(count) for part in parts]
    return {name: normal(*shape, seed=at) for at, name in enumerate(names)}


def headline(result):
    return str(result).split("\n")[0]


@pytest.mark.parametrize("noise", [0, 0.03, 0.05, 0.2, 0.4])
def test_a_scale_is_found_under_noise(noise):
    w = normal(256, 256)
    [row] = tql.why({"w": w}, {"w": 2 * (w + np.float32(noise) * normal(256, 256, seed=1))}).rows
    assert row["cause"] == "scaled" and row["detail"].startswith("the actual is the reference times 2")


@pytest.mark.parametrize("cap", [7, 30, 42.5])
def test_any_soft_cap_is_found(cap):
    w = 20 * normal(64, 64).astype(float)
    [row] = tql.why({"w": w}, {"w": cap * np.tanh(w / cap)}).rows
    assert row["cause"] == "mapped" and f"{cap} * tanh(x / {cap})" in row["detail"]


@pytest.mark.parametrize("size", [100, 1000, 1e30])
def test_a_function_that_overflows_is_dropped(size):
    x = normal(64, 64) * np.float32(size)
    for act in (abs(x), x.clip(-size, size)):
        assert [row["cause"] for row in tql.why({"h": x}, {"h": act}).rows] == ["mapped"]


def test_weight_decay_is_no_scale():
    ref = layers("q", shape=(64, 64))
    act = {name: w * np.float32(0.99) + normal(64, 64, seed=99) / 50 for name, w in ref.items()}
    assert set(causes(why(ref, act)[0]).values()) == {"unknown"}


def test_a_norm_that_drifted_no_further_than_its_peers_has_no_cause():
    ref = {f"layers.{n}.norm": 1 + normal(512, seed=n) / 8 for n in range(8)}
    act = {name: w + normal(512, seed=20 + n) / 50 for n, (name, w) in enumerate(ref.items())}
    act["layers.3.norm"] = ref["layers.3.norm"] * np.float32(1.018) + normal(512, seed=9) / 100
    rows, _ = why(ref, act)
    assert set(causes(rows).values()) == {"unknown"} and not any(row["exception"] for row in rows.values())


def test_the_tensor_that_moved_most_in_a_fine_tune_is_an_outlier_and_a_lost_one_is_a_bug():
    ref = layers("qk", 6, (32, 32))
    act = {name: w + normal(32, 32, seed=50 + at) / 50 for at, (name, w) in enumerate(ref.items())}
    act["layers.0.q.weight"] = ref["layers.0.q.weight"] + normal(32, 32, seed=7) * np.float32(0.3)
    result = tql.why(ref, act)
    assert (result.summary["exceptions"], result.summary["outliers"]) == ([], ["layers.0.q.weight"])
    assert headline(result) == "12 tensors differ, of which 1 is an outlier."
    act["layers.4.k.weight"] = normal(32, 32, seed=8)
    assert tql.why(ref, act).summary["exceptions"] == ["layers.4.k.weight"]


@pytest.mark.models
def test_a_publishers_fine_tune_has_no_bug_and_no_cause():
    hub = pytest.importorskip("huggingface_hub")
    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    ref, act = (hub.hf_hub_download(name, "model.safetensors") for name in names)
    result = tql.why(ref, act, where="name like '%norm%'")
    assert (result.summary["exceptions"], result.summary["causes"]) == ([], {"unknown": 61})


def test_an_adapter_merged_at_half_strength_is_one_finding():
    base, ref, act = layers("qv", shape=(128, 128)), {}, {}
    for at, name in enumerate(base):
        base[name] = base[name].astype(BFLOAT16)
        update = (0.011 + 0.008 * at) * normal(128, 8, seed=at) @ normal(8, 128, seed=at) / 8**0.5
        ref[name], act[name] = ((base[name].astype(float) + update / by).astype(BFLOAT16) for by in (1, 2))
    result = tql.why(ref, act, base=base)
    assert all("the reference's times 0.5" in row["detail"] for row in result.rows) and len(result.rows) == 8
    assert result.summary["exceptions"] == [] and str(result).count("times 0.5") == 1


def test_gradients_that_were_reduced_twice():
    shapes = {"q_a": (48, 64), "q_norm": (48,), "kv_a": (40, 64), "o": (64, 64)}
    single, parallel = {}, {}
    for at, (n, part) in enumerate((n, part) for n in range(3) for part in shapes):
        exact, ours, theirs = (normal(*shapes[part], seed=3 * at + each) for each in range(3))
        gradient = exact + theirs / 160
        gradient[: {"kv_a": 32, "o": 0}.get(part)] *= 2
        name = f"layers.{n}.{part}:grad"
        single[name], parallel[name] = (exact + ours / 160).astype(BFLOAT16), gradient.astype(BFLOAT16)
    for row in tql.why(single, parallel).rows:
        if ".q_" in row["name"]:
            assert row["cause"] == "scaled" and row["detail"].startswith(
                "the actual is the reference times 2"
            )
        elif ".kv_a" in row["name"]:
            assert "0:32 of axis 0" in row["detail"] and "reference times 2" in row["detail"]
            assert row["fix"] is None
        else:
            assert row["cause"] == "unknown"


def test_a_tied_head_that_a_sync_skipped():
    torch = pytest.importorskip("torch")
    old = torch.nn.ModuleDict({"embed": torch.nn.Embedding(64, 32), "head": torch.nn.Linear(32, 64, False)})
    old["layers"] = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
    old["head"].weight = old["embed"].weight
    old["layers"].register_buffer("frequencies", torch.rand(8), persistent=False)
    new = copy.deepcopy(old)
    for weight in new.parameters():
        weight.data += 1e-3 * torch.randn_like(weight)
    engine = new.state_dict() | {"head.weight": old["head"].weight.data}
    result = tql.why(new, engine)
    assert result.summary["exceptions"] == ["head.weight"] and "tied to 'embed.weight'" in str(result)
    assert "the actual is the base, with no update" in str(tql.why(new, engine, base=old))


def test_constant_tensors_have_no_vote():
    ref = layers("qk", 3, (8, 8))
    ref["layers.0.k.weight"][:] = ref["layers.2.k.weight"][:] = 0
    act = {name: w.T.copy() for name, w in ref.items()}
    assert tql.why(ref, act).summary["exceptions"] == []
    assert tql.diff(ref, act, align=True, expect="bitwise").passed


def test_a_tensor_of_ones_is_constant_and_not_rounded():
    [row] = tql.why({"w": 1 + normal(256) / 100}, {"w": np.ones(256, np.float32)}).rows
    assert (row["cause"], row["detail"]) == ("constant", "every element of the actual is 1")


@pytest.mark.parametrize("clauses", ["limit 3", "having not exception", "having cause = 'offset'"])
def test_the_headline_tells_of_all_rows(clauses):
    ref = layers("w", 6)
    act = {name: w if ".5." in name else w.T.copy() for name, w in ref.items()}
    result = query(f"why $ref $act {clauses}", ref=ref, act=act)
    assert headline(result) == "1 exception, the likely bug. 5 tensors differ by a convention."


def test_a_fix_says_which_faults_it_leaves():
    ref = layers("w", shape=(8, 16))
    act = {name: w.T.copy() for name, w in ref.items()}
    act["layers.2.w.weight"][3] = 0
    result = tql.why(ref, act)
    assert result.summary["unfixed"] == ["layers.2.w.weight"]
    assert "The fix does not mend 'layers.2.w.weight'." in str(result)


@pytest.mark.parametrize(
    "name", ["no\xa0break", "tab\there", "zero\u200dwidth", "new\nline", "it's", "a|b", "{U+0041}", "\x1b[0m"]
)
def test_the_fix_can_be_pasted_whatever_a_name_holds(name):
    db = tql.connect("no-store")
    db.execute("let a = $a; let b = $b", a={name: normal(6, 8)}, b={name + "z": normal(6, 8).T.copy()})
    paste = str(db.query("why a b")).split("paste:\n")[1]
    assert db.query(f"{paste} expect bitwise").passed


def test_tokens_that_part_at_a_near_tie():
    logits = normal(1, 6, 50)
    logits[0, 3, [7, 9]] = 8
    other = logits.copy()
    other[0, 3, 9] = 8.0625
    other[0, 4:] = normal(2, 50, seed=1)
    ref, act = ({"logits": each.astype(BFLOAT16), "tokens": each.argmax(-1)} for each in (logits, other))
    rows, _ = why(ref, act)
    assert causes(rows) == {"logits": "inherited", "tokens": "near_tie"}
    assert "position 3" in rows["tokens"]["detail"] and not any(row["exception"] for row in rows.values())
    act["tokens"][0, 1] = logits[0, 1].argmin()
    assert why(ref, act)[0]["tokens"]["cause"] != "near_tie"


def test_bare_outputs_that_differ_by_their_types_rounding():
    exact = normal(16, 512)
    ref, act = ((exact + normal(16, 512, seed=seed) / 200).astype(BFLOAT16) for seed in (1, 2))
    [row] = tql.why({"logits": ref}, {"logits": act}).rows
    assert row["cause"] == "rounded" and "bfloat16" in row["detail"]


# Gates


def test_a_model_of_zeros_fails_not_exception(tmp_path):
    ref = layers("w")
    save_file(ref, tmp_path / "ref.safetensors")
    save_file({name: 0 * w for name, w in ref.items()}, tmp_path / "zero.safetensors")
    paths = (str(tmp_path / f"{name}.safetensors") for name in ("ref", "zero"))
    code, out, _ = tensorql("why", *paths, "--expect", "not exception")
    assert code == 1 and "no verified convention explains" in out


@pytest.mark.parametrize(
    "gate",
    [
        "why $ref $act expect not exception",
        "why $ref $act group by () expect count(exception) = 0",
        "why $ref $act group by exception expect not exception",
        "from (why $ref $act select name, exception as odd) expect not odd",
    ],
)
def test_a_gate_on_exceptions_passes_a_verified_convention_only(gate):
    ref = layers("w")
    assert query(gate, ref=ref, act={name: w.T.copy() for name, w in ref.items()}).passed
    noisy = {name: w + normal(16, 16, seed=77) / 10 for name, w in ref.items()}
    assert query(gate, ref=ref, act=noisy).passed is False


def swapped(ref):
    return {name: ref[name.translate(str.maketrans("kv", "vk"))] for name in ref}


def interleaved(ref):
    return {name: w.reshape(2, 2, 4, 16).swapaxes(1, 2).reshape(16, 16) for name, w in ref.items()}


def with_k_transposed(ref):
    return {name: w.T.copy() if ".k." in name else w for name, w in ref.items()}


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("fault", [swapped, interleaved, with_k_transposed])
def test_a_gate_does_not_align_what_could_be_a_bug_and_prints_the_view(fault, prefix):
    ref = layers("kvo")
    act = {prefix + name: w for name, w in fault(ref).items()}
    assert {row["status"] for row in tql.diff(ref, act, align=True).rows} == {"equal"}
    gate = tql.diff(ref, act, align=True, expect="bitwise")
    assert gate.passed is False and gate.summary["withheld"] in gate.warnings[0]
    assert query(f"diff $ref ($act | {gate.summary['withheld']}) expect bitwise", ref=ref, act=act).passed
    for text in (
        "from (diff $ref $act with align = true) expect bitwise",
        "let r = diff $ref $act with align = true; from r expect bitwise",
        "why $ref $act with align = true expect not exception",
    ):
        assert tql.connect("no-store").execute(text, ref=ref, act=act)[-1].passed is False, text


@pytest.mark.parametrize("wraps", [False, True])
def test_a_layer_must_keep_its_number(wraps):
    ref = layers(["up", "down"], 8)
    act = {}
    for name, w in ref.items():
        _, n, part, _ = name.split(".")
        act[f"blk.{(int(n) + 1) % (8 if wraps else 9)}.ffn_{part}.weight"] = w
    assert set(tql.why(ref, act).summary["exceptions"]) == set(ref)
    assert tql.diff(ref, act, align=True, expect="bitwise").passed is False


def test_a_pattern_that_was_dropped_whole_is_an_exception():
    ref = layers("qk")
    biases = {f"layers.{n}.q.bias": normal(16, seed=n) for n in range(4)}
    result = tql.why(ref | biases, ref)
    assert result.summary["exceptions"] == list(biases) and "layers.{n}.q.bias  ×4" in str(result)


def test_a_gate_with_align_excuses_no_convention_that_remains():
    ref = layers("w")
    act = {name: -w for name, w in ref.items()}
    assert tql.why(ref, act, align=True, expect="not exception").passed is False


def test_an_update_of_another_strength_or_a_clamp_does_not_pass_as_a_convention():
    base = layers("w")
    ref, act = ({name: w + by * normal(16, 16, seed=9) for name, w in base.items()} for by in (0.05, 0.1))
    assert tql.why(ref, act, base=base, expect="not exception").passed is False
    assert (
        tql.why(ref, {name: w.clip(-1, 1) for name, w in ref.items()}, expect="not exception").passed is False
    )


def test_training_excuses_any_move_but_no_loss():
    ref = layers("qkv", shape=(32, 32)) | {"embed": normal(64, 32), "bias": np.zeros(32, np.float32)}
    sizes = {"q": 0.05, "k": 0, "v": 2}
    act = {}
    for at, (name, w) in enumerate(ref.items()):
        size = sizes[name.split(".")[2]] if "." in name else 0.4
        act[name] = w + np.float32(size) * normal(*w.shape, seed=50 + at)
    assert tql.why(ref, act).summary["exceptions"] == []
    act["layers.1.q.weight"][4:8] = 0
    act["layers.2.k.weight"] = normal(32, 32, seed=99)
    assert tql.why(ref, act).summary["exceptions"] == ["layers.1.q.weight", "layers.2.k.weight"]


def test_a_renamed_fine_tune_does_not_differ_by_a_convention_alone():
    ref = layers("q", shape=(32, 32))
    act = {f"model.{name}": w + normal(32, 32, seed=77) / 20 for name, w in ref.items()}
    assert headline(tql.why(ref, act)) == "4 tensors differ, and none stands out."


def test_one_wrong_element_is_not_rounding():
    ref = {name: w.astype(BFLOAT16) for name, w in layers("q", shape=(512, 512)).items()}
    act = {name: w.astype(np.float16).T.copy() for name, w in ref.items()}
    act["layers.2.q.weight"][3, 5] += 1
    assert tql.why(ref, act).summary["exceptions"] == ["layers.2.q.weight"]


def test_two_tensors_with_no_pattern_cannot_change_places_behind_a_prefix():
    ref = layers("qk") | {"norm.weight": normal(16), "norm.bias": normal(16, seed=1)}
    act = ref | {"norm.weight": ref["norm.bias"], "norm.bias": ref["norm.weight"]}
    result = tql.why(ref, {f"module.{name}": w for name, w in act.items()})
    assert sorted(result.summary["exceptions"]) == ["norm.bias", "norm.weight"]


def test_a_tensor_of_a_shape_of_its_own_still_breaks_its_pattern():
    ref = {f"layers.{n}.conv": normal(8 << n, 4 << n, 3, 3) for n in range(4)}
    act = {name: (w[::-1] if ".1." in name else w).transpose(2, 3, 1, 0).copy() for name, w in ref.items()}
    assert tql.why(ref, act).summary["exceptions"] == ["layers.1.conv"]


def test_the_error_that_a_repair_leaves_is_given_after_the_repair():
    ref = [normal(28, seed=n) for n in range(6)]
    act = [np.roll(each + normal(28, seed=9) / 30, 1) for each in ref]
    line = next(line for line in str(tql.why(ref, act)).split("\n") if "×6" in line)
    assert line.index("moved by 1") < line.index("remains") < line.index("rel_l2")


def test_the_ends_of_a_range_of_factors_are_told_apart():
    ref = normal(64, 64)
    factors = np.linspace(1.0002, 1.0009, 64, dtype=np.float32)[np.argsort(normal(64)), None]
    assert "from 1 to 1.001" in tql.why(ref, ref * factors).rows[0]["detail"]
