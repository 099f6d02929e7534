import errno
import json
import re

import pytest

from pykls import Llama, resolve
from pykls.gguf.header import read_header
from pykls.hub import quants
from tests.conftest import TINY
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.tiny_models import write_model

LISTING = [
    "README.md",
    "imatrix.gguf",
    "mmproj-F16.gguf",
    "mmproj-model-Q8_0.gguf",
    "model.imatrix.gguf",
    "Qwen2-Model-Q4_K_M.gguf",
    "Qwen2-Model-Q4_K_S.gguf",
    "Qwen2-Model-IQ4_XS.gguf",
    "Qwen2-Model-UD-Q4_K_XL.gguf",
    "Qwen2-Model-UD-Q6_K.gguf",
    "qwen2-model.q6_k.gguf",
    "Qwen2-Model-Q5_0-imatrix.gguf",
    "BF16/Qwen2-Model-BF16-00002-of-00002.gguf",
    "BF16/Qwen2-Model-BF16-00001-of-00002.gguf",
    "Q2_K/model.gguf",
    "Qwen2-Model-Q4_K_S-00001-of-00002.gguf",
    "mmproj/f16.gguf",
    "MTP/Qwen2-Model-Q8_0-MTP.gguf",
]


def choose(tag, listing=LISTING):
    return quants.choose("org/repo", quants.model_files(listing), tag)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "Qwen2-Model-Q4_K_M.gguf"),
        ("q4_k_m", "Qwen2-Model-Q4_K_M.gguf"),
        ("UD-Q4_K_XL", "Qwen2-Model-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Qwen2-Model-UD-Q4_K_XL.gguf"),
        ("Q6_K", "qwen2-model.q6_k.gguf"),
        ("Q5_0", "Qwen2-Model-Q5_0-imatrix.gguf"),
        ("bf16", "BF16/Qwen2-Model-BF16-00001-of-00002.gguf"),
        ("Q4_K_S", "Qwen2-Model-Q4_K_S.gguf"),
        ("Q2_K", "Q2_K/model.gguf"),
        ("Qwen2-Model-IQ4_XS.gguf", "Qwen2-Model-IQ4_XS.gguf"),
    ],
)
def test_a_tag_matches_whole_in_any_case(tag, expected):
    assert choose(tag) == expected


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_XS", "F16", "Q8_0", "imatrix"])
def test_no_match_lists_the_choices(tag):
    choices = "BF16, IQ4_XS, Q2_K, Q4_K_M, Q4_K_S, Q5_0, Q6_K, UD-Q4_K_XL, UD-Q6_K"
    with pytest.raises(ValueError, match=f"no {tag} model.*: {choices}$"):
        choose(tag)


@pytest.mark.parametrize(
    "draft",
    ["dspark-m-Q4_K_M", "DSpark/m-Q4_K_M", "dflash-m-Q4_K_M", "m-DSpark-Q4_K_M", "m-mtp-Q4_K_M"],
)
def test_a_draft_is_not_taken_for_the_model(draft):
    listing = [f"{draft}.gguf", "m-Q8_0.gguf"]
    assert choose(None, listing) == "m-Q8_0.gguf"
    with pytest.raises(ValueError, match=r"no Q4_K_M model.*: Q8_0$"):
        choose("Q4_K_M", listing)
    assert choose("Q4_K_M", [*listing, "m-Q4_K_M.gguf"]) == "m-Q4_K_M.gguf"


def test_a_model_with_a_draft_head_built_in_can_be_had():
    name = "m-mtp-Q4_K_M.gguf"
    assert choose(None, [name]) == choose(name, [name, "m-Q8_0.gguf"]) == name
    assert quants.model_files(["dspark-m-Q8_0.gguf", "model.safetensors"]) == []


def test_the_only_model_is_the_default():
    assert choose(None, ["imatrix.gguf", "mmproj-F16.gguf", "weights.gguf"]) == "weights.gguf"


@pytest.mark.parametrize(
    ("tag", "name"), [("F16", "m-fp16.gguf"), ("Q4_K_M", "m_Q4_K_M_imat.gguf")]
)
def test_other_spellings_of_a_tag_are_found(tag, name):
    assert choose(tag, [name, "m-Q8_0.gguf"]) == name


def test_two_models_with_one_tag_are_not_guessed_between():
    with pytest.raises(ValueError, match=r"several.*1b-Q4_0\.gguf, 8b-Q4_0\.gguf"):
        choose("Q4_0", ["1b-Q4_0.gguf", "8b-Q4_0.gguf"])


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "split").mkdir()
    write_model(tmp_path / "split/m-Q8_0.gguf", split_max_tensors=12, small_first_shard=True)
    return sorted((tmp_path / "split").iterdir())


def test_a_repository_is_fetched_once_and_then_needs_no_network(hub, tiny_path):
    path = resolve("org/repo:q4_k_m")
    assert path.read_bytes() == tiny_path.read_bytes()
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    requests = hub.requests
    assert resolve("org/repo:Q4_K_M") == path
    assert hub.requests == requests


def test_a_draft_that_an_earlier_release_noted_is_forgotten(hub, tiny_path, tmp_path):
    path = resolve("org/repo")
    (draft := tmp_path / "dspark-m-Q4_K_M.gguf").write_bytes(tiny_path.read_bytes())
    (tmp_path / "cache/models/org--repo/DEFAULT.path").write_text(str(draft))
    assert resolve("org/repo") == path


def test_a_conversion_fetches_the_generation_config_and_the_card(hub, tmp_path):
    files = {path.name: path.read_bytes() for path in write_checkpoint(tmp_path / "c").iterdir()}
    files["README.md"] = b"---\nlicense: mit\n---\n"
    hub.repositories["org/tuned"] = files | {"generation_config.json": b'{"top_k": 7}'}
    metadata = read_header(resolve("org/tuned:F16")).metadata
    assert (metadata["general.sampling.top_k"], metadata["general.license"]) == (7, "mit")


def test_a_download_to_a_full_disk_names_the_cache(hub, tmp_path, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", download)
    with pytest.raises(OSError, match=re.escape(f"{tmp_path / 'hub'}: No space left")):
        resolve("org/repo")


def test_offline_another_spelling_is_found_in_the_hubs_cache(hub):
    path = resolve("org/repo:Q4_K_M")
    hub.is_down = True
    assert resolve("org/repo") == path
    with pytest.raises(ValueError, match=r"unreachable.*no Q8_0"):
        resolve("org/repo:Q8_0")


def test_what_was_found_offline_does_not_become_the_default(hub, tiny_path):
    hub.repositories["org/repo"]["m-Q2_K.gguf"] = tiny_path.read_bytes()
    cached = resolve("org/repo:Q2_K")
    hub.is_down = True
    assert resolve("org/repo") == cached
    hub.is_down = False
    assert resolve("org/repo").name == "m-Q4_K_M.gguf"


def test_shards_in_a_subfolder_are_all_fetched(hub, shards):
    files = {f"Q8_0/{shard.name}": shard.read_bytes() for shard in shards}
    hub.repositories["org/repo"] |= files
    path = resolve("org/repo:Q8_0")
    assert (path.name, hub.downloads) == (shards[0].name, list(files))
    assert Llama(path, **TINY)("Q", max_tokens=1)["usage"]["completion_tokens"] > 0


def test_a_missing_shard_is_refused_before_any_download(hub, shards):
    hub.repositories["org/repo"] |= {shard.name: shard.read_bytes() for shard in shards[:2]}
    with pytest.raises(ValueError, match="lacks the shard m-Q8_0-00003-of-00003"):
        resolve("org/repo:Q8_0")
    assert hub.downloads == []


def test_a_download_that_is_cut_off_is_never_used(hub, tiny_path):
    hub.cuts_transfers = True
    with pytest.raises(ConnectionError, match="cut off"):
        resolve("org/repo")
    hub.is_down = True
    with pytest.raises(ConnectionError, match="unreachable"):
        resolve("org/repo:UD-Q4_K_XL")
    hub.is_down = hub.cuts_transfers = False
    assert resolve("org/repo").read_bytes() == tiny_path.read_bytes()


def test_a_file_damaged_in_the_cache_is_fetched_again(hub, tiny_path):
    resolve("org/repo").write_bytes(b"GGUF")
    assert resolve("org/repo").read_bytes() == tiny_path.read_bytes()


def test_an_unknown_repository_is_named(hub):
    with pytest.raises(ValueError, match="org/nothing is neither a local file nor"):
        resolve("org/nothing")


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    config = json.dumps({"model_type": "falcon"}).encode()
    hub.repositories["org/falcon"] = {"config.json": config, "model.safetensors": b"weights"}
    with pytest.raises(ValueError, match=r"not falcon.*convert_hf_to_gguf\.py"):
        resolve("org/falcon")
    assert hub.downloads == ["config.json"]


def test_a_missing_file_is_not_looked_for_on_the_hub(hub):
    with pytest.raises(ValueError, match=r"does not exist: models.absent\.gguf"):
        resolve("models/absent.gguf")
    assert hub.requests == 0


def test_any_shard_stands_for_its_set(shards):
    assert resolve(shards[1]) == shards[0]
    assert Llama(shards[1], **TINY).model_path == str(shards[0])
    shards[2].unlink()
    with pytest.raises(ValueError, match=r"00003-of-00003\.gguf is missing"):
        resolve(shards[1])


@pytest.mark.parametrize(
    ("tag", "name"),
    [("i1-Q4_K_M", "m.i1-Q4_K_M.gguf"), ("nvfp4", "m-NVFP4.gguf"), ("ZZ9", "m-ZZ9.gguf")],
)
def test_a_prefixed_or_new_type_is_found(tag, name):
    assert choose(tag, [name, "m.Q4_K_M.gguf", "m-Q8_0.gguf"]) == name


@pytest.mark.parametrize(
    ("address", "tag"),
    [
        ("hf.co/org/repo:Q4_K_M", "Q4_K_M"),
        ("huggingface.co/org/repo", None),
        ("https://huggingface.co/org/repo/", None),
        ("https://huggingface.co/org/repo/tree/main", None),
        ("https://huggingface.co/org/repo?local-app=ollama#usage", None),
        ("https://huggingface.co/org/repo?show_file_info=m.gguf", "m.gguf"),
        ("https://huggingface.co/org/repo/resolve/main/a%20b.gguf?download=true", "a b.gguf"),
        ("https://hf.co/org/repo/blob/main/x/m-00002-of-00002.gguf", "x/m-00001-of-00002.gguf"),
    ],
)
def test_an_address_names_a_repository(address, tag):
    assert quants.as_repository(address).groupdict() == {"name": "org/repo", "tag": tag}


def test_all_spellings_lead_to_one_download(hub):
    names = ("org/repo", "hf.co/org/repo:latest", "https://hf.co/org/repo/blob/main/m-Q4_K_M.gguf")
    assert len(set(map(resolve, names))) == len(hub.downloads) == 1


@pytest.mark.parametrize(
    "address", ["https://example.org/m.gguf", "https://hf.co/org/repo/blob/v2/m-Q4_K_M.gguf"]
)
def test_another_address_is_refused_without_a_request(hub, address):
    with pytest.raises(ValueError, match="not the address of a model on the main branch"):
        resolve(address)
    assert hub.requests == 0


def test_a_file_that_is_broken_on_the_hub_is_downloaded_only_once(hub, tiny_path):
    hub.repositories["org/repo"]["m-Q8_0.gguf"] = tiny_path.read_bytes()[:1000]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"truncated[^;]*; the hub's own copy is the same"):
            resolve("org/repo:Q8_0")
    assert hub.downloads == ["m-Q8_0.gguf"]


def test_only_the_damaged_shard_is_fetched_again(hub, shards):
    hub.repositories["org/repo"] |= {shard.name: shard.read_bytes() for shard in shards}
    damaged = resolve("org/repo:Q8_0").with_name(shards[1].name)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    resolve("org/repo:Q8_0")
    assert hub.downloads[3:] == [damaged.name]


@pytest.mark.parametrize("limited", ["GET /api", "HEAD /org", "GET /org"])
def test_a_rate_limit_is_reported_and_not_sat_out(hub, limited):
    hub.limits = limited
    with pytest.raises(ConnectionError, match=r"HTTP 429.*in 240 s"):
        resolve("org/repo")
    assert hub.requests <= 4
    hub.limits = None
    assert resolve("org/repo").name == "m-Q4_K_M.gguf"


def test_a_folder_stands_for_its_only_model(shards):
    folder = shards[0].parent
    (folder / "mmproj-F16.gguf").touch()
    assert resolve(folder) == resolve(str(folder)) == shards[0]
    (folder / "other.gguf").touch()
    with pytest.raises(ValueError, match=r"several models; name one of other\.gguf, m-Q8_0"):
        resolve(folder)
