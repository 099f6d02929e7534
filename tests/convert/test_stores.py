"""Models that ollama, LM Studio and llama.cpp have, in folders laid out as theirs are."""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from pykls import resolve
from pykls.chat.defaults import sampling_defaults
from pykls.chat.formatter import Formatter
from pykls.chat.template import template_of
from pykls.convert.resolve import open_named
from pykls.hub import ollama
from tests.cli.test_models import listed, models
from tests.helpers.tiny_models import write_model

LIBRARY = "manifests/registry.ollama.ai/library"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>{{ end }}"
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(autouse=True)
def home(hub, tmp_path, monkeypatch):
    for name in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE"):
        monkeypatch.delenv(name)
    for name in (
        "HOME",
        "USERPROFILE",
        "APPDATA",
        "LOCALAPPDATA",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
    ):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(ollama, "SERVICE_FOLDER", tmp_path / "service")
    return tmp_path


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data.read_bytes() if isinstance(data, Path) else data
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


@pytest.fixture
def pull(home, tiny_path):
    def make(manifest, root=home / ".ollama/models", model=tiny_path, **texts):
        layers = []
        for kind, data in {"model": model.read_bytes(), **texts}.items():
            digest = hashlib.sha256(raw := data if kind == "model" else data.encode()).hexdigest()
            put(root / f"blobs/sha256-{digest}", raw)
            media = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media, "digest": f"sha256:{digest}"})
        put(root / manifest, {"layers": layers})
        return root / "blobs" / layers[0]["digest"].replace(":", "-")

    return make


@pytest.fixture
def bare(home):
    return write_model(home / "bare.gguf", template=None)


def prompt(name, *messages):
    return Formatter(template_of(open_named(name))).render(messages)


@pytest.mark.parametrize(
    ("manifest", "names"),
    [
        (f"{LIBRARY}/llama3.2/latest", ["llama3.2:latest", "Llama3.2", "library/llama3.2"]),
        (f"{LIBRARY}/qwen3/4b", ["qwen3:4b", "https://ollama.com/library/qwen3:4b"]),
        ("manifests-v2/ollama.com/me/mine/latest", ["me/mine:latest", "me/mine"]),
        ("manifests/hf.co/org/repo/Q8_0", ["hf.co/org/repo:Q8_0", "org/repo:q8_0"]),
        ("manifests/host.lan/team/m/v1", ["host.lan/team/m:v1"]),
    ],
)
def test_ollamas_names_lead_to_its_blob(hub, pull, manifest, names):
    blob = pull(manifest)
    assert {resolve(name) for name in names} == {blob}
    assert (open_named(names[-1]).name, listed()) == (names[0], {names[0]: "ollama"})
    assert hub.requests == 0


def test_the_services_store_is_read_unless_another_is_chosen(pull, home, monkeypatch):
    service, chosen = (pull(f"{LIBRARY}/m/latest", home / each) for each in ("service", "chosen"))
    assert resolve("m") == service
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "chosen"))
    assert resolve("m") == chosen


def test_a_list_of_manifests_leads_to_the_gguf_that_was_pulled(pull, home):
    blob = pull("blobs/sha256-c")
    formats = {"a": "safetensors", "b": "gguf", "c": "gguf"}
    manifests = [{"digest": f"sha256:{key}", "format": kind} for key, kind in formats.items()]
    put(home / ".ollama/models/manifests-v2/ollama.com/library/m/latest", {"manifests": manifests})
    assert resolve("m") == blob


def test_a_file_comes_before_a_name_in_ollama_but_a_folder_does_not(pull, home, monkeypatch):
    blob = pull(f"{LIBRARY}/m/latest")
    monkeypatch.chdir(home)
    (home / "m").mkdir()
    assert resolve("m") == blob
    (home / "m").rmdir()
    put(home / "m", blob)
    assert resolve("m") == Path("m")


def test_a_miss_says_what_ollama_has_and_odd_manifests_do_no_harm(pull, home):
    pull(f"{LIBRARY}/qwen3/4b")
    for tag, data in {"cut": b'{"lay', "cloud": {"layers": None}, "list": []}.items():
        put(home / ".ollama/models" / LIBRARY / "odd" / tag, data)
    with pytest.raises(ValueError, match=r"ollama has only qwen3:4b$"):
        resolve("qwen3")
    with pytest.raises(ValueError, match="ollama has no GGUF of that name"):
        resolve("odd:cloud")


def test_the_modelfiles_sampling_and_system_prompt_are_the_defaults(pull, bare):
    system = 'Say "{{ arr }}" \\ 海盗 🏴\n%}'
    pull(
        f"{LIBRARY}/m/latest",
        system=system,
        params='{"temperature": 1, "top_k": 7, "stop": []}',
        model=bare,
        template=CHATML,
    )
    assert sampling_defaults(open_named("m")) == {"temperature": 1, "top_k": 7}
    assert prompt("m", HI).startswith(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user")
    assert "arr" not in prompt("m", {"role": "system", "content": "Be brief."}, HI)


@pytest.mark.parametrize(
    ("go", "expected"),
    [
        (CHATML, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        (
            "<|start_header_id|>user<|end_header_id|>{{ .Prompt }}<|eot_id|>",
            "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "<start_of_turn>user {{ .Prompt }}<end_of_turn>",
            "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
def test_a_gguf_without_a_template_gets_the_format_of_ollamas(pull, bare, tiny_path, go, expected):
    pull(f"{LIBRARY}/bare/latest", model=bare, template=go)
    pull(f"{LIBRARY}/whole/latest", template=go)
    assert prompt("bare", HI) == expected
    assert template_of(open_named("whole")) == template_of(open_named(tiny_path))


@pytest.mark.parametrize(
    ("layer", "advice"),
    [("template", "--chat-template-file"), ("system", "--system"), ("adapter", "--lora .*sha256-")],
)
def test_what_does_not_carry_over_is_named(pull, bare, layer, advice):
    pull(f"{LIBRARY}/m/latest", model=bare, **{layer: "### {{ .Prompt }}"})
    with pytest.warns(UserWarning, match=f"m:latest has .*{advice}"):
        resolve("m")


def test_a_damaged_layer_is_named(pull):
    pull(f"{LIBRARY}/m/latest", params="{")
    with pytest.raises(ValueError, match="m:latest is damaged in ollama's store"):
        resolve("m")


@pytest.mark.parametrize("place", [".lmstudio/models", ".cache/lm-studio/models", "moved"])
def test_lm_studios_file_is_found_by_its_repository(hub, home, tiny_path, place):
    if place == "moved":
        put(home / ".lmstudio-home-pointer", bytes(home / "studio") + b"\n")
        put(home / "studio/settings.json", {"downloadsFolder": str(home / place)})
    path = put(home / place / "org/repo/m-UD-Q8_K_XL.gguf", tiny_path)
    put(path.with_name("mmproj-F16.gguf"), tiny_path)
    assert resolve("org/repo:q8_k_xl") == resolve(f"hf.co/Org/Repo:{path.name}") == path
    assert (listed(), hub.requests) == ({"org/repo:UD-Q8_K_XL": "LM Studio"}, 0)


def test_lm_studios_own_names_lead_to_its_files(home, tiny_path):
    folder = home / ".lmstudio/models/org/My-Model-GGUF"
    small, large = (put(folder / f"m-{tag}.gguf", tiny_path) for tag in ("Q4_0", "Q8_0"))
    assert (resolve("my-model"), resolve("my-model@q8_0")) == (small, large)
    with pytest.raises(ValueError, match="LM Studio has only org/My-Model-GGUF:Q"):
        resolve("my-model@f16")


@pytest.mark.parametrize("tags", [["MXFP4"], ["Q6_K", "Q8_0", "F16"]])
def test_a_name_without_a_tag_takes_what_is_on_the_disk(hub, home, tiny_path, tags):
    paths = [put(home / f".lmstudio/models/org/repo/m-{tag}.gguf", tiny_path) for tag in tags]
    assert (resolve("org/repo"), hub.requests) == (paths[0], 0)


def test_nobody_is_told_to_rename_a_shard_in_ollamas_store(pull, home):
    write_model(home / "m.gguf", split_max_tensors=12)
    pull(f"{LIBRARY}/m/latest", model=min(home.glob("m-*.gguf")))
    with pytest.raises(ValueError, match="m:latest is a split GGUF"):
        resolve("m")


def test_a_damaged_copy_gives_way_to_the_hubs_and_is_left_alone(hub, home):
    path = put(home / ".lmstudio/models/org/repo/m-Q4_K_M.gguf", b"GGUF")
    with pytest.warns(UserWarning, match="LM Studio's copy is unusable"):
        assert resolve("org/repo") != path
    assert path.read_bytes() == b"GGUF"


def test_both_layouts_of_llama_cpps_cache_are_read(hub, home, tiny_path, monkeypatch):
    cache = home / ("Library/Caches" if sys.platform == "darwin" else "") / "llama.cpp"
    flat = put(cache / "my_org_a_b_m-Q4_K_M.gguf", tiny_path)
    put(cache / "manifest=my_org=a_b=latest.json", {"ggufFile": {"rfilename": "m-Q4_K_M.gguf"}})
    assert resolve("my_org/a_b") == flat
    monkeypatch.setenv("LLAMA_CACHE", str(home / "chosen"))
    nested = put(home / "chosen/models--org--repo/snapshots/abc/Q8_0/m.gguf", tiny_path)
    assert (resolve("org/repo:Q8_0"), listed()) == (nested, {"org/repo:Q8_0": "llama.cpp"})
    assert hub.requests == 0


def test_other_programs_models_are_never_removed(pull, home, tiny_path):
    theirs = [
        pull(f"{LIBRARY}/m/latest"),
        put(home / ".lmstudio/models/org/repo/m-F16.gguf", tiny_path),
    ]
    ours = resolve("org/repo:Q4_K_M")
    assert [resolve("m"), resolve("org/repo:F16")] == theirs
    with pytest.raises(ValueError, match="m:latest belongs to ollama"):
        models("rm", "m", "--shared")
    assert "Kept org/repo:F16" in models("rm", "org/repo", "--shared").stderr
    assert [each.exists() for each in (ours, *theirs)] == [False, True, True]
