"""How our child processes start."""

import os
import sys

# A child must import our llama_cpp, and nothing from the user's folder.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from pykls.backend.{} import main; main()"


def child_command(module: str) -> list[str]:
    return [
        sys.executable,
        "-c",
        _PROGRAM.format(module),
        *filter(None, map(os.path.abspath, sys.path)),
    ]
