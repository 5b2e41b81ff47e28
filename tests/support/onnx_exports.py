"""ONNX exports of torch models, and faults to plant in them."""

import warnings

import numpy as np
import onnx
import torch


class _TensorOutputs(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values):
        returned = self.model(**dict(zip(self.names, values)))
        return {key: value for key, value in returned.items() if torch.is_tensor(value)}


def export(model, inputs, path):
    """Of a transformers model. Gives the inputs with the masks without which it cannot be exported."""
    model.config.use_cache = False
    ids = {"input_ids", "decoder_input_ids"} & inputs.keys()
    inputs = {
        key.replace("input_ids", "attention_mask"): torch.ones_like(inputs[key]) for key in ids
    } | inputs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped, names = _TensorOutputs(model, list(inputs)).eval(), list(inputs)
        outputs = list(wrapped(*inputs.values()))
        torch.onnx.export(
            wrapped, tuple(inputs.values()), path, input_names=names, output_names=outputs, dynamo=False
        )
    return inputs


def altered(source, path, change):
    """A copy of the model after `change(graph)`."""
    model = onnx.load(source)
    change(model.graph)
    onnx.save(model, path)
    return path


def node_named(graph, ending):
    (node,) = (node for node in graph.node if node.name.endswith(ending))
    return node


def set_operand(graph, node, position, value):
    name = f"{node.name}_planted"
    graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
    node.input[position] = name
