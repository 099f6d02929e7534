"""`pykls models`, with the hub's real client and a hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from click.testing import CliRunner

from pykls import resolve
from pykls.cli import cli
from pykls.hub.cache import cache_folder, model_folder, storage_folder
from pykls.hub.ledger import LEDGER
from pykls.quantize.work import work_folder
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.tiny_models import write_model
from tests.helpers.windows import needs_links

pytestmark = pytest.mark.usefixtures("hub")


def models(*arguments):
    return CliRunner().invoke(cli, ["models", *arguments], catch_exceptions=False)


def listed():
    return {each["name"]: each["kind"] for each in json.loads(models("--json").stdout)}


def by_another_program(repository, name):
    return Path(huggingface_hub.HfApi().hf_hub_download(repository, name))


@pytest.fixture
def _source(hub, tmp_path):
    files = write_checkpoint(tmp_path / "checkpoint").iterdir()
    hub.repositories["org/source"] = {each.name: each.read_bytes() for each in files}


def test_a_download_is_listed_with_its_size_and_removed_without_a_trace(hub, tiny_path):
    assert (listed(), models().stdout) == ({}, "")
    resolve("org/repo")
    size = f"{-(-tiny_path.stat().st_size // 1000)} kB"
    assert models().stdout.splitlines()[1].startswith(f"org/repo:Q4_K_M  {size:>7}  downloaded")
    assert models("rm", "org/repo:q4_k_m").stdout == f"Removed org/repo:Q4_K_M ({size}).\n"
    assert not any(each("org/repo").exists() for each in (storage_folder, model_folder))
    resolve("org/repo")
    assert len(hub.downloads) == 2


def test_a_slip_in_the_command_removes_nothing():
    path = resolve("org/repo")
    assert "alone prints the list" in models("list").stderr
    assert (models("--json", "rm", "org/repo").exit_code, path.exists()) == (2, True)


def test_shards_go_together_and_other_quantizations_stay(hub, tmp_path):
    write_model(tmp_path / "m-UD-Q8_K_XL.gguf", split_max_tensors=12)
    hub.repositories["org/repo"] |= {each.name: each.read_bytes() for each in tmp_path.glob("m-*")}
    kept, _ = resolve("org/repo"), resolve("org/repo:Q8_K_XL")
    assert listed() == {"org/repo:Q4_K_M": "downloaded", "org/repo:UD-Q8_K_XL": "downloaded"}
    models("rm", "org/repo:Q8_K_XL")
    assert {each.resolve() for each in storage_folder("org/repo").glob("[bs]*/**/*")} == {
        kept.parent,
        kept.resolve(),
    }


@pytest.mark.usefixtures("_source")
def test_a_conversion_and_its_source_go_apart_and_a_users_file_stays():
    converted = resolve("org/source:F16")
    own = Path(shutil.copy(converted, converted.with_name("source-Q4_0.gguf")))
    assert listed() == {"org/source:F16": "converted", "org/source:safetensors": "downloaded"}
    alone = subprocess.check_output([sys.executable, "-m", "pykls", "models"], text=True)
    assert "org/source:F16" in alone  # where nothing has imported the hub's client before
    models("rm", "org/source:safetensors")
    assert (storage_folder("org/source").exists(), resolve("org/source:F16")) == (False, converted)
    models("rm", "org/source", "--shared")
    assert (listed(), list(own.parent.iterdir())) == ({}, [own])


@pytest.mark.usefixtures("_source")
def test_another_programs_files_go_only_when_that_is_asked_for():
    theirs = by_another_program("org/source", "model.safetensors")
    unused = by_another_program("org/repo", "m-Q4_K_M.gguf")
    resolve("org/source:F16")
    assert "Kept org/source:safetensors" in models("rm", "org/source").stderr
    others = {"org/repo:Q4_K_M": "hub cache"}
    assert (listed(), theirs.exists()) == ({"org/source:safetensors": "shared"} | others, True)
    for arguments, cause in (["org/source"], "--shared"), (["org/repo", "--shared"], "belongs"):
        with pytest.raises(ValueError, match=cause):
            models("rm", *arguments)
    models("rm", "org/source", "--shared")
    assert (listed(), theirs.exists(), unused.exists()) == (others, False, True)
    assert huggingface_hub.scan_cache_dir(storage_folder("org/repo").parent).warnings == []


def test_a_file_is_shared_once_we_cannot_show_that_we_fetched_it():
    resolve("org/repo")
    shutil.rmtree(storage_folder("org/repo"))
    os.utime(by_another_program("org/repo", "m-Q4_K_M.gguf"), (1, 1))
    assert listed() == {"org/repo:Q4_K_M": "shared"}
    (model_folder("org/repo") / LEDGER).write_bytes(b'\xff\n[1]\n["cut')
    assert listed() == {"org/repo:Q4_K_M": "shared"}


@pytest.mark.usefixtures("_source")
@pytest.mark.parametrize("is_copy", [True, False])
def test_caches_in_a_new_place_work_and_the_old_place_is_left_alone(
    hub, tmp_path, monkeypatch, is_copy
):
    names = ("org/repo", "org/source:F16")
    before = [resolve(name) for name in names]
    items, requests, new = listed(), hub.requests, tmp_path / "new"
    for name in ("cache", "hub"):
        shutil.copytree(tmp_path / name, new / name, symlinks=True)
        if not is_copy:
            shutil.rmtree(tmp_path / name)
    monkeypatch.setenv("PYKLS_CACHE", str(new / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(new / "hub"))
    old = sorted((tmp_path / "hub").rglob("*"))

    assert [resolve(name) for name in names] == [new / p.relative_to(tmp_path) for p in before]
    assert (listed(), hub.requests) == (items, requests)
    models("rm", "org/repo", "org/source")
    assert (listed(), list(new.glob("hub/models--*"))) == ({}, [])
    assert sorted((tmp_path / "hub").rglob("*")) == old
    assert [path.exists() for path in before] == [is_copy] * 2


def test_a_download_in_a_former_hub_cache_is_used_but_never_removed(tmp_path, monkeypatch):
    path = resolve("org/repo")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "other"))
    assert (resolve("org/repo"), listed()) == (path, {})


@needs_links
def test_data_that_another_revision_links_to_stays():
    ours = resolve("org/repo")
    theirs = ours.parents[1] / ("f" * 40) / ours.name
    theirs.parent.mkdir()
    theirs.symlink_to(ours.readlink())
    assert "use the rest" in models("rm", "org/repo").stdout
    assert (ours.exists(), theirs.exists()) == (False, True)


@needs_links
def test_no_name_or_note_leads_to_a_file_outside_the_caches(tmp_path):
    kept, own = resolve("org/repo"), write_model(tmp_path / "own.gguf")
    (model_folder("org/repo") / "Q8_0.path").write_text(str(own))
    for name in (str(own), "..", "org", "", "org/repo:Q8_0"):
        with pytest.raises(ValueError, match="nothing named"):
            models("rm", "org/repo", name)
    assert kept.exists()
    kept.unlink()
    kept.symlink_to(own)
    models("rm", "org/repo", "--shared")
    assert (kept.exists(), own.exists()) == (False, True)


def test_unfinished_work_is_removed_once_nothing_uses_it():
    def interrupted_run():
        with work_folder([], None, print) as folder:
            (folder / "text").write_text("x" * 2000)
            assert listed() == {f"quantize:{folder.name}": "in use"}
            with pytest.raises(ValueError, match="in use"):
                models("rm", "quantize")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_run()
    for name in ("old", "new"):
        (cache_folder() / f".pykls-{name}").mkdir()
    os.utime(cache_folder() / ".pykls-old", (1, 1))
    assert "2 kB  unfinished" in models().stdout
    models("rm", "quantize", "scratch")
    assert listed() == {"scratch:new": "in use"}


@pytest.mark.usefixtures("_source")
def test_a_runs_source_and_a_file_of_the_users_are_not_removed():
    path = resolve("org/source:F16")
    with work_folder([path], None, print), pytest.raises(ValueError, match="is in use"):
        models("rm", "org/source:F16")
    write_model(path)
    models("rm", "org/source")
    assert path.exists()
