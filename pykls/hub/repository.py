"""Downloads from the Hugging Face hub, with errors that name their cause."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from pykls.gguf.atomic import naming_full_disk
from pykls.gguf.digest import sha256_of
from pykls.hub.cache import storage_folder
from pykls.hub.ledger import noting_download

_LISTING_TIMEOUT_SECONDS = 15


class _RateLimitError(ConnectionError):
    pass


@dataclass(frozen=True)
class Repository:
    """One revision of a model repository."""

    name: str
    revision: str
    files: list[str]
    offline_folder: Path | None = None  # where `files` lie, if the hub could not be reached

    @classmethod
    def open(cls, name: str) -> "Repository":
        """List the repository. Without a network, list what the hub's cache holds of it."""
        try:
            with _explained(name):
                info = huggingface_hub.HfApi().model_info(name, timeout=_LISTING_TIMEOUT_SECONDS)
        except ConnectionError as error:
            folder = _cached_snapshot(name)
            if folder is None:
                raise
            if isinstance(error, _RateLimitError):
                warnings.warn(str(error), stacklevel=2)
            files = [each.relative_to(folder).as_posix() for each in folder.rglob("*")]
            return cls(
                name, folder.name, sorted(f for f in files if (folder / f).is_file()), folder
            )
        return cls(name, info.sha or "main", [file.rfilename for file in info.siblings or ()])

    def fetch(self, name: str, again: bool = False) -> Path:
        """The file in the hub's cache, where it appears only once it is whole."""
        if self.offline_folder is not None:
            if name not in self.files:
                raise unreachable(f"{self.name}/{name}")
            return self.offline_folder / name
        with (
            naming_full_disk(constants.HF_HUB_CACHE),
            _explained(f"{self.name}/{name}"),
            noting_download(self.name, storage_folder(self.name)) as fetched,
        ):
            path = huggingface_hub.HfApi().hf_hub_download(
                self.name, name, revision=self.revision, force_download=again
            )
            fetched.append(Path(path))
        return fetched[0]

    def has_same(self, name: str, path: Path) -> bool:
        """Whether the hub's file is known to have these bytes. A large one's ETag is its hash."""
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)
        with _explained(f"{self.name}/{name}"):
            known = huggingface_hub.get_hf_file_metadata(url)
        return known.size == path.stat().st_size and known.etag == sha256_of([path])


def _cached_snapshot(name: str) -> Path | None:
    snapshots = storage_folder(name).glob("snapshots/*")
    return max(snapshots, key=lambda folder: folder.stat().st_mtime, default=None)


def unreachable(what: str) -> ConnectionError:
    return ConnectionError(
        f"cannot download {what}: the hub is unreachable or the transfer was cut off; "
        "check the network and HF_HUB_OFFLINE, then try again"
    )


@contextmanager
def _never_waiting(what: str) -> Iterator[None]:
    """The client would sit out a rate limit, for minutes and without a word."""
    thread = threading.get_ident()  # the session is the whole process's

    def check(response: Any) -> None:
        if response.status_code == 429 and threading.get_ident() == thread:
            headers = response.headers
            limits = f"{headers.get('RateLimit', '')};t={headers.get('Retry-After', '')}"
            wait = re.search(r"\bt=(\d+)", limits)
            raise _RateLimitError(
                f"the hub is limiting your requests (HTTP 429) and held back {what}; try again "
                f"{f'in {wait[1]} s' if wait else 'later'}, or raise the limit with `hf auth login`"
            )

    hooks = huggingface_hub.get_session().event_hooks["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        try:
            with _never_waiting(what):
                yield
        except errors.LocalEntryNotFoundError as error:
            # The client reports most failures of a download as a miss in its cache.
            raise error.__cause__ or error from None
    except _RateLimitError:
        raise
    except errors.GatedRepoError:
        raise ValueError(
            f"{what} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise ValueError(
                f"{what} is neither a local file nor something that the hub will serve "
                f"(HTTP {status}); check the name, or run `hf auth login` if it is private"
            ) from None
        raise ConnectionError(f"the hub answered HTTP {status} for {what}; try again") from None
    except errors.HFValidationError:
        raise ValueError(f"{what} is neither a local file nor a valid repository name") from None
    except OSError as error:
        if error.errno is not None and not isinstance(error, ConnectionError | TimeoutError):
            raise  # about the disk, not the network
        raise unreachable(what) from error
    except Exception as error:
        # The HTTP library differs between versions of huggingface_hub, but its base class does not.
        if any(base.__name__ == "HTTPError" for base in type(error).__mro__):
            raise unreachable(what) from error
        raise
