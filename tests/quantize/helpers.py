import json
from pathlib import Path

from click.testing import CliRunner

from pykls.cli import cli
from pykls.gguf.rewrite import rewrite
from pykls.gguf.shards import open_model
from pykls.hub.cache import cache_folder
from pykls.quantize import quantizer


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def files_of(result):
    return json.loads(result.stdout)["files"]


def types_of(path):
    return {name: ref.tensor.type_name for name, ref in open_model(Path(path)).tensors.items()}


def left_in_cache():
    return list(cache_folder().glob("quantize/*"))


def silence(model):
    ref = model.tensors["blk.0.ffn_down.weight"]
    with model.path.open("r+b") as file:
        file.seek(ref.start)
        file.write(bytes(ref.tensor.known_bytes))
    return model.path


def spoil_our_file(monkeypatch):
    def spoilt(model, output, prefix, entries, tensors=()):
        written = rewrite(model, output, prefix, entries, tensors)
        return silence(open_model(written)) if tensors else written

    monkeypatch.setattr(quantizer, "rewrite", spoilt)
