"""llama.cpp computes its graph in one piece for the real call, and pauses at each step for the others."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

import numpy as np

from tensorql.capture.names import ROOT, name_at
from tensorql.capture.recorder import SETTINGS, Recorder, attention_settings
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.errors import TensorQLError, require
from tensorql.core.snapshot import Snapshot
from tensorql.execution.executors.budget import default_workers
from tensorql.formats.source import open_source
from tensorql.runtimes.llama_cpp.graph import TYPES, Attention, Node, Step, nodes_of, steps_of
from tensorql.runtimes.llama_cpp.library import find_library
from tensorql.runtimes.llama_cpp.process import EngineProcess
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.tokens import token_ids
from tensorql.targets.conversion import ARCHITECTURE_KEY
from tensorql.trace.parts import MASK_FILL

_ATTENTION = ("query", "key", "value", "attention")
_TANH_FORMS = ("GELU", "GEGLU")


class LlamaCppRuntime(Runtime):
    can_change_arguments = False
    gives_every_result = False

    def __init__(self, path: str) -> None:
        require("gguf", "llama-cpp", "running a GGUF file")
        self._path = os.path.expanduser(path)
        self._file = open_source(self._path)
        self._library = find_library()
        self._engine: EngineProcess | None = None
        self._ids: Array = np.zeros(0)
        values = self._file.plain_values
        self._gives_logits = (
            values.get(f"metadata.{values.get(ARCHITECTURE_KEY)}.attention.causal") is not False
        )

    def call(self, arguments: Arguments) -> Any:
        self._started(arguments).ask("decode", None)
        return self._result()

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        engine = self._started(arguments)
        pauses: dict[tuple[int, bool], list[Step]] = defaultdict(list)
        for step in self._steps:
            pauses[(step.before or step.tensor).number, bool(step.before)].append(step)

        def at_pause(number: int, is_before: bool, name: str) -> None:
            if name != self._nodes[number].name:
                raise TensorQLError(f"llama.cpp builds another graph for the same tokens, from '{name}' on")
            for step in pauses[number, is_before]:
                self._tap(recorder, step)

        numbers = [
            {number for number, is_before in pauses if is_before == wanted} for wanted in (True, False)
        ]
        engine.ask("decode", numbers, at_pause=at_pause)
        last = [self._steps[-1].name]
        results = self._result().items()
        return {key: recorder.tap(name_at(ROOT, (key,)), values, inputs=last) for key, values in results}

    def weights(self) -> Snapshot:
        return self._file

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _started(self, arguments: Arguments) -> EngineProcess:
        ids = token_ids(arguments, "llama.cpp")
        if self._engine and np.array_equal(ids, self._ids):
            return self._engine
        self.close()
        self._ids = ids
        self._n_positions: int = ids.shape[1]
        self._engine = engine = EngineProcess(self._library, self._path)
        engine.ask("open", str(self._library))
        n_tokens = engine.ask("load", self._path)
        if not 0 <= ids.min() <= ids.max() < n_tokens:
            span = f"{ids.min()} to {ids.max()}"
            raise TensorQLError(f"the token ids run from {span}, but '{self._path}' has {n_tokens:,} tokens")
        engine.ask("prepare", ids.tolist(), self._gives_logits, default_workers())
        self._nodes = nodes_of(engine.ask("decode", None))
        self._steps = steps_of(self._nodes, set(self._file.catalog.name.tolist()))
        self._result_shape = (*ids.shape, engine.ask("width"))
        read = (node.nbytes for step in self._steps for node in _nodes_read(step))
        self._shared = engine.share(max(4 * int(np.prod(self._result_shape)), *read))
        return engine

    def _result(self) -> dict[str, Array]:
        assert self._engine
        self._engine.ask("read_result")
        values = np.ndarray(self._result_shape, np.float32, self._shared)
        return {"logits" if self._gives_logits else "last_hidden_state": values}

    def _read(self, node: Node) -> Array:
        """The array is a view of the shared memory, which the next read overwrites."""
        assert self._engine
        self._engine.ask("read", node.number)
        dtype = dtype_named(TYPES[node.type])
        return dtype.to_numpy(np.ndarray(node.shape, dtype.storage, self._shared, strides=node.strides))

    def _tap(self, recorder: Recorder, step: Step) -> None:
        assert self._engine
        held = self._read(step.tensor).transpose(step.axes)
        n_sequences = len(self._ids)
        if step.role in _ATTENTION and len(held) < n_sequences:
            # A model with no cache has its sequences one after another, and a mask keeps them apart.
            held = held.reshape(held.shape[1], n_sequences, -1, held.shape[3]).swapaxes(0, 1)
        repeats = 1
        if step.role in ("key", "value"):
            # The cache has room for more tokens, and several heads of the query may share one of its own.
            assert step.before
            held = held[:, :, : self._n_positions]
            repeats = _n_heads(step.before) // held.shape[1]
        value = held.repeat(repeats, 1) if repeats > 1 else held
        value = value / np.float32(step.factor) if step.factor != 1 else value
        taken = recorder.tap(
            step.name,
            value,
            kind="input" if step.before else "output",
            op=" ".join(step.ops),
            node=_described(step),
            inputs=[each.name for each in step.inputs],
            weights=step.weights,
            noise=step.noise,
            precision=step.precision.name if step.precision.epsilon else None,
        )
        if taken is not value:
            held[...] = taken[:, ::repeats] * step.factor if step.before else taken
            self._engine.ask("write", step.tensor.number)
        if step.attention:
            self._of_attention = self._settings_of(step.attention)
        if step.role == "attention":
            recorder.rows[-1].facts[SETTINGS] = self._of_attention

    def _settings_of(self, attention: Attention) -> dict[str, object]:
        n_tokens = self._n_positions
        hidden = 0.0
        if attention.mask:
            hidden = float((self._read(attention.mask)[..., :n_tokens, :n_tokens] <= MASK_FILL).mean())
        return attention_settings(hidden, attention.scale)


def _n_heads(node: Node) -> int:
    return node.shape[2 if node.op == "FLASH_ATTN_EXT" else 1]


def _nodes_read(step: Step) -> list[Node]:
    mask = step.attention.mask if step.attention else None
    return [step.tensor, mask] if mask else [step.tensor]


def _described(step: Step) -> str:
    """Name the engine's own operators and weights. What enters attention is named by what computed it."""
    if step.before and len(step.inputs) == 1:
        (source,) = step.inputs
        source = source.inputs[0] if step.factor != 1 and source.inputs else source
        return f"{source.tensor.name} ({_described(source)})"
    weights = f" with {', '.join(step.weights)}" if step.weights else ""
    return (
        ", ".join(f"{op} (the tanh approximation)" if op in _TANH_FORMS else op for op in step.ops) + weights
    )
