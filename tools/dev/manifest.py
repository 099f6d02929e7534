"""The models that the tests and the studies use."""

import json
from pathlib import Path

_MODELS = json.loads((Path(__file__).parents[2] / "models/manifest.json").read_bytes())


def repository(name: str) -> str:
    return str(_MODELS[name]["repository"])


def model(name: str) -> str:
    """As `pykls.resolve` takes it."""
    return f"{repository(name)}:{_MODELS[name]['type']}"
