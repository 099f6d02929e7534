import struct
import tracemalloc
from contextlib import ExitStack, closing

import gguf
import numpy as np
import pytest
from llama_cpp import Llama as Stock

from pykls.cli.inspect import _describe
from pykls.gguf import rewrite as rewriting
from pykls.gguf.atomic import check_not_in_use
from pykls.gguf.rewrite import rewrite
from pykls.gguf.shards import open_model
from tests.conftest import TINY
from tests.helpers.tiny_models import write_model
from tests.helpers.windows import IS_WINDOWS, link_to

ENTRIES = {"ours.number": 7, "ours.text": "é", "ours.array": np.arange(5, dtype=np.int16)}


def string(text):
    return struct.pack("<Q", len(text)) + text


def odd_file(path, alignment, tensor_type=200, elements=24, extra=b"", extra_keys=0):
    """What the gguf package cannot write: empty arrays, bad UTF-8, an unknown tensor type."""
    keys = [
        string(b"general.alignment") + struct.pack("<II", 4, alignment),
        string(b"empty.strings") + struct.pack("<IIQ", 9, 8, 0),
        string(b"empty.floats") + struct.pack("<IIQ", 9, 6, 0),
        string(b"latin1") + struct.pack("<I", 8) + string(b"caf\xe9"),
    ]
    tensor = string(b"t") + struct.pack("<IQIQ", 1, elements, tensor_type, 0)
    counts = struct.pack("<IQQ", 3, 1, len(keys) + extra_keys)
    header = b"GGUF" + counts + b"".join(keys) + extra + tensor
    path.write_bytes(header + bytes(-len(header) % alignment) + bytes(range(1, 25)))
    return path


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {
        key: b"".join(part.tobytes() for part in field.parts)
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    return fields, {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_adding_and_removing_keys_is_an_exact_round_trip(tmp_path, alignment):
    original = odd_file(tmp_path / "a.gguf", alignment)
    added = open_model(rewrite(open_model(original), tmp_path / "b.gguf", "ours.", ENTRIES))
    start = added.tensors["t"].start
    assert (start % alignment, added.path.read_bytes()[start:]) == (0, bytes(range(1, 25)))
    assert rewrite(added, tmp_path / "c.gguf", "ours.", {}).read_bytes() == original.read_bytes()


def test_replaced_keys_stand_once_and_all_else_keeps_its_bytes(tiny_path, tmp_path):
    first = rewrite(open_model(tiny_path), tmp_path / "a.gguf", "ours.", ENTRIES)
    second = rewrite(open_model(first), tmp_path / "b.gguf", "ours.", {"ours.number": 8})
    assert gguf.GGUFReader(first).fields["ours.array"].contents() == [0, 1, 2, 3, 4]
    assert gguf.GGUFReader(second).fields["ours.number"].contents() == 8
    fields, tensors = contents(second)
    del fields["ours.number"]
    assert (fields, tensors) == contents(tiny_path)


def test_a_split_file_is_rewritten_as_a_set(tmp_path):
    write_model(tmp_path / "m.gguf", split_max_tensors=12, small_first_shard=True)
    shards = sorted(tmp_path.iterdir())
    first = rewrite(open_model(shards[1]), tmp_path / "out.gguf", "ours.", ENTRIES)
    written = sorted(tmp_path.glob("out-*"))
    assert (first.name, open_model(first).metadata["ours.text"]) == ("out-00001-of-00003.gguf", "é")
    assert [each.read_bytes() for each in written[1:]] == [each.read_bytes() for each in shards[1:]]
    assert Stock(str(first), **TINY)("Q", max_tokens=1)["choices"]


def test_an_output_that_a_chat_has_open_is_never_lost(tiny_path, tmp_path):
    output = write_model(tmp_path / "out.gguf", "qwen2")
    with closing(Stock(str(output), **TINY)), ExitStack() as stack:
        if IS_WINDOWS:
            with output.open("rb"), pytest.raises(OSError, match="close the program"):
                check_not_in_use([output])
            stack.enter_context(pytest.raises(OSError, match=r"in use.*the result is .*new-"))
        rewrite(open_model(tiny_path), output, "pykls.", {})
    kept = [path.read_bytes() == tiny_path.read_bytes() for path in sorted(tmp_path.iterdir())]
    assert kept == ([True, False] if IS_WINDOWS else [True])


def test_the_input_is_never_the_output(tmp_path):
    path = odd_file(tmp_path / "a.gguf", 32)
    link_to(tmp_path / "soft.gguf", path)
    (tmp_path / "hard.gguf").hardlink_to(path)
    for name in ("a.gguf", "soft.gguf", "hard.gguf"):
        with pytest.raises(ValueError, match="is the input"):
            rewrite(open_model(path), tmp_path / name, "ours.", ENTRIES)
    with pytest.raises(ValueError, match="does not exist"):
        rewrite(open_model(path), tmp_path / "absent/b.gguf", "ours.", ENTRIES)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_in_the_last_shard_leaves_nothing(tmp_path, monkeypatch, failure):
    write_model(tmp_path / "m.gguf", split_max_tensors=12)
    before, read = {path: path.read_bytes() for path in tmp_path.iterdir()}, rewriting._read

    def failing(source, span):
        if "00002-of" in source.name and len(span) > 1000:
            raise failure
        return read(source, span)

    monkeypatch.setattr(rewriting, "_read", failing)
    with pytest.raises(type(failure)):
        rewrite(open_model(min(before)), tmp_path / "out.gguf", "ours.", ENTRIES)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_memory_is_flat_on_a_large_vocabulary_and_a_huge_file(tmp_path):
    tokens = string(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 256_000)
    tokens += string(b"token") * 256_000
    path = odd_file(tmp_path / "a.gguf", 32, 0, 5 * 2**28, extra=tokens, extra_keys=1)
    with path.open("rb+") as file:
        file.truncate(6 * 2**30)
    tracemalloc.start()
    facts = _describe(open_model(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (facts["vocabulary"], facts["parameters"]) == (256_000, 5 * 2**28)
    assert peak < 2**20
