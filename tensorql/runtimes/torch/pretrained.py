"""transformers loads a folder or a Hub id."""

from __future__ import annotations

from typing import Any

from tensorql.capture.recorder import warn
from tensorql.core.errors import TensorQLError, require, some_of
from tensorql.runtimes.loading import loading
from tensorql.runtimes.runtime import Request, Runtime

torch, transformers = (
    require(module, "transformers", "running a model's folder") for module in ("torch", "transformers")
)


def pretrained_runtime(place: str, request: Request) -> Runtime:
    from tensorql.runtimes.torch.runtime import TorchRuntime

    model = pretrained_module(place, request)
    runtime = TorchRuntime(model, model, request.ops)
    # Nobody asked for the further results of a reference's class, such as a pooler's.
    runtime.gives_every_result = not request.is_reference
    return runtime


def pretrained_module(place: str, request: Request) -> Any:
    """A reference runs in float32, and any other in the type that it was saved in."""
    trust = {"trust_remote_code": request.trust_remote_code}
    with loading(f"transformers cannot load '{place}'"):
        config = transformers.AutoConfig.from_pretrained(place, **trust)
        kind = _class_of(config, request)
        model, report = kind.from_pretrained(
            place,
            dtype=torch.float32 if request.is_reference else "auto",
            attn_implementation=_attention_of(kind, config),
            output_loading_info=True,
            **trust,
        )
    if missing := sorted(report["missing_keys"]):
        message = f"'{place}' lacks weights, which transformers would make up: {some_of(missing)}"
        if request.is_reference:
            raise TensorQLError(message)
        warn(message)
    if unused := sorted(report["unexpected_keys"]):
        warn(f"{type(model).__name__} does not use these weights of '{place}': {some_of(unused)}")
    for each in (model.config, model.config.get_text_config()):
        each.use_cache = False
    return model.eval()


def _class_of(config: Any, request: Request) -> Any:
    own = getattr(config, "auto_map", {}) if request.trust_remote_code else {}
    names = [name for name in ("AutoModelForCausalLM", "AutoModel") if name in own]
    kinds = (getattr(transformers, name, None) for name in (*names, *(config.architectures or ())))
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    usual = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return next(filter(None, kinds), usual)


def _attention_of(kind: Any, config: Any) -> str:
    """The fused kernel leaves out a cap on the scores. Left to itself, a config may name code to download."""
    has_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if getattr(kind, "_supports_sdpa", False) and not has_cap else "eager"
