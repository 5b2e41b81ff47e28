"""Real quantisers save a model. Each function returns the weights as that library decodes them."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from support import llama_cpp


def with_bitsandbytes(source, kind, out):
    from bitsandbytes import functional
    from bitsandbytes.nn import Linear4bit

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = kind.from_pretrained(source, quantization_config=config, device_map="cpu", dtype=torch.float32)
    model.save_pretrained(out)
    layers = {name: each.weight for name, each in model.named_modules() if isinstance(each, Linear4bit)}
    return {
        f"{name}.weight": functional.dequantize_4bit(weight.data, weight.quant_state).float()
        for name, weight in layers.items()
    }


def with_compressed_tensors(source, kind, out):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = kind.from_pretrained(source, dtype=torch.float32)
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        low, high = layer.weight.data.unflatten(1, (-1, 32)).aminmax(dim=2)
        layer.weight_scale.data = calculate_qparams(low, high, layer.quantization_scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data.float() for name, layer in layers.items()}


def with_mlx(source, kind, out):
    """It is for GPT-2, whose matrices MLX keeps transposed, and under names without their prefix."""
    import mlx.core as mx
    from mlx_lm import utils

    model, config = utils.load_model(Path(source))
    model, config = utils.quantize_model(model, config, group_size=64, bits=4)
    utils.save_model(Path(out), model)
    Path(out, "config.json").write_text(json.dumps(config))
    decoded = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "scales"):
            weight = mx.dequantize(layer.weight, layer.scales, layer.biases, group_size=64, bits=4)
            weight = torch.from_numpy(np.array(weight.astype(mx.float32)))
            is_table = "Embedding" in type(layer).__name__
            decoded[f"transformer.{name.removeprefix('model.')}.weight"] = (
                weight if is_table else weight.T.contiguous()
            )
    return decoded


def with_llama_cpp(source, kind, out):
    plain = f"{out}.f16.gguf"
    llama_cpp.convert([{"model": source, "out": plain}])
    shutil.move(llama_cpp.quantize(plain, "Q4_K_M"), out)
    path = Path(out).resolve()
    return kind.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32).state_dict()
