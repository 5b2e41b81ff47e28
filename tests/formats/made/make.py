"""Writes the files in this folder with libraries that are too heavy for CI.

    python make.py flax | orbax | mindspore | megatron

Each run replaces one subfolder. `loaded.npz` there is what the library itself loads from the file `clean`.
Each file named `nan-PLACE` differs from `clean` by a NaN in that place. They were written by
flax 0.12.8, orbax-checkpoint 0.12.13, MindSpore 2.10.0 and megatron-core 0.16.1.
"""

import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

WEIGHT = np.arange(12, dtype="float32").reshape(3, 4) / 4


def variants(*places):
    """Each file's name, with a function that gives the number for a place."""
    yield "clean", lambda place: 0.5
    for broken in places:
        yield f"nan-{broken}", lambda place, broken=broken: float("nan") if place == broken else 0.5


def flax():
    import jax.numpy as jnp
    from flax import serialization, traverse_util

    serialization.MAX_CHUNK_SIZE = 64  # In place of 1 GiB, past which an array is saved in pieces.
    for name, at in variants("array", "chunk", "scalar", "float", "complex"):
        tree = {
            "params": {"kernel": WEIGHT * at("array"), "half": jnp.asarray(WEIGHT, jnp.bfloat16)},
            "chunked": np.append(np.arange(39, dtype="float32"), np.float32(at("chunk"))).reshape(5, 8),
            "moments": (np.int32(3), np.float32(at("scalar")), np.zeros((0, 2), "int8"), np.array(True)),
            "loss": at("float"),
            "phase": complex(1, at("complex")),
            "step": -70000,
            "note": "ü",
            "schedule": None,
        }
        Path(f"{name}.msgpack").write_bytes(serialization.to_bytes(tree))
    loaded = traverse_util.flatten_dict(
        serialization.msgpack_restore(Path("clean.msgpack").read_bytes()), sep="."
    )
    arrays = {key: value for key, value in loaded.items() if isinstance(value, np.ndarray | np.generic)}
    np.savez("loaded.npz", **arrays | {"params.half": arrays["params.half"].astype("float32")})


def orbax():
    import jax
    import orbax.checkpoint as ocp

    for name, at in variants("json", "metrics", "custom"):
        with tempfile.TemporaryDirectory() as root:
            options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: 0)
            with ocp.CheckpointManager(root, options=options) as manager:
                items = {"settings": ocp.args.JsonSave({"lr": at("json")})}
                if name == "clean":
                    items["rng"] = ocp.args.JaxRandomKeySave(jax.random.key(7))
                    items["numpy_rng"] = ocp.args.NumpyRandomKeySave(np.random.RandomState(1).get_state())
                items["state"] = ocp.args.PyTreeSave({"w": WEIGHT, "step": 3, "note": "text", "none": None})
                extra = {"metrics": {"loss": at("metrics")}, "custom_metadata": {"scale": at("custom")}}
                manager.save(1, args=ocp.args.Composite(**items), **extra)
            shutil.copytree(f"{root}/1", name)
    np.savez("loaded.npz", key=jax.random.key_data(jax.random.key(7)), w=WEIGHT)


def mindspore():
    dump = tempfile.mkdtemp()
    settings = {"op_debug_mode": 0, "dump_mode": 0, "path": dump, "net_name": "Net", "iteration": "all"}
    settings |= {"saved_data": "tensor", "input_output": 2, "kernels": [], "support_device": [0]}
    config = {"common_dump_settings": settings, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
    Path(dump, "config.json").write_text(json.dumps(config))
    os.environ["MINDSPORE_DUMP_CONFIG"] = f"{dump}/config.json"
    import mindspore as ms
    from mindspore.train import serialization

    class Net(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = ms.nn.Dense(3, 4), ms.nn.Dense(4, 2)

        def construct(self, x):
            hidden = ms.ops.tanh(self.fc1(x).astype(ms.float16))
            return self.fc2(hidden.astype(ms.float32)).astype(ms.float16)

    ms.set_context(mode=ms.GRAPH_MODE, device_target="CPU")
    Net()(ms.Tensor(np.ones((2, 3), "float32")))
    shutil.copytree(
        f"{dump}/rank_0", "dump/rank_0", ignore=shutil.ignore_patterns("graphs", ".dump_metadata")
    )

    serialization.SLICE_SIZE = 1  # In KiB, in place of 512 MiB, past which a tensor is saved in pieces.
    for name, at in variants("parameter", "slice", "appended"):
        tensors = {
            "fc.weight": ms.Tensor(WEIGHT * at("parameter")),
            "sliced": ms.Tensor(np.append(np.arange(299), at("slice")).astype("float32").reshape(3, 100)),
            "half": ms.Tensor(WEIGHT, ms.bfloat16),
            "scalar": ms.Tensor(np.array(7, "int64")),
            "mask": ms.Tensor(WEIGHT > 1),
        }
        saved = [{"name": key, "data": tensor} for key, tensor in tensors.items()]
        appended = {"lr": at("appended"), "epoch": 3, "done": True, "note": "ü!"}
        ms.save_checkpoint(saved, f"{name}.ckpt", append_dict=appended, crc_check=name != "nan-slice")
    ms.save_checkpoint(saved[:1], "encrypted.ckpt", enc_key=b"0123456789abcdef")
    loaded = {key: value for key, value in ms.load_checkpoint("clean.ckpt").items() if key != "note"}
    loaded["half"] = loaded["half"].astype(ms.float32)
    np.savez("loaded.npz", **{key: value.asnumpy() for key, value in loaded.items()})


def megatron():
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{tempfile.mkdtemp()}/meeting", rank=0, world_size=1)
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    from megatron.core import dist_checkpointing as checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    def state(at):
        stream = io.BytesIO()  # As Transformer Engine keeps its float8 scales.
        torch.save({"amax": torch.tensor([at("stream")])}, stream)
        layers = [torch.from_numpy(WEIGHT * scale) for scale in (1, at("shard"))]
        return {
            **{
                f"layer{number}": ShardedTensor.from_rank_offsets(
                    "layers.w", w, (0, number, 2), prepend_axis_num=1
                )
                for number, w in enumerate(layers)
            },
            "extra": ShardedObject("fc._extra_state", torch.full((2,), at("object")), (1,), (0,)),
            "stream": ShardedObject("fp8._extra_state", stream, (1,), (0,)),
            "loss_scale": torch.tensor([at("common")]),
            "lr": at("value"),
        }

    for name, at in variants("shard", "object", "stream", "common", "value"):
        os.mkdir(name)
        checkpointing.save(state(at), name)
    loaded = checkpointing.load(state(lambda place: 0.0), "clean")
    layers = torch.stack([loaded["layer0"], loaded["layer1"]])
    np.savez("loaded.npz", layers=layers, extra=loaded["extra"], loss_scale=loaded["loss_scale"])


if __name__ == "__main__":
    write = {one.__name__: one for one in (flax, orbax, mindspore, megatron)}[sys.argv[1]]
    folder = Path(__file__).resolve().parent / sys.argv[1]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    write()
