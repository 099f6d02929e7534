"""Runs `pykls` on a pseudo-terminal, and reads its screen."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

LINES, COLUMNS = 100, 100
PATIENCE_SECONDS = 120


class Terminal:
    def __init__(self, *arguments, columns=COLUMNS, lines=LINES):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        inherited = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pykls", *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=inherited | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self._screen)

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self._screen.display).rstrip()

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(self.text):
            assert time.monotonic() < deadline, self.text
            if select.select([self._master], [], [], 0.1)[0]:
                self._stream.feed(os.read(self._master, 65536))

    def wait_for_prompt(self, number):
        self.wait_until(lambda text: text.endswith("\n>") and text.count("\n>") == number)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
