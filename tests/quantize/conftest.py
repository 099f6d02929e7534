import json

import pytest

from tests.helpers.scripts import prose
from tests.quantize.helpers import invoke


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    lines = (json.dumps({"text": prose(400, seed).decode()}) for seed in range(60))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def run(text):
    def run(source, *arguments, text=text):
        given = ["--text", text] if text else []
        return invoke("quantize", source, "--tokens", 4096, "-t", 1, *given, *arguments)

    return run
