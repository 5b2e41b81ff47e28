"""An export writes a snapshot in one of these formats."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing

from tensorql.core.task import TaskRunner
from tensorql.formats.export.writer import FormatWriter, Part, WriteTask, tasks
from tensorql.formats.mindspore.writer import MindSporeWriter
from tensorql.formats.npz.writer import NpzWriter
from tensorql.formats.safetensors.writer import SafetensorsWriter
from tensorql.formats.zarr.writer import ZarrWriter
from tensorql.io.atomic import replacing
from tensorql.io.local_file import reading

WRITERS: dict[str, type[FormatWriter]] = {
    writer.name: writer for writer in (SafetensorsWriter, NpzWriter, ZarrWriter, MindSporeWriter)
}


def export(writer: FormatWriter, target: str, executor: TaskRunner, inputs: Iterable[str] = ()) -> None:
    """Write the export to `target`. A new file has no wider permissions than the files in `inputs`."""
    with replacing(target, is_folder=writer.marker is not None, clear_abandoned=True, inputs=inputs) as draft:
        empty = WriteTask(draft, target, (), writer.needs_checksums)
        work = tasks(_with_folders(writer.parts(), draft), empty)
        with closing(executor.run(work, "export", int(writer.catalog.nbytes.sum()))) as results:
            checksums = [checksum for result in results for checksum in result]
        with reading():
            for task in tasks(writer.closing_parts(checksums), empty):
                task.run()
        writer.check(draft)


def count_tasks(writer: FormatWriter) -> int:
    return sum(1 for _ in tasks(writer.parts(), WriteTask("", "", (), False)))


def _with_folders(parts: Iterable[Part], draft: str) -> Iterator[Part]:
    made = ""
    for part in parts:
        folder = os.path.dirname(part.file)
        if folder != made:
            os.makedirs(os.path.join(draft, folder), exist_ok=True)
            made = folder
        yield part
