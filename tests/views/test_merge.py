"""`merge` applies a LoRA adapter as numpy and PEFT do, and names whatever it cannot apply."""

import json
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.views import Counting, arrays_of, snapshot_of, view

import tensorql as tql
from tensorql.core.dtypes import FLOAT32
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Undecodable
from tensorql.formats.plain import PlainValues
from tensorql.formats.source import open_source

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 6}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def lora(module, outputs=4, inputs=5, rank=2):
    return {f"{module}.lora_A.weight": normal(rank, inputs), f"{module}.lora_B.weight": normal(outputs, rank)}


def product(outputs=4, inputs=5, rank=2):
    return normal(outputs, rank) @ normal(rank, inputs)


def table_lora(module="model.embed_tokens"):
    return {f"{module}.lora_embedding_A": normal(2, 4), f"{module}.lora_embedding_B": normal(5, 2)}


def wrapped(tensors):
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}


def configured(tensors, file, config):
    found = PlainValues()
    found.add(file, config)
    return found.onto(snapshot_of(tensors))


def merged(base, tensors, **config):
    adapter = configured(wrapped(tensors), "adapter_config", CONFIG | config)
    return view(base, "merge 'adapter'", adapter=adapter)


def written(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file(wrapped(tensors), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | config))
    return str(folder)


def assert_holds(snapshot, wanted):
    arrays = arrays_of(snapshot)
    assert arrays.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(arrays[name], array, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


W = normal(4, 5, seed=1)
OTHER = normal(4, 5, seed=2)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 7, "rank_pattern": {"q": 2}}, 3),
        ({"alpha_pattern": {r"^h\.\d+\.q": 1, "q": 100}}, 0.5),
        ({"alpha_pattern": {"^q": 1, "h": 1, "h.0": 1}}, 3),
        ({"init_lora_weights": "gaussian", "use_dora": False, "from_the_future": None}, 3),
    ],
)
def test_the_scale_comes_from_the_config(config, scale):
    result = merged({"h.0.q.weight": W, "h.0.k.weight": W}, lora("h.0.q"), **config)
    assert_holds(result, {"h.0.q.weight": W + scale * product(), "h.0.k.weight": W})
    assert not result.warnings
    assert not result.plain_values


def test_embeddings_convolutions_and_biases_are_merged():
    base = {"e.weight": W, "c.weight": normal(4, 3, 2, 5), "c.bias": normal(4), "n.bias": normal(3)}
    adapter = table_lora("e") | {
        "c.lora_A.weight": normal(2, 3, 2, 5),
        "c.lora_B.weight": normal(4, 2, 1, 1),
        "c.lora_B.bias": normal(4, seed=1),
        "c.base_layer.bias": normal(4, seed=2),
        "n.bias": normal(3, seed=3).astype(np.float64),
    }
    kernel = np.einsum("or,rihw->oihw", normal(4, 2, 1, 1)[..., 0, 0], normal(2, 3, 2, 5))
    wanted = {
        "e.weight": W + 3 * product(5, 4).T,
        "c.weight": base["c.weight"] + 3 * kernel,
        "c.bias": normal(4, seed=2) + 3 * normal(4, seed=1),
        "n.bias": normal(3, seed=3),
    }
    assert_holds(merged(base, adapter), wanted)


@pytest.mark.parametrize("flag", [False, True])
def test_a_square_weight_follows_fan_in_fan_out_and_another_its_shape(flag):
    square = product(4, 4).T if flag else product(4, 4)
    result = merged({"q.weight": normal(4, 4)}, lora("q", 4, 4), fan_in_fan_out=flag)
    assert_holds(result, {"q.weight": normal(4, 4) + 3 * square})
    result = merged({"q.weight": W.T}, lora("q"), fan_in_fan_out=flag)
    assert_holds(result, {"q.weight": (W + 3 * product()).T})


def test_a_square_layer_of_gpt2_is_transposed_whatever_the_flag():
    base = {"a.c_attn.weight": normal(4, 12), "a.c_attn.bias": normal(12), "a.c_proj.weight": normal(4, 4)}
    wanted = base | {"a.c_proj.weight": normal(4, 4) + 3 * product(4, 4).T}
    assert_holds(merged(base, lora("a.c_proj", 4, 4)), wanted)


def test_a_narrow_weight_keeps_its_type_and_is_rounded_once():
    narrow = W.astype(ml_dtypes.bfloat16)
    result = arrays_of(merged({"q.weight": narrow}, lora("q")))["q.weight"]
    wanted = (narrow.astype(np.float32) + 3 * product()).astype(narrow.dtype)
    np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("config", [{"modules_to_save": ["score"]}, {"task_type": "SEQ_CLS"}])
def test_a_saved_module_may_be_new(config):
    result = merged({"q.weight": W}, lora("q") | {"score.weight": OTHER}, **config)
    assert_holds(result, {"q.weight": W + 3 * product(), "score.weight": OTHER})


@pytest.mark.parametrize(("in_base", "in_adapter"), [("", "transformer."), ("model.", ""), ("a.b.", "")])
def test_a_prefix_may_be_on_one_side_only(in_base, in_adapter):
    result = merged({f"{in_base}h.0.q.weight": W}, lora(f"{in_adapter}h.0.q"))
    assert_holds(result, {f"{in_base}h.0.q.weight": W + 3 * product()})


def tied(*names, stated=True):
    return configured(dict.fromkeys(names, W), "config", {"tie_word_embeddings": stated, "vocab_size": 4})


@pytest.mark.parametrize("stored", [[EMBEDDING], [EMBEDDING, HEAD]])
@pytest.mark.parametrize(
    ("adapter", "config", "update", "warning"),
    [
        (lora("lm_head"), {}, product(), "will not behave"),
        (table_lora(), {}, product(5, 4).T, "will not behave"),
        (table_lora() | lora("lm_head"), {}, product(5, 4).T + product(), "will not behave"),
        (table_lora() | lora("lm_head"), {"ensure_weight_tying": True}, product(5, 4).T, "once"),
    ],
)
def test_an_update_to_a_tied_weight_reaches_both_layers(stored, adapter, config, update, warning):
    result = merged(tied(*stored), adapter, **config)
    assert_holds(result, dict.fromkeys(stored, W + 3 * update))
    assert warning in result.warnings[0]


@pytest.mark.parametrize(("stated", "n_warnings"), [(False, 0), (None, 1)])
def test_layers_that_are_not_known_to_be_tied_are_merged_alone(stated, n_warnings):
    result = merged(tied(EMBEDDING, HEAD, stated=stated), lora("lm_head"))
    assert_holds(result, {EMBEDDING: W, HEAD: W + 3 * product()})
    assert len(result.warnings) == n_warnings


def test_a_saved_module_is_untied():
    result = merged(tied(EMBEDDING), {HEAD: OTHER}, modules_to_save=["lm_head"])
    assert_holds(result, {EMBEDDING: W, HEAD: OTHER})
    assert result.plain_values["config.tie_word_embeddings"] is False
    result = merged(tied(EMBEDDING, HEAD), {EMBEDDING: OTHER}, modules_to_save=["embed_tokens"])
    assert_holds(result, {EMBEDDING: OTHER, HEAD: W})
    with pytest.raises(TensorQLError, match="output layer that the base does not store"):
        merged(tied(EMBEDDING), {EMBEDDING: OTHER}, modules_to_save=["embed_tokens"])


def test_ensure_weight_tying_counts_only_if_both_layers_are_saved():
    config = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    both = {EMBEDDING: OTHER, HEAD: OTHER}
    assert_holds(merged(tied(EMBEDDING), both, **config), {EMBEDDING: OTHER})
    assert_holds(merged(tied(EMBEDDING, HEAD), {EMBEDDING: OTHER}, **config), {EMBEDDING: OTHER, HEAD: W})


def test_saved_embedding_layers_grow_the_vocabulary():
    result = merged(tied(EMBEDDING), dict.fromkeys([EMBEDDING, HEAD], normal(6, 5)))
    assert_holds(result, {EMBEDDING: normal(6, 5)})
    assert result.plain_values == {"config.tie_word_embeddings": True, "config.vocab_size": 6}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"kasa_config": {"beta": None}}, "KaSA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base's weights"),
        ({"init_lora_weights": "OLoRA"}, "changed the base's weights"),
        ({"init_lora_weights": "loftq"}, "changed the base's weights"),
        ({"init_lora_weights": "novel"}, "'novel', which is unknown"),
        ({"damping": 0}, "unknown key 'damping'"),
        ({"r": 4}, "has rank 2, but adapter_config.json gives it 4"),
        ({"r": 0}, "rank below 1"),
        ({"lora_alpha": "6"}, "lora_alpha .* must be a number"),
        ({"use_rslora": "false"}, "must be true or false"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"alpha_pattern": 3}, "must map patterns"),
    ],
)
def test_a_config_that_cannot_be_applied_is_refused(config, message):
    with pytest.raises(TensorQLError, match=message):
        merged({"q.weight": W}, lora("q"), **config)


@pytest.mark.parametrize(
    ("base", "adapter", "message"),
    [
        ({"q.weight": W}, {}, "holds no tensors"),
        ({"q.weight": W}, lora("q") | lora("k"), "takes the adapter's 'base_model.model.k.lora_A.weight'"),
        ({"q.weight": W}, lora("q") | {"score.weight": W}, "there is no 'score.weight'"),
        ({"q.weight": W}, lora("q") | {"q.lora_B.bias": normal(4)}, "there is no 'q.bias'"),
        ({"q.weight": W}, lora("q") | {"q.lora_magnitude_vector": normal(4)}, "no part of plain LoRA"),
        ({"q.weight": W}, {"q.lora_A.weight": normal(2, 5)}, "lacks the factor lora_B"),
        ({"q.weight": W}, lora("q") | {"q.lora_B.weight": normal(4, 1)}, "do not fit each other"),
        ({"q.weight": W}, lora("q", outputs=1), r"for 'q.weight': the base has \[4, 5\]"),
        ({"q.bias": normal(4)}, {"q.bias": normal(1)}, r"the base has \[4\], and the adapter \[1\]"),
        ({"q.weight": W.astype(np.int8)}, lora("q"), "int8"),
        ({"q.weight": W.astype(np.int8), "q.SCB": normal(4)}, lora("q"), "still quantised"),
        ({"a.q.weight": W, "b.q.weight": W}, lora("q"), "several prefixes: 'a.', 'b.'"),
        (
            {"a.q.weight": W, "a.k.weight": W, "b.v.weight": W},
            lora("q") | lora("k") | lora("v"),
            "'a.v.weight'",
        ),
        ({"h.0.q.weight": W}, lora("q"), "there is no 'q.weight'"),
        (
            {"q.weight": W.T, "o.weight": normal(4, 4)},
            lora("q") | lora("o", 4, 4),
            "contradict fan_in_fan_out",
        ),
        (tied("shared.weight", "encoder.embed_tokens.weight", HEAD), lora("lm_head"), "ties are unknown"),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused(base, adapter, message):
    with pytest.raises(TensorQLError, match=message):
        merged(base, adapter)


def test_an_adapter_needs_a_sound_config(tmp_path):
    folder = written(tmp_path / "adapter", lora("q"))
    with pytest.raises(TensorQLError, match="has no adapter_config.json"):
        view({"q.weight": W}, "merge 'a'", a=open_source(f"{folder}/adapter_model.safetensors"))
    (tmp_path / "adapter/adapter_config.json").write_text('{"r": ')
    with pytest.raises(TensorQLError, match="cannot read the adapter's 'adapter_config.json'"):
        view({"q.weight": W}, "merge 'a'", a=open_source(folder))


def test_the_rest_of_a_trainers_folder_is_named_and_left_out(tmp_path):
    folder = written(tmp_path / "adapter", lora("q"))
    written(tmp_path / "adapter/ref", lora("k"))
    save_file({"state.0": W}, tmp_path / "adapter/optimizer.safetensors")
    result = view({"q.weight": W}, "merge 'a'", a=open_source(folder))
    assert_holds(result, {"q.weight": W + 3 * product()})
    assert "'optimizer.state.0', 'ref.base_model" in result.warnings[0]


@pytest.mark.parametrize("broken", ["q.weight", "q.lora_A.weight"])
def test_what_cannot_be_read_stays_so(broken):
    tensors = {"q.weight": W} | lora("q")
    tensors[broken] = Undecodable(FLOAT32, tensors[broken].shape, "it is encrypted")
    result = merged({"q.weight": tensors.pop("q.weight")}, tensors)
    assert result.tensor_at(0) == replace(result.tensor_at(0), shape=(4, 5), problem="it is encrypted")


@pytest.mark.parametrize(("kernel", "flag"), [((), False), ((), True), ((3, 3), False)])
def test_values_are_read_late_and_a_box_at_a_time(kernel, flag):
    side = 1 << 16
    weight = Counting(FLOAT32, (side, side, *kernel))
    down = Counting(FLOAT32, (2, side, *kernel))
    up = Counting(FLOAT32, (side, 2, *[1] * len(kernel)))
    adapter = {"q.lora_A.weight": down, "q.lora_B.weight": up}
    tensor = merged({"q.weight": weight}, adapter, fan_in_fan_out=flag).tensor(0)
    assert weight.reads == down.reads == up.reads == []
    tracemalloc.start()
    values = tensor.read_flat(12345, 12345 + (1 << 18))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values == 7).all()
    assert peak < 64 * values.size


@pytest.mark.parametrize("argument", ["$path", "'$path'", "'named'", "'stored'", "'{path}'"])
def test_the_adapter_is_a_path_a_name_or_a_parameter(tmp_path, argument):
    path = written(tmp_path / "adapter", lora("q"), alpha_pattern={"q": 2, ".*": 100})
    db = tql.connect(tmp_path / "store")
    db.execute("let named = $path; ingest $path as stored", path=path)
    query = f"diff $wanted ($base | merge {argument.format(path=path)}) expect max_abs < 1e-5"
    assert db.query(query, base={"q.weight": W}, wanted={"q.weight": W + product()}, path=path).passed


def test_an_edited_config_is_noticed(tmp_path):
    path = written(tmp_path / "adapter", lora("q"))
    save_file({"q.weight": W}, base := tmp_path / "base.safetensors")
    db = tql.connect()
    query = f"diff '{base}' ('{base}' | merge '{path}') expect bitwise"
    assert not db.query(query).passed
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(CONFIG | {"lora_alpha": 0.0}))
    assert db.query(query).passed


def test_each_member_of_a_series_takes_one_adapter(tmp_path):
    written(tmp_path / "adapter-1", lora("q"))
    base = snapshot_of([("q.weight", W), ("q.weight", OTHER)], step=[1, 2])
    result = view(base, "merge 'a'", a=open_source(tmp_path / "adapter-{step}"))
    assert_holds(result, {"q.weight [step=1]": W + 3 * product(), "q.weight [step=2]": OTHER + 3 * product()})
    written(tmp_path / "adapter-2", lora("q"), lora_alpha=0)
    db = tql.connect()
    db.execute(f"let adapters = '{tmp_path}/adapter-{{step}}'; let last = adapters[step=2]")
    assert db.query("diff $base ($base | merge 'last') expect bitwise", base={"q.weight": W}).passed
    with pytest.raises(TensorQLError, match="several values of step"):
        db.query("list ($base | merge 'adapters')", base={"q.weight": W})


def tiny_model(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=40, n_positions=8, **sizes))
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        return transformers.ResNetForImageClassification(config)
    sizes |= {"vocab_size": 40, "intermediate_size": 24}
    if kind == "bert":
        return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(tie_word_embeddings=kind == "tied", **sizes)
    )


def trained(folder, kind, dtype, settings, vocabulary=None):
    """Save a base and a random adapter, and return the model that PEFT loads from them."""
    peft = pytest.importorskip("peft")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = tiny_model(kind).to(getattr(torch, dtype))
    model.save_pretrained(folder / "base")

    def base():
        loaded = type(model).from_pretrained(folder / "base", dtype=model.dtype)
        if vocabulary:
            loaded.resize_token_embeddings(vocabulary, mean_resizing=False)
        return loaded

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings)
    adapted = peft.get_peft_model(base(), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(base(), folder / "adapter")


PEFT_CASES = {
    "all linear": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"0\..*_proj": 1}}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "resized": ("llama", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}, 44),
    "tied, embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied, both": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, resized": ("tied", {}, 44),
    "tied, head saved": ("tied", {"modules_to_save": ["lm_head"]}, 44),
    "tied, both saved": ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied, one of each": ("tied", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only", "lora_bias": True}),
    "Conv1D and Linear": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "Conv1D, untied": ("gpt2", {"target_modules": ["c_fc", "lm_head"], "modules_to_save": ["wte"]}),
    "classifier": ("bert", {"target_modules": ["query"], "task_type": "SEQ_CLS", "bias": "all"}),
    "convolutions": ("resnet", {"target_modules": ["convolution"], "modules_to_save": ["normalization"]}),
}


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", PEFT_CASES)
def test_the_result_is_pefts_merged_model(tmp_path, monkeypatch, case, dtype):
    monkeypatch.chdir(tmp_path)
    kind, *rest = PEFT_CASES[case]
    trained(tmp_path, kind, dtype, *rest).merge_and_unload().save_pretrained("merged")
    db = tql.connect()
    gate = db.query("diff 'merged' ('base' | merge 'adapter') expect status in ('equal', 'close')")
    assert gate.passed, str(gate)
    assert not db.query("diff 'merged' 'base' expect status in ('equal', 'close')").passed


@pytest.mark.heavy
def test_an_adapter_that_keeps_the_tie_gives_the_model_that_was_trained(tmp_path):
    torch = pytest.importorskip("torch")
    model = trained(
        tmp_path, "tied", "float32", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    )
    result = view(open_source(tmp_path / "base"), "merge 'a'", a=open_source(tmp_path / "adapter"))
    weights = {name: torch.tensor(array) for name, array in arrays_of(result).items()}
    plain = tiny_model("tied")
    plain.load_state_dict(weights, strict=False)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(plain(tokens).logits, model(tokens).logits)
