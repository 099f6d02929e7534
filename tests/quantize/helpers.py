import json
from pathlib import Path

from click.testing import CliRunner

from pykls.cli import cli
from pykls.gguf.shards import open_model
from pykls.hub.cache import cache_folder


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def files_of(result):
    return json.loads(result.stdout)["files"]


def types_of(path):
    return {name: ref.tensor.type_name for name, ref in open_model(Path(path)).tensors.items()}


def left_in_cache():
    return list(cache_folder().glob("quantize/*"))
