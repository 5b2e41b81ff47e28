"""The real shell on a pseudo-terminal, with an emulator to read its screen."""

import signal
import time

import pytest
from support.commands import TENSORQL

pexpect = pytest.importorskip("pexpect")
pyte = pytest.importorskip("pyte")

UP, TAB, ENTER, CTRL_C, CTRL_D = "\x1b[A", "\t", "\r", "\x03", "\x04"


class Terminal:
    def __init__(self, *arguments, columns=80, rows=40, command=TENSORQL, **options):
        self.process = pexpect.spawn(
            command[0],
            [*command[1:], *arguments],
            dimensions=(rows, columns),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self.process.send
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    @property
    def line(self):
        """What stands before the cursor."""
        return self.screen.display[self.screen.cursor.y][: self.screen.cursor.x]

    def wait_until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting at this screen:\n{self.text}"
            try:
                self._stream.feed(self.process.read_nonblocking(1 << 16, 0.05))
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                pytest.fail(f"the shell ended at this screen:\n{self.text}")

    def type(self, keys, *, line=None, shows=""):
        """Send keys, then wait until the cursor's line is `line` and the screen holds `shows`."""
        self.process.send(keys)
        self.wait_until(lambda: line in (None, self.line) and shows in self.text)

    def run(self, statement, shows):
        self.type(statement + ENTER, line="tql> ", shows=shows)

    def exit_code(self):
        self.process.expect(pexpect.EOF, timeout=60)
        self.process.close()
        return self.process.exitstatus
