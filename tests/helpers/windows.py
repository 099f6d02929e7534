"""What tests cannot do on Windows."""

import os

import pytest

IS_WINDOWS = os.name == "nt"


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows {reason}")


needs_pty = not_on_windows("has no pseudo-terminals")
needs_links = not_on_windows("has no symbolic links by default")
replaces_open_file = not_on_windows("lets no open file be replaced")
