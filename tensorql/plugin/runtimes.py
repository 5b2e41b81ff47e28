"""This module exports what another package needs to add a runtime to `locate`.

It writes a function that opens its kind of model, and names it under the entry point group
`tensorql.runtimes`. docs/internals/runtimes.md has an example.
"""

from tensorql.capture.recorder import Recorder
from tensorql.formats.live import from_object as snapshot_of
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.runtime import Arguments, Request, Runtime

__all__ = ["Arguments", "Recorder", "Request", "Runtime", "as_numpy", "snapshot_of"]
