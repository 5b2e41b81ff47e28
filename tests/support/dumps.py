"""MindSpore dump folders, laid out by hand."""

import numpy as np

STAMP = 1_700_000_000_000_000


def dump_file(root, name, array, rank=0, graph=0, step=0, net="Net"):
    folder = root / f"rank_{rank}" / net / str(graph) / str(step)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / name, "wb") as file:
        np.save(file, array)
    return folder / name


def dump_tensor(root, tensor, array, stamp=STAMP, **place):
    """`tensor` is OP.NODE.DIRECTION.SLOT."""
    node, direction, slot = tensor.rsplit(".", 2)
    return dump_file(root, f"{node}.1.2.{stamp}.{direction}.{slot}.DefaultFormat.npy", array, **place)


def execution_order(root, nodes, rank=0, graph=0):
    folder = root / f"rank_{rank}" / "execution_order"
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["NodeExecutionOrder-FullNameWithScope", *nodes]
    (folder / f"ms_execution_order_graph_{graph}.csv").write_text("\r\n".join(lines) + "\r\n")
