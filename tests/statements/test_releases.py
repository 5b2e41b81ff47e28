"""`tensorql diff` with no flag fails every bad release of a real model, and passes honest saves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
safetensors_torch = pytest.importorskip("safetensors.torch")

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def download(repository):
    return Path(
        hub.snapshot_download(repository, allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"])
    )


def load(source, **options):
    config = transformers.AutoConfig.from_pretrained(source)
    return getattr(transformers, config.architectures[0]).from_pretrained(source, **options)


def save_again(source, target, dtype="auto", with_processor=True, **options):
    load(source, dtype=dtype).save_pretrained(target, **options)
    if with_processor:
        transformers.AutoProcessor.from_pretrained(source).save_pretrained(target)
    return str(target)


def write(name, text):
    def change(folder):
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(text(folder) if callable(text) else text, "utf-8")

    return change


def edit(name, change_content):
    def change(folder):
        content = json.loads((folder / name).read_text("utf-8"))
        change_content(content)
        write(name, json.dumps(content))(folder)

    return change


def setting(name, **values):
    return edit(name, lambda content: content.update(values))


def delete(*patterns):
    return lambda folder: [path.unlink() for pattern in patterns for path in folder.glob(pattern)]


def weights(change_tensors):
    """Changes the shard that holds the final norm."""

    def change(folder):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        shard = folder / index["weight_map"]["model.norm.weight"]
        tensors = safetensors_torch.load_file(shard)
        change_tensors(tensors)
        shard.unlink()
        safetensors_torch.save_file(tensors, shard, {"format": "pt"})

    return change


def swap_two_words(content):
    words = content["model"]["vocab"]
    words["the"], words["and"] = words["and"], words["the"]


def add_adapter(folder):
    save_file({"q_proj.lora_A.weight": np.ones((2, 4), np.float32)}, folder / "adapter_model.safetensors")


BAD_RELEASES = {
    "rotary base": edit("config.json", lambda config: config["rope_parameters"].update(rope_theta=1e4)),
    "rotary base lost": edit("config.json", lambda config: config["rope_parameters"].pop("rope_theta")),
    "rotary scaling": edit(
        "config.json", lambda config: config["rope_parameters"].update(rope_type="linear")
    ),
    "epsilon": setting("config.json", rms_norm_eps=1e-6),
    "epsilon is NaN": setting("config.json", rms_norm_eps=float("nan")),
    "activation": setting("config.json", hidden_act="gelu"),
    "untied": setting("config.json", tie_word_embeddings=False),
    "heads lost": edit("config.json", lambda config: config.pop("num_key_value_heads")),
    "claims to be quantised": setting("config.json", quantization_config={"quant_method": "gptq", "bits": 4}),
    "config deleted": delete("config.json"),
    "config cut short": write("config.json", lambda folder: '{"model_type": "llama", "hidden_s'),
    "end token": setting("generation_config.json", eos_token_id=0),
    "generation config deleted": delete("generation_config.json"),
    "tokenizer deleted": delete("tokenizer*"),
    "tokenizer's words deleted": delete("tokenizer.json"),
    "tokenizer is a pointer": write("tokenizer.json", LFS_POINTER),
    "words swapped": edit("tokenizer.json", swap_two_words),
    "merge lost": edit("tokenizer.json", lambda content: content["model"]["merges"].pop(7)),
    "special token": setting("tokenizer_config.json", eos_token="<|endoftext|>"),
    "chat template": write("chat_template.jinja", "{{ messages[0]['content'] }}"),
    "chat template deleted": delete("chat_template.jinja"),
    "index deleted": delete("model.safetensors.index.json"),
    "tensor left out of the index": edit(
        "model.safetensors.index.json", lambda index: index["weight_map"].pop("model.norm.weight")
    ),
    "adapter left behind": add_adapter,
    "NaN weight": weights(lambda tensors: tensors["model.norm.weight"][3:4].fill_(float("nan"))),
    "scaled weight": weights(lambda tensors: tensors["model.norm.weight"].mul_(1.05)),
    "stray weight": weights(lambda tensors: tensors.update(stray=torch.ones(2))),
}


@pytest.fixture(scope="module")
def published():
    return download(CHAT_MODEL)


@pytest.fixture(scope="module")
def saved(published, tmp_path_factory):
    target = tmp_path_factory.mktemp("release")
    yield save_again(published, target, max_shard_size="60MB")
    shutil.rmtree(target)


@pytest.mark.models
@pytest.mark.parametrize("fault", [None, *BAD_RELEASES])
def test_a_bad_release_fails_against_an_old_save_and_a_new_one(published, saved, fault):
    release = Path(
        shutil.copytree(saved, "release", copy_function=lambda old, new: Path(new).symlink_to(old))
    )
    if fault:
        BAD_RELEASES[fault](release)
    for reference in (published, saved):
        code, out, err = tensorql("diff", str(reference), "release")
        assert code == (1 if fault else 0), out + err
    shutil.rmtree(release)


@pytest.mark.models
@pytest.mark.parametrize(
    "repository",
    [
        CHAT_MODEL,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google/flan-t5-small",
        "openai/whisper-tiny",
        "facebook/dinov2-small",
        "microsoft/resnet-50",
    ],
)
def test_honest_saves_of_a_published_model_pass(repository):
    source = download(repository)
    for options in ({}, {"max_shard_size": "40MB", "dtype": torch.bfloat16}):
        code, out, err = tensorql("diff", str(source), save_again(source, "again", **options))
        assert code == 0, out + err
        shutil.rmtree("again")


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        *((family, "CausalLM", DECODER) for family in ("llama", "qwen2", "gemma3_text", "mixtral", "phi3")),
        ("gpt_neox", "CausalLM", SIZES | {"vocab_size": 64}),
        ("mamba", "CausalLM", {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 64}),
        ("t5", "Seq2SeqLM", {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 64}),
        ("bert", "MaskedLM", SIZES | {"vocab_size": 64}),
        ("clip", "ZeroShotImageClassification", {"text_config": SIZES, "vision_config": SIZES}),
    ],
)
def test_honest_saves_of_a_new_model_pass(family, head, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained("first")
    saves = ({}, {"max_shard_size": 9000}, {"dtype": torch.bfloat16}, {"dtype": torch.float16})
    for at, options in enumerate(saves):
        code, out, err = tensorql(
            "diff", "first", save_again("first", f"{at}", with_processor=False, **options)
        )
        assert code == 0, out + err
