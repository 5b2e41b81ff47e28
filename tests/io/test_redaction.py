"""What counts as a credential, and what must be left as it is."""

import json

import pytest

from tensorql.core.secrets import (
    path_without_secrets,
    redacted_value,
    redacted_values,
    without_echoes,
    without_secrets,
)

HUB_TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@host/a?sig=1#b", "https://host/a"),
        ("https://token@host:8080/a", "https://host:8080/a"),
        ("https://host/a#token", "https://host/a"),
        ("https://host/a?mail=a@b&sig=1", "https://host/a"),
        ("https://host/a?next=https://other/b&sig=1 and more", "https://host/a and more"),
        ("ftp://me%40corp:p%2Fw@host/a", "ftp://host/a"),
        ("ftp://me@corp:pw@host/a", "ftp://host/a"),
        ("ftp://me:p/w?x#y z@host/a", "ftp://host/a"),
        ("ftp://me:p@w/x@host/a", "ftp://host/a"),
        ("ftp://:pw@[::1]:21/a", "ftp://[::1]:21/a"),
        ("list 'ftp://me:it''s@host/a?b c''d' limit 1", "list 'ftp://host/a' limit 1"),
        ("cannot read 'ftp://me:it's@host/a?b': why?", "cannot read 'ftp://host/a': why?"),
        ("gs://bucket/a?key=1", "gs://bucket/a"),
        (
            "zip://a.npy::simplecache::s3://id:k/e+y@bucket/a.zip",
            "zip://a.npy::simplecache::s3://bucket/a.zip",
        ),
        ("/home/https:/me:pw@host/a?sig=1", "/home/https:/host/a"),
        ("at 'me:pw@host:8786'", "at 'host:8786'"),
        (f"sent {HUB_TOKEN}.", "sent <redacted>."),
    ],
)
def test_a_url_is_shown_without_its_secrets(text, shown):
    assert without_secrets(text) == shown == without_secrets(shown)


@pytest.mark.parametrize(
    "text",
    [
        "hf://gpt2@main/model.safetensors",
        "hf://org/model@v1/a",
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/a?versionId=3",
        "https://host:8080/run@2/a",
        "give its address as tcp://HOST:PORT",
        "diff 'https://host/a' ('b' | skip 'x?@#') # why?",
        "hf_model.layers.0.weight:grad@2",
    ],
)
def test_other_text_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    "name",
    [
        "training_args.hub_token",
        "push_to_hub_token [step=3]",
        "metadata.HF_TOKEN@1",
        "tokenizer_config.use_auth_token",
        "config.token",
        "config.comet_token",
        "env.AWS_SECRET_ACCESS_KEY",
        "storage.accessKeyId",
        "logger.api-keys.0",
        "api_keys.openai",
        "headers.Authorization",
        "db.Password",
    ],
)
def test_a_credential_is_known_by_its_name(name):
    kept = redacted_value(name, "xY7zQ9")
    assert kept.startswith("<redacted") and redacted_value(name, kept) == kept


@pytest.mark.parametrize(
    "template",
    [
        "train.py --hub_token SECRET --lr RATE",
        "train.py --api-key='SECRET x' --lr RATE",
        "HF_TOKEN=SECRET python train.py --lr=RATE",
        "Args(token=SECRET, lr=RATE)",
        "curl -H 'Authorization: Bearer SECRET' RATE",
        "user: me\npassword: SECRET\nlr: RATE",
        "Server=x;Password=SECRET;Rate=RATE",
        "{'wandb': {'api_key': 'SECRET'}, 'lr': RATE}",
        json.dumps({"api_keys": ["SECRET", 'a"SECRET'], "lr": "RATE"}),
        json.dumps({"args": json.dumps({"hub_token": "SECRET", "lr": "RATE"})}),
        json.dumps({"argv": ["--password", "SECRET", "--lr", "RATE"]}),
        json.dumps({"command": "train --password SECRET", "lr": "RATE"}),
        "https://me:SECRET@host/data?X-Amz-Signature=SECRET&rate=RATE",
        "https://host/data?x=SECRET#RATE",
        f"logged in with {HUB_TOKEN}SECRET at RATE",
    ],
)
def test_a_credential_inside_text_goes_and_the_rest_is_still_compared(template):
    first, second = (
        redacted_value("metadata.notes", template.replace("SECRET", "xY7zQ9").replace("RATE", rate))
        for rate in ("0.001", "0.002")
    )
    assert "xY7zQ9" not in first and first != second
    assert redacted_value("metadata.notes", first) == first
    if template.startswith('{"'):
        assert json.loads(first).keys() == json.loads(template).keys()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer_config.pad_token", "PAD_0001"),
        ("tokenizer_config.eos_token.content", "</s>"),
        ("config.image_token", "<|image_1|>"),
        ("tokenizer_config.added_tokens_decoder.7.content", HUB_TOKEN),
        ("tokenizer.model.vocab.password", "x"),
        ("tokenizer.ggml.tokens.5", "password=abc"),
        ("tokenizer.chat_template", "{% set api_key = 'none1' %}"),
        ("metadata.tokenizer", '{"vocab": {"password": 17, "token": 18}, "unk_token": "UNK_1"}'),
        ("config.tied", "encoder.token_embedding.weight"),
        ("config.partition_key", "layers.0.attention.key"),
        ("outputs.token", "cat"),
        ("outputs.text", "tell me the secret: apples"),
        ("command", "train.py --use_auth_token --lr 1 --max_new_tokens 20000"),
        ("training_args.hub_token", ""),
    ],
)
def test_a_setting_is_kept(name, text):
    assert redacted_value(name, text) == text


@pytest.mark.parametrize("name", ["config.marker_token", "secret.config.hidden_act"])
def test_what_may_be_a_setting_still_differs(name):
    assert redacted_value(name, "GELU_1") != redacted_value(name, "GELU_2")


def test_an_item_of_a_list_may_name_the_next():
    items = ["train.py", "--hub_token", "made-up", "--lr", "3", "HF_TOKEN", "MadeUp123", "password", "apple"]
    kept = list(redacted_values({f"argv.{at}": item for at, item in enumerate(items)}).values())
    assert [at for at, item in enumerate(items) if kept[at] != item] == [2, 6]


def test_a_query_may_hold_a_space_or_come_from_a_redirect():
    assert path_without_secrets("https://host/a?b=c d&sig=1") == "https://host/a"
    assert without_echoes("403 for /b?X-Amz-Signature=1 today", "https://host/a") == "403 for /b today"
