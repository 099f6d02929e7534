"""Where tests differ on Windows."""

import os
import re
import shlex
from pathlib import Path

import pytest

IS_WINDOWS = os.name == "nt"
# A symbolic link, wherever one can be made.
link_to = Path.hardlink_to if IS_WINDOWS else Path.symlink_to


def shell_words(line):
    """A backslash escapes nothing in Windows' shells, and a single quote does not quote."""
    return shlex.split(re.sub(r"[\\']", r"\\\g<0>", line) if IS_WINDOWS else line)


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows {reason}")


needs_pty = not_on_windows("has no pseudo-terminals")
needs_links = not_on_windows("has no symbolic links by default")
needs_sigterm = not_on_windows("has no SIGTERM")
replaces_open_file = not_on_windows("lets no open file be replaced")
