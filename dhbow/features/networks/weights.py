"""Finds, downloads and verifies files of weights."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from dhbow.errors import InputError
from dhbow.features.networks.runtime import import_library

_MAX_WEIGHTS_BYTES = 2**31 - 1  # the limit of an ONNX model

log = logging.getLogger("dhbow")


class WeightsFile(NamedTuple):
    content: bytes
    sha256: str


class PublishedWeights(NamedTuple):
    """A file at a fixed revision of a repository on the Hugging Face Hub."""

    repository: str
    revision: str
    filename: str
    sha256: str

    @property
    def manual_download_hint(self) -> str:
        return (
            f"download {self.filename} from https://huggingface.co/{self.repository}/tree/{self.revision} into a "
            "directory, and pass that directory as `weights`"
        )


def _read_file(path: Path) -> WeightsFile:
    try:
        if path.stat().st_size > _MAX_WEIGHTS_BYTES or not path.is_file():
            raise InputError(f"The weights {path} must be a regular file of less than 2 GiB.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the weights {path}: {error.strerror}. Pass their path as `weights`.") from error
    return WeightsFile(content, hashlib.sha256(content).hexdigest())


def read_weights(path: Path, expected_sha256: str | None) -> WeightsFile:
    """Read a user's file. Raise InputError if it cannot be read, or if it has another hash than the one given."""
    weights = _read_file(path)
    if expected_sha256 not in (None, weights.sha256):
        raise InputError(
            f"{path} has the SHA-256 hash {weights.sha256}, but the descriptors were computed from other weights, with "
            f"the hash {expected_sha256}. Pass the path of those as `weights`."
        )
    return weights


def _download_file(published: PublishedWeights) -> str:
    """Return the path of the file in the Hub's cache. No connection is opened if it is already there."""
    hub = import_library("huggingface_hub")
    cached_path = hub.try_to_load_from_cache(published.repository, published.filename, revision=published.revision)
    if isinstance(cached_path, str):
        return cached_path
    log.warning("Downloading the weights %s from the Hugging Face Hub. This is done once.", published.repository)
    try:
        return hub.hf_hub_download(published.repository, published.filename, revision=published.revision, token=False)
    except Exception as error:  # the HTTP clients' exceptions have no common base class
        raise InputError(
            f"Cannot download the weights {published.repository} ({type(error).__name__}). Check the connection, or "
            f"on another machine {published.manual_download_hint}."
        ) from error


def read_published_weights(published: PublishedWeights) -> WeightsFile:
    """Read the file from the cache, after downloading it if necessary. Raise InputError if it is corrupt."""
    path = Path(_download_file(published)).resolve()
    weights = _read_file(path)
    if weights.sha256 != published.sha256:
        raise InputError(
            f"The download {path} is corrupt: its SHA-256 hash is {weights.sha256} instead of {published.sha256}. "
            f"Delete that file and try again, or {published.manual_download_hint}."
        )
    return weights
