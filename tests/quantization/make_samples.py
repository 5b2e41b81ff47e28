"""Updates samples.safetensors: small layers that each scheme's own library packed and decoded.

    python make_samples.py FUNCTION ...

Each function needs the library that it is named after, and runs on a CPU. The samples came from auto-gptq
0.7.1, gptqmodel 7.7, autoawq 0.2.9, compressed-tensors 0.21 and 0.12.2, bitsandbytes 0.50, transformers 5.27,
auto-round 0.16, nvidia-modelopt 0.49, mlx and mlx-lm 0.32, and torchao 0.18 (with fbgemm-gpu-genai) and 0.13.
"""

import importlib
import json
import sys
import tempfile
import types
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).with_name("samples.safetensors")


def weight(*shape, dtype=torch.float32):
    """Rows and columns of unequal size, so that a scale in the wrong place shows."""
    values = torch.randn(shape) * (0.5 + torch.rand(shape[-1])) * (0.5 + torch.rand(*shape[:-1], 1))
    return values.to(dtype)


def named(tensors):
    return {f"fc.{name}": tensor for name, tensor in tensors.items() if tensor is not None}


def config(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def module_alone(name):
    """Without its packages' __init__, which need older releases of transformers."""
    parts = name.split(".")
    folder = Path(
        sys.modules[parts[0]].__path__[0] if parts[0] in sys.modules else find_spec(parts[0]).origin
    )
    folder = folder if folder.is_dir() else folder.parent
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(parts[depth - 1]))
        package.__path__ = [str(folder.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


def min_max(values, groups, bits):
    """Scales and zero points, [outputs, groups]."""
    parts = [values[:, groups == group].float() for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([f(part, 1) for part in parts], 1) for f in (torch.amin, torch.amax))
    scales = (high - low) / (2**bits - 2.01)
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def linear_of(values):
    linear = torch.nn.Linear(*reversed(values.shape), bias=False)
    linear.weight.data = values
    return linear


def auto_gptq():
    library = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for bits, group_size, shuffled in [
        (2, 32, 0),
        (3, 64, 1),
        (4, 64, 0),
        (4, 32, 1),
        (4, -1, 0),
        (8, 64, 1),
    ]:
        values, groups = weight(32, 96), (torch.arange(96) // (group_size % 97)).int()
        groups = groups[torch.randperm(96)] if shuffled else groups
        scales, zeros = min_max(values, groups, bits)
        values = values.clamp(-(zeros * scales)[:, groups], ((2**bits - 1 - zeros) * scales)[:, groups])
        layer = library.QuantLinear(bits, group_size, 96, 32, False, weight_dtype=torch.float32)
        layer.autogptq_cuda_available = False
        layer.pack(linear_of(values), scales, zeros, groups)
        settings = config("gptq", bits=bits, group_size=group_size, desc_act=bool(shuffled), sym=False)
        name = f"gptq int{bits}/groups of {group_size}{', shuffled' * shuffled}"
        yield name, settings, named(layer.state_dict()), layer(torch.eye(96)).T


def gptqmodel():
    library = importlib.import_module("gptqmodel.nn_modules.qlinear.torch")
    for bits in (3, 4):
        values, groups = weight(32, 96), (torch.randperm(96) // 32).int()
        values[::5] = values[::5].abs()  # Which gives zero points of 0.
        scales, zeros = min_max(values, groups, bits)
        zeros[::5] = 0
        values = values.clamp(-(zeros * scales)[:, groups], ((2**bits - 1 - zeros) * scales)[:, groups])
        settings = {"bits": bits, "group_size": 32, "sym": False, "desc_act": True}
        layer = library.TorchLinear(**settings, in_features=96, out_features=32, register_buffers=True)
        layer.pack_original(linear_of(values), scales, zeros, groups)
        parts = named({key: getattr(layer, key) for key in ("qweight", "qzeros", "scales", "g_idx")})
        decoded = library.PackableQuantLinear.dequantize_weight(layer).T
        yield f"gptq_v2 int{bits}/shuffled", config("gptq", **settings, format="gptq_v2"), parts, decoded


def gptqmodel_fp8():
    """Its scales divide."""
    from gptqmodel.nn_modules.qlinear.fp8 import quantize_fp8_weight
    from gptqmodel.quantization.config import FP8Config
    from gptqmodel.quantization.dtype import dequantize_fp8

    for method, block in (("row", None), ("block", (8, 32))):
        codes, scales = quantize_fp8_weight(
            weight(16, 96), weight_scale_method=method, weight_block_size=block
        )
        settings = FP8Config(weight_scale_method=method, weight_block_size=block, offload_to_disk=False)
        axis = None if block else 0
        decoded = dequantize_fp8(codes, scale_inv=scales, axis=axis, target_dtype=torch.bfloat16)
        parts = named({"weight": codes, "weight_scale_inv": scales})
        yield f"fp8/GPTQModel by {method}", {"quantization_config": settings.to_dict()}, parts, decoded


def auto_round():
    """With the whole config that it writes. It leaves the decoded weights in the model."""
    from auto_round import AutoRound
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = "model.layers.0.mlp.down_proj"
    for name, layout in {"gptq int4": "auto_gptq", "awq int4": "auto_awq"}.items():
        model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=32)).half()
        quantizer = AutoRound(model, Mock(), bits=4, group_size=32, iters=0, disable_opt_rtn=True)
        decoded = quantizer.quantize()[0].get_submodule(module).weight.detach().half().clone()
        with tempfile.TemporaryDirectory() as folder:
            quantizer.save_quantized(folder, format=layout)
            (path,) = Path(folder).rglob("config.json")
            settings = {"quantization_config": json.loads(path.read_text())["quantization_config"]}
            saved = load_file(path.with_name("model.safetensors"))
        parts = {key.replace(module, "fc"): tensor for key, tensor in saved.items() if module in key}
        yield f"{name}/AutoRound", settings, parts, decoded


def autoawq():
    library = module_alone("awq.modules.linear.gemm")
    values = weight(32, 96)
    scales, zeros = min_max(values, torch.arange(96) // 32, 4)
    layer = library.WQLinear_GEMM.from_linear(linear_of(values), 4, 32, False, scales.T, zeros.T)
    decoded = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32)
    settings = config("awq", bits=4, group_size=32, version="GEMM", zero_point=True)
    yield "awq int4/gemm", settings, named(layer.state_dict()), decoded.T


def compressed_tensors():
    import compressed_tensors as library
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    fp4 = {"num_bits": 4, "type": "float"}
    cases = {
        "int4/groups": ("pack", 96, {"num_bits": 4, "group_size": 32}),
        "int4/asymmetric groups": ("pack", 96, {"num_bits": 4, "group_size": 32, "symmetric": False}),
        "int3/asymmetric groups": ("pack", 96, {"num_bits": 3, "group_size": 16, "symmetric": False}),
        "int5/channels": ("pack", 70, {"num_bits": 5, "strategy": "channel"}),
        "int8/asymmetric channels": ("pack", 70, {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        "int4/asymmetric tensor": ("pack", 70, {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        "int8/unpacked": ("int", 70, {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        "fp8/tensor": ("float", 70, {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        "fp8/partial blocks": (
            "float",
            70,
            {"type": "float", "strategy": "block", "block_structure": [8, 32]},
        ),
        "nvfp4/groups": (
            "nvfp4-pack",
            96,
            {**fp4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
        ),
        "mxfp4/groups": ("mxfp4-pack", 96, {**fp4, "group_size": 32, "scale_dtype": torch.uint8}),
    }
    for name, (layout, n_in, arguments) in cases.items():
        values, arguments = weight(11, n_in), QuantizationArgs(**arguments)
        rows, columns = arguments.block_structure or (1, arguments.group_size or n_in)
        cells = [values.reshape(1, -1)] if arguments.strategy == "tensor" else values.split(rows)
        columns = values.numel() if arguments.strategy == "tensor" else columns
        low, high = (
            torch.tensor([[f(cell) for cell in row.split(columns, 1)] for row in cells])
            for f in (torch.min, torch.max)
        )
        low, high = (low[0], high[0]) if arguments.strategy == "tensor" else (low, high)
        whole = generate_gparam(values.min(), values.max()) if layout == "nvfp4-pack" else None
        scale, zero = calculate_qparams(low, high, arguments, global_scale=whole)
        state = {"weight": values, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if whole is None else {"weight_global_scale": whole}
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = BaseCompressor.get_value_from_registry(f"{layout}-quantized")
        packed = compressor.compress(state, scheme)
        settings = config(
            "compressed-tensors",
            format=f"{layout}-quantized",
            config_groups={"group_0": json.loads(scheme.model_dump_json())},
            version=library.__version__,
        )
        yield (
            f"compressed-tensors {name}",
            settings,
            named(packed),
            compressor.decompress(packed, scheme)["weight"],
        )


def compressed_tensors_0_12():
    """It pads each word, and can order the columns by activation."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    for bits, n_in in ((4, 96), (3, 96), (3, 48)):
        values, groups = weight(5, n_in), (torch.randperm(n_in) // 16).int()
        arguments = QuantizationArgs(num_bits=bits, group_size=16, actorder="group")
        scales, compressor = min_max(values, groups, bits)[0], PackedQuantizationCompressor()
        parts = {"weight_scale": scales, "weight_g_idx": groups}
        parts |= compressor.compress_weight(values, scales, arguments, g_idx=groups)
        group = {"targets": ["Linear"], "weights": json.loads(arguments.model_dump_json())}
        settings = {"format": "pack-quantized", "config_groups": {"group_0": group}, "version": "0.12.2"}
        name = f"compressed-tensors int{bits}/{n_in} shuffled columns"
        decoded = compressor.decompress_weight(parts, arguments)
        yield name, config("compressed-tensors", **settings), named(parts), decoded


def bitsandbytes():
    from bitsandbytes import functional
    from bitsandbytes.nn import Linear8bitLt

    cases = {
        "nf4/odd size": ("nf4", False, torch.uint8, (9, 71)),
        "fp4/plain": ("fp4", False, torch.uint8, (10, 70)),
        "nf4/double": ("nf4", True, torch.uint8, (130, 130)),
        "fp4/double, stored as bfloat16": ("fp4", True, torch.bfloat16, (10, 70)),
    }
    for name, (form, double, storage, shape) in cases.items():
        values = weight(*shape, dtype=torch.float32 if shape[0] < 100 else torch.bfloat16)
        codes, state = functional.quantize_4bit(
            values, blocksize=64, compress_statistics=double, quant_type=form, quant_storage=storage
        )
        parts = {"weight": codes} | {f"weight.{key}": v for key, v in state.as_dict(packed=True).items()}
        yield f"bitsandbytes {name}", {}, named(parts), functional.dequantize_4bit(codes, state)
    layer = Linear8bitLt(70, 10, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight(10, 70)})
    parts = layer.to("cpu").state_dict()
    decoded = functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    yield "bitsandbytes int8/rows", {}, named(parts), decoded


def transformers():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(8, 32)))
    parts = Fp8Quantize(quantizer)._quantize_one("fc.weight", weight(16, 96))
    decode = Fp8Dequantize(quantizer)._dequantize_one
    decoded, settings = decode(*parts.values(), torch.float32), config("fp8", weight_block_size=[8, 32])
    yield "fp8/blocks", settings, parts, decoded
    # It takes whole blocks only, so the partial ones are cut from those.
    yield (
        "fp8/partial blocks",
        settings,
        parts | {"fc.weight": parts["fc.weight"][:11, :70]},
        decoded[:11, :70],
    )
    codes, powers = torch.randint(-128, 128, (6, 32)).char(), torch.randint(120, 130, (6, 2)).byte()
    powers = powers.view(torch.float8_e8m0fnu)
    parts = named({"weight": codes, "weight_scale_inv": powers})
    yield "fp4/experts", {**settings, "expert_dtype": "fp4"}, parts, decode(codes, powers, torch.float32)
    blocks, powers = torch.randint(0, 256, (3, 5, 2, 16)).byte(), torch.randint(120, 130, (3, 5, 2)).byte()
    parts = named({"weight_blocks": blocks, "weight_scales": powers})
    yield "mxfp4/experts", config("mxfp4"), parts, convert_moe_packed_tensors(blocks, powers)


def transformers_fp8_layouts():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    powers = torch.randint(120, 130, (6, 2)).byte()
    cases = {
        "fp8/named scale": ("fp8", (8, 32), (16, 64), "scale", torch.rand(2, 2)),
        "fp8/named qscale_weight": ("fp8", None, (6, 64), "qscale_weight", torch.rand(())),
        "fp8/by expert": ("fp8", None, (3, 6, 32), "weight_scale_inv", torch.rand(3, 1, 1)),
        "fp8/by half of an expert": ("fp8", None, (3, 6, 32), "weight_scale_inv", torch.rand(3, 2, 1)),
        "mxfp8/blocks": ("mxfp8", (1, 32), (6, 64), "weight_scale_inv", powers),
    }
    for name, (method, block, shape, scale_name, scales) in cases.items():
        codes = weight(*shape).to(torch.float8_e4m3fn)
        settings = FineGrainedFP8Config(quant_method=method, weight_block_size=block).to_dict()
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        yield name, {"quantization_config": settings}, named({"weight": codes, scale_name: scales}), decoded


def modelopt_svd_and_mxfp8():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import process_layer_quant_config
    from modelopt.torch.quantization.model_calib import svd
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    def settings(form, group_size):
        layers = process_layer_quant_config({"fc.quantization": form, "fc.awq_block_size": group_size})
        written = {"producer": {"name": "modelopt"}, "quantization": layers}
        return {"quantization_config": convert_hf_quant_config_format(written)}

    values = weight(11, 96)
    up, down = svd(values, 2)
    codes, scale, whole = NVFP4QTensor.quantize(values - up @ down, 16)
    parts = {"weight": codes._quantized_data.clone(), "weight_scale": scale, "weight_scale_2": whole}
    parts |= {"svdquant_lora_a": down, "svdquant_lora_b": up}
    decoded = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16}) + up @ down
    yield "modelopt nvfp4/low rank", settings("nvfp4_svdquant", 16), named(parts), decoded
    codes, scale = MXFP8QTensor.quantize(values)
    parts = named({"weight": codes._quantized_data, "weight_scale": scale})
    yield "modelopt mxfp8/groups", settings("mxfp8", 32), parts, codes.dequantize(scale=scale)


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scale, whole = NVFP4QTensor.quantize(weight(11, 96), 16)
    parts = named({"weight": codes._quantized_data.clone(), "weight_scale": scale, "weight_scale_2": whole})
    decoded = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    yield "modelopt nvfp4/groups", config("modelopt", quant_algo="NVFP4"), parts, decoded


def mlx():
    import mlx.core as mx
    import numpy as np

    cases = [("affine", bits, 32) for bits in (2, 3, 4, 5, 6, 8)]
    for mode, bits, group_size in [*cases, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]:
        settings = {"group_size": group_size, "bits": bits, "mode": mode}
        packed = mx.quantize(mx.array(weight(*(2, 3, 96) if bits == 4 else (5, 96)).numpy()), **settings)
        decoded = mx.dequantize(*packed, **settings, dtype=mx.float32)
        *parts, decoded = (torch.from_numpy(np.array(array)) for array in (*packed, decoded))
        name = f"mlx int{bits}/groups" if mode == "affine" else f"mlx {mode}/groups"
        yield (
            name,
            {"quantization": settings},
            named(dict(zip(("weight", "scales", "biases"), parts))),
            decoded,
        )


def mlx_lm():
    import mlx.core as mx
    import numpy as np
    from mlx import nn
    from mlx_lm.models.switch_layers import SwitchLinear
    from mlx_lm.utils import quantize_model

    def quantized(layer, *arguments, **options):
        model = nn.Module()
        model.fc = layer
        layer.weight = mx.array(weight(*layer.weight.shape).numpy())
        settings = quantize_model(model, {}, *arguments, **options)[1]
        parts = {key: torch.from_numpy(np.array(array)) for key, array in model.fc.parameters().items()}
        return model.fc, settings, named(parts)

    fc, settings, parts = quantized(SwitchLinear(64, 5, 3, bias=False), 16, 4, "nvfp4", global_scale=True)
    decoded = [
        mx.dequantize(codes, scales, mode="nvfp4", global_scale=whole, dtype=mx.float32)
        for codes, scales, whole in zip(fc.weight, fc.scales, fc.global_scale)
    ]
    yield "mlx nvfp4/global scales", settings, parts, torch.from_numpy(np.array(mx.stack(decoded)))
    for name, own in {"mlx int8/own bits": {"bits": 8}, "mlx mxfp8/own mode": {"mode": "mxfp8"}}.items():
        layer = nn.Linear(128, 5, bias=False)
        fc, settings, parts = quantized(layer, 32, 3, quant_predicate=lambda *_, own=own: own)
        packed = fc.weight, fc.scales, fc.get("biases")
        decoded = mx.dequantize(*packed, fc.group_size, fc.bits, fc.mode, dtype=mx.float32)
        yield name, settings, parts, torch.from_numpy(np.array(decoded))


def torchao():
    from torchao import quantization as q
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    groups = {"weight_dtype": torch.int4, "granularity": q.PerGroup(32)}
    cases = {
        "int8/rows": q.Int8WeightOnlyConfig(),
        "int8/groups": q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
        "int4/unpacked": q.IntxWeightOnlyConfig(**groups, mapping_type=q.MappingType.ASYMMETRIC),
        "fp8/rows": q.Float8WeightOnlyConfig(),
    }
    for name, settings in cases.items():
        q.quantize_(layer := linear_of(weight(6, 96)), settings)
        parts, metadata = flatten_tensor_state_dict({"fc.weight": layer.weight})
        yield f"torchao {name}", {"metadata": metadata}, parts, layer.weight.dequantize()
    # Only a GPU kernel reads an Int4Tensor, so the weight is worked out from the unpacked codes.
    sys.modules["fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm"] = Mock()
    library = module_alone("fbgemm_gpu.experimental.gen_ai.quantize")
    codes, scale, zero = library.int4_row_quantize_zp(values := weight(6, 96), 32)
    decoded = codes * scale.T.repeat_interleave(32, 1) + zero.T.repeat_interleave(32, 1)
    assert ((decoded - values).abs() <= 0.501 * scale.T.repeat_interleave(32, 1)).all()
    packed = q.Int4Tensor(library.pack_int4(codes), scale, zero, [1, 32], values.shape)
    parts, metadata = flatten_tensor_state_dict({"fc.weight": packed})
    yield "torchao int4/packed", {"metadata": metadata}, parts, decoded


def torchao_0_13():
    """Its subclasses can only be pickled."""
    from torchao import quantization as q

    saved = {}
    for name, settings in {
        "groups": q.Int8WeightOnlyConfig(group_size=32),
        "rows": q.Int8WeightOnlyConfig(),
        "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
    }.items():
        q.quantize_(layer := linear_of(weight(4, 64)), settings)
        saved[name] = layer.weight.detach()
        saved[f"{name}.decoded"] = getattr(saved[name], "original_weight_tensor", saved[name]).dequantize()
    torch.save(saved, SAMPLES.with_name("torchao-0.13.pt"))
    return ()


def main(*makers):
    tensors, configs = {}, {}
    if SAMPLES.exists():
        with safe_open(SAMPLES, "pt") as file:
            tensors, configs = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
    for maker in makers:
        torch.manual_seed(0)
        for name, settings, parts, decoded in globals()[maker]():
            configs[name] = json.dumps(settings)
            for key, tensor in {**parts, "decoded": decoded}.items():
                tensors[f"{name}:{key}"] = tensor.detach().contiguous().clone()
    save_file(tensors, SAMPLES, configs)


if __name__ == "__main__":
    main(*sys.argv[1:])
