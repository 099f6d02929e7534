"""Packs what `make test-gpu` would download, for a Linux machine with no network.

python -m tools.dev.device.bundle FOLDER [--python-version 3.12]
"""

from __future__ import annotations

import argparse
import hashlib
import platform
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from tools.dev import manifest
from tools.dev.bootstrap import ROOT, requirements
from tools.dev.first_start import llama_wheel
from tools.dev.first_start.jobs import Jobs, SetUpError

PART_BYTES = 49_000_000
SUMS, MODEL, PACKAGES = "SHA256SUMS", "SmolLM2-135M.gguf", "packages"
_TOOLS = ("pip", "scikit-build-core", "cmake", "ninja")
_BACKPORTS = ("async-timeout", "exceptiongroup", "tomli")  # pip goes by its own Python's markers
_UNUSED = ("benches", "docs", "media", "models")  # of llama.cpp, and most of the sdist
_GLIBCS = range(17, 32)  # llguidance needs 2.31


def pack(contents: Path, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in (folder / SUMS, *folder.glob("part-[0-9][0-9]")):
        earlier.unlink(missing_ok=True)
    sums = {}
    with tempfile.TemporaryFile() as whole:
        with tarfile.open(fileobj=whole, mode="w") as archive:
            archive.add(contents, ".")
        whole.seek(0)
        for number, data in enumerate(iter(partial(whole.read, PART_BYTES), b"")):
            (part := folder / f"part-{number:02}").write_bytes(data)
            sums[part] = hashlib.sha256(data).hexdigest()
    (folder / SUMS).write_text("".join(f"{sums[part]}  {part.name}\n" for part in sums))
    return [*sums]


def unpack(folder: Path, contents: Path) -> None:
    """Once for each bundle."""
    if not (folder / SUMS).is_file():
        raise SetUpError(f"{folder} has no {SUMS}; copy all that `make gpu-bundle` wrote.")
    listed, stamp = (folder / SUMS).read_text(), contents / SUMS
    if stamp.is_file() and stamp.read_text() == listed:
        return
    with tempfile.TemporaryFile() as whole:
        faults = []
        for digest, _, name in (line.partition("  ") for line in listed.splitlines()):
            data = (folder / name).read_bytes() if (folder / name).is_file() else b""
            if hashlib.sha256(data).hexdigest() != digest:
                faults.append(f"{name} is {'damaged' if data else 'missing'}")
            whole.write(data)
        if faults:
            raise SetUpError(f"In {folder}, {', '.join(faults)}.")
        shutil.rmtree(contents, ignore_errors=True)
        whole.seek(0)
        with tarfile.open(fileobj=whole) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from 3.10.12 on
            archive.extractall(contents)
    stamp.write_text(listed)


def _gather(jobs: Jobs, work: Path, python_version: str) -> Path:
    import pykls  # unpacking needs only the standard library

    (packages := work / "contents" / PACKAGES).mkdir(parents=True)
    jobs.say("Fetching llama-cpp-python's source")
    source = llama_wheel.fetch_source(jobs, Path(sys.executable), work)
    for name in _UNUSED:
        shutil.rmtree(source / "vendor/llama.cpp" / name, ignore_errors=True)
    shutil.rmtree(source / ".git", ignore_errors=True)
    name = f"llama_cpp_python-{llama_wheel.version()}"
    with tarfile.open(packages / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(source, name)

    jobs.say(f"Fetching the wheels for Python {python_version}")
    lists = {ROOT: ("requires", "dependencies", "dev"), source: ("dependencies", "server")}
    wanted = [
        each
        for project, groups in lists.items()
        for group in groups
        for each in requirements((project / "pyproject.toml").read_text("utf-8"), group)
        if not each.startswith("llama-cpp-python")
    ]
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBCS)]
    jobs.run(
        "fetch the wheels",
        *(sys.executable, "-m", "pip", "download", "--only-binary=:all:", "-d", packages),
        f"--python-version={python_version}",
        *(f"--platform={system}_{platform.machine()}" for system in systems),
        *(*wanted, *_TOOLS, *_BACKPORTS),
    )
    jobs.say("Fetching the model")
    shutil.copy(pykls.resolve(manifest.model("smollm2")), packages.parent / MODEL)
    return packages.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="", help="on that machine; by default, ours")
    options = parser.parse_args()
    version = options.python_version or ".".join(platform.python_version_tuple()[:2])
    try:
        with tempfile.TemporaryDirectory() as work:
            parts = pack(_gather(Jobs(), Path(work), version), options.folder)
    except SetUpError as error:
        sys.exit(error.report())
    megabytes = sum(part.stat().st_size for part in parts) / 1e6
    print(f"{options.folder}: {len(parts)} parts, {megabytes:.0f} MB, for Python {version}")


if __name__ == "__main__":
    main()
