import pytest

from pykls.convert.conversion import convert
from pykls.gguf.header import read_header
from tests.helpers.checkpoints import write_checkpoint


def general(folder, card, name="tiny", type_name="F16"):
    (write_checkpoint(folder) / "README.md").write_bytes(card)
    convert(folder, folder / "model.gguf", type_name, name)
    metadata = read_header(folder / "model.gguf").metadata
    return {key.removeprefix("general."): value for key, value in metadata.items()}


def test_a_quantized_file_has_its_sources_name_and_licence(tmp_path):
    card = b"---\r\nlicense: other\r\nlicense_name: ours\r\nlicense_link: LICENSE\r\n---\r\n# Hi"
    expected = {
        **{"license": "other", "license.name": "ours", "license.link": "LICENSE"},
        **{"name": "Tiny2-70K-Instruct-v0.1", "basename": "Tiny2", "size_label": "70K"},
        **{"finetune": "Instruct", "version": "v0.1"},
    }
    assert general(tmp_path, card, expected["name"], "Q8_0").items() >= expected.items()


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (b"---\nlicense:\n\t- mit\n\t- apache-2.0\n---\n", "mit,apache-2.0"),
        (b"\xef\xbb\xbf---\nlicense: mit\n---", "mit"),
        (b"# A model\nlicense: mit\n", None),
        (b"---\ntags: [a]\n---\n", None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_licence_comes_from_the_front_matter(tmp_path, card, expected):
    assert general(tmp_path, card).get("license") == expected


@pytest.mark.parametrize("front", [b"license: [mit", b"license: {a: b}", b"- mit"])
def test_a_bad_card_costs_only_the_licence(tmp_path, front):
    with pytest.warns(match="README.md"):
        assert "license" not in general(tmp_path, b"---\n" + front + b"\n---\n")
