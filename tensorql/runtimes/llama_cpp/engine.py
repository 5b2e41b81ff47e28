"""This script is the child process in which llama.cpp runs, so that a crash there ends nothing else.

It imports only the standard library. `process.py` starts it, and sends it commands. Values pass through a
file that both have mapped. The layouts of llama.cpp's structures change between builds, so each one that is
assumed here is checked first.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int8, c_int32, c_int64, c_size_t, c_void_p
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_ROOM = 1024
"""A structure of parameters is passed as a block of this many bytes, which is more than any build reads."""
_DEFAULT_SIZES = (512, 2048, 512, 1)
"""The context's parameters start with `n_ctx`, `n_batch`, `n_ubatch` and `n_seq_max`, with these defaults."""
_BEFORE_CACHE_TYPES = struct.pack("PPii", 0, 0, 1, 1)
"""These are `cb_eval`, its user data, and the cache's two types, which are float16."""
_UNSPECIFIED_KINDS = struct.pack("3i", -1, -1, -1)
"""These are the kinds of rotary scaling, of pooling and of attention."""
_CACHE_PADDING = 256


class Block(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * _ROOM),)


class Node(ctypes.Structure):
    """This is `ggml_tensor`."""


Node._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", c_void_p * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
)


class Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
    )


class Arena(ctypes.Structure):
    """This is `ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, Arena),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_transpose": (c_void_p, c_void_p, c_void_p),
    "ggml_get_name": (c_void_p, c_void_p),
    "ggml_op_desc": (c_char_p, c_void_p),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_buffer_name": (c_char_p, c_void_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "llama_backend_init": (None,),
    "llama_model_default_params": (Block,),
    "llama_model_load_from_file": (c_void_p, c_char_p, Block),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_n_embd": (c_int32, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_context_default_params": (Block,),
    "llama_init_from_model": (c_void_p, c_void_p, Block),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_set_embeddings": (None, c_void_p, c_bool),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_batch_init": (Batch, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits_ith": (c_void_p, c_void_p, c_int32),
    "llama_get_embeddings_ith": (c_void_p, c_void_p, c_int32),
}
"""Each function has its result's type, and then those of its arguments."""


class Engine:
    def __init__(self, parent: Connection, shared_file: int) -> None:
        self._parent = parent
        self._shared_file = shared_file
        self._callback = Callback(self._at_node)
        self._addresses: list[int] = []
        self._described: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}
        self._pauses: tuple[set[int], set[int]] | None = None

    def serve(self, last_command: str | None = None) -> None:
        while True:
            try:
                command, *arguments = self._parent.recv()
            except EOFError:
                os._exit(0)
            if command == last_command:
                return
            self._parent.send(("done", getattr(self, command)(*arguments)))

    def open(self, library: str) -> None:
        try:
            self._api: Any = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(self._api, name)
                function.restype = result
                function.argtypes = arguments
        except OSError as error:
            self._fail(f"the library cannot be loaded: {error}")
        except AttributeError:
            self._fail(f"the library has no {name}, so it is too old, too new or not llama.cpp")
        self._check_nodes()
        self._parameters = bytearray(self._api.llama_context_default_params())
        self._callback_at = self._parameters.find(_BEFORE_CACHE_TYPES)
        if self._callback_at < 0 or struct.unpack_from("4I", self._parameters) != _DEFAULT_SIZES:
            self._fail("the library's llama_context_params has an unknown layout")
        if not self._api.ggml_backend_reg_count():  # In some builds, each backend is a library of its own.
            self._api.ggml_backend_load_all_from_path(os.fsencode(os.path.dirname(library)))
        self._api.llama_backend_init()

    def load(self, path: str) -> int:
        """Return the number of tokens."""
        api = self._api
        self._model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
        if not self._model:
            self._fail("the file does not load")
        self._n_tokens = int(api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model)))
        return self._n_tokens

    def prepare(self, ids: list[list[int]], gives_logits: bool, n_threads: int) -> None:
        """Make a context that takes all the tokens in one pass, and gives a result for each."""
        api = self._api
        count = len(ids) * len(ids[0])
        room = len(ids) * -(-len(ids[0]) // _CACHE_PADDING) * _CACHE_PADDING
        parameters = self._parameters.copy()
        struct.pack_into("4I", parameters, 0, room, count, count, len(ids))
        struct.pack_into("P", parameters, self._callback_at, ctypes.cast(self._callback, c_void_p).value)
        if not gives_logits:
            if (kinds_at := parameters.find(_UNSPECIFIED_KINDS, 0, self._callback_at)) < 0:
                self._fail("the library's llama_context_params has an unknown layout")
            struct.pack_into("2i", parameters, kinds_at, -1, 0)
        self._context = api.llama_init_from_model(self._model, Block.from_buffer(parameters))
        if not self._context:
            self._fail("the file loads, but no context can be made for it")
        api.llama_set_n_threads(self._context, n_threads, n_threads)
        api.llama_set_embeddings(self._context, not gives_logits)
        self._row_of = api.llama_get_logits_ith if gives_logits else api.llama_get_embeddings_ith
        self._width = self._n_tokens if gives_logits else api.llama_model_n_embd(self._model)
        self._batch = batch = api.llama_batch_init(count, 0, 1)
        for sequence, tokens in enumerate(ids):
            for position, token in enumerate(tokens):
                at = batch.n_tokens
                batch.token[at] = token
                batch.pos[at] = position
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = sequence
                batch.logits[at] = 1
                batch.n_tokens += 1

    def decode(self, pauses: tuple[set[int], set[int]] | None) -> list[dict[str, Any]]:
        """Pause before the first of these nodes, and after the second. Return the graph.

        With no pauses, llama.cpp computes the graph in one piece, with all its fusions.
        """
        self._pauses = pauses
        self._addresses.clear()
        self._described.clear()
        self._numbers.clear()
        if memory := self._api.llama_get_memory(self._context):
            self._api.llama_memory_clear(memory, True)
        if code := self._api.llama_decode(self._context, self._batch):
            self._fail(f"llama_decode fails with code {code}")
        if not self._described:
            self._fail("the library never calls cb_eval, so its llama_context_params has an unknown layout")
        return self._described

    def share(self, size: int) -> None:
        self._shared = mmap.mmap(self._shared_file, size)
        self._start = ctypes.addressof(c_char.from_buffer(self._shared))

    def width(self) -> int:
        return int(self._width)

    def read_result(self) -> None:
        length = 4 * self._width
        for at in range(self._batch.n_tokens):
            if not (row := self._row_of(self._context, at)):
                self._fail("the model gives no result for its tokens")
            ctypes.memmove(self._start + at * length, row, length)

    def read(self, number: int) -> None:
        address = self._addresses[number]
        self._api.ggml_backend_tensor_get(address, self._start, 0, self._api.ggml_nbytes(address))

    def write(self, number: int) -> None:
        address = self._addresses[number]
        self._api.ggml_backend_tensor_set(address, self._start, 0, self._api.ggml_nbytes(address))

    def _at_node(self, address: int, is_asked: bool, user_data: int) -> bool:
        """llama.cpp asks whether a node is wanted, and if so calls again once it has computed it."""
        try:
            number = self._number(address)
        except Exception as error:  # ctypes would print it, and go on without the node.
            self._fail(f"a node of its graph cannot be read: {error!r}")
        if self._pauses is None:
            return False
        if number in self._pauses[0 if is_asked else 1]:
            self._parent.send(("paused", (number, is_asked, self._described[number]["name"])))
            self.serve("resume")
        return True

    def _number(self, address: int) -> int:
        """Tensors are numbered as they are first met, each after its sources."""
        if address not in self._numbers:
            node = Node.from_address(address)
            buffer = node.buffer and self._api.ggml_backend_buffer_name(node.buffer)
            described = {
                "name": node.name.decode(errors="replace"),
                "op": self._api.ggml_op_desc(address).decode(),
                "type": self._api.ggml_type_name(node.type).decode(),
                "shape": tuple(reversed(node.ne)),
                "strides": tuple(reversed(node.nb)),
                "nbytes": self._api.ggml_nbytes(address),
                # A cast names itself as its destination.
                "sources": [None if at in (None, address) else self._number(at) for at in node.src],
                "viewed": node.view_src and self._number(node.view_src),
                "parameters": struct.unpack("16f", node.op_params),
                "buffer": (buffer or b"").decode(),
            }
            self._numbers[address] = len(self._addresses)
            self._addresses.append(address)
            self._described.append(described)
        return self._numbers[address]

    def _check_nodes(self) -> None:
        api = self._api
        arena = api.ggml_init(Arena(1 << 16, None, True))
        matrix = api.ggml_new_tensor_2d(arena, 0, 3, 5)
        address = api.ggml_transpose(arena, matrix)
        node = Node.from_address(address)
        found = node.ne[:2], node.nb[:2], node.src[0], node.view_src, api.ggml_get_name(address) - address
        if found != ([5, 3], [12, 4], matrix, matrix, Node.name.offset):
            self._fail("the library's ggml_tensor has an unknown layout")

    def _fail(self, message: str) -> NoReturn:
        self._parent.send(("failed", message))
        os._exit(1)


if __name__ == "__main__":
    Engine(Connection(int(sys.argv[1])), int(sys.argv[2])).serve()
