import struct

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Llama
from pykls.gguf.header import Array, read_header
from tests.conftest import TINY


def test_agrees_with_the_gguf_package(tiny_path):
    header, reference = read_header(tiny_path), gguf.GGUFReader(tiny_path)
    values = {key: field.contents() for key, field in reference.fields.items()}
    found = {k: v.length if isinstance(v, Array) else v for k, v in header.metadata.items()}
    assert found == {
        key: len(value) if isinstance(value, list) else value
        for key, value in values.items()
        if not key.startswith("GGUF.")
    }
    assert {name: (each.shape, each.known_bytes) for name, each in header.tensors.items()} == {
        each.name: (tuple(each.shape), each.n_bytes) for each in reference.tensors
    }


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "it is empty"),
        (lambda _: b"\n<!DOCTYPE html><html>", "web page"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda _: struct.pack("<Q", 9) + b'{"a": {}}', "safetensors"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-1], r"truncated.* of [\d,]+ bytes"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "more than the file holds"),
        (lambda data: data.replace(b"llama", b"lemur", 1), "unknown model architecture"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tiny_path, tmp_path, damage, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny_path.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        Llama(path, **TINY)


@given(length=st.integers(0, 90_000))
def test_every_truncation_is_refused(tiny_path, length):
    path = tiny_path.with_name("truncated.gguf")
    path.write_bytes(tiny_path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"truncated or damaged|not a GGUF"):
        read_header(path)
