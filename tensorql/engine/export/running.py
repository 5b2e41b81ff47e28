"""The formats that can be written, and the run of one export."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from tensorql.engine.export.drafts import drafting
from tensorql.engine.export.mindspore import MindSporeWriter
from tensorql.engine.export.npz import NpzWriter
from tensorql.engine.export.parts import Part, Writer, WriteTask, tasks
from tensorql.engine.export.safetensors import SafetensorsWriter
from tensorql.engine.export.zarr import ZarrWriter
from tensorql.engine.runner import Runner, run_task

WRITERS: dict[str, type[Writer]] = {
    writer.name: writer for writer in (SafetensorsWriter, NpzWriter, ZarrWriter, MindSporeWriter)
}


def export(writer: Writer, target: str, runner: Runner) -> None:
    with drafting(target, is_folder=writer.marker is not None) as draft:
        empty = WriteTask(draft, target, (), writer.needs_checksums)
        work = tasks(_with_folders(writer.parts(), draft), empty)
        results = runner.run(work, "export", int(writer.catalog.nbytes.sum()))
        checksums = [checksum for result in results for checksum in result]
        for task in tasks(writer.closing_parts(checksums), empty):
            run_task(task)


def count_tasks(writer: Writer) -> int:
    return sum(1 for _ in tasks(writer.parts(), WriteTask("", "", (), False)))


def _with_folders(parts: Iterable[Part], draft: str) -> Iterator[Part]:
    made = ""
    for part in parts:
        if (folder := os.path.dirname(part.file)) != made:
            os.makedirs(os.path.join(draft, made := folder), exist_ok=True)
        yield part
