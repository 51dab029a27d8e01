"""A bank in a folder. Whenever a save is cut short, the folder holds the old bank or the new."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

from . import card, manifest
from .format import Package
from .manifest import FileRecord, damaged

_PARTIAL = ".swiftta-partial"
_SAVING = threading.Lock()  # one save's clean-up must not take another's new files


def write(folder: Path, package: Package) -> None:
    """Tensor files are named by their content, so new ones harm nothing until the manifest is renamed over the old."""
    with _SAVING:
        folder.mkdir(parents=True, exist_ok=True)
        readme = card.updated(card.read(folder / card.NAME), package.manifest)
        fresh = [folder / name for name in package.files if not (folder / name).exists()]
        try:
            for name, data in (*package.files.items(), (card.NAME, readme)):
                write_atomically(folder / name, data)
            _sync(folder)
            write_atomically(folder / manifest.NAME, package.manifest.to_bytes())
        except OSError as error:
            for path in fresh:
                path.unlink(missing_ok=True)
            raise OSError(error.errno, f"Cannot save to {folder}: {error.strerror}. Its last bank is intact") from error
        _sync(folder)
        for path in folder.iterdir():
            unused = re.fullmatch(manifest.TENSOR_FILE, path.name) and path.name not in package.files
            if unused or path.name.endswith(_PARTIAL):
                path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Make renames outlast a power cut. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(folder: Path) -> Package:
    if not (folder / manifest.NAME).is_file():
        raise FileNotFoundError(f"{folder} holds no bank: it has no {manifest.NAME}.")
    while True:
        listed = manifest.read(folder / manifest.NAME)
        try:
            return assemble(listed, lambda record: folder / record.name, str(folder))
        except FileNotFoundError as error:
            if manifest.read(folder / manifest.NAME) == listed:  # or else a save has just replaced it
                raise damaged(folder, f"{Path(error.filename).name} is missing") from error


def assemble(listed: manifest.Manifest, locate: Callable[[FileRecord], Path], where: str) -> Package:
    """Read the files of a manifest, each checked for its size before it is opened and for its digest after."""
    files = {}
    for record in listed.files:
        path = locate(record)
        if (size := path.stat().st_size) != record.bytes:
            hint = " (it may be a Git LFS pointer: run `git lfs pull`)" if size < 200 else ""
            raise damaged(where, f"{record.name} has {size:,} bytes, expected {record.bytes:,}{hint}")
        files[record.name] = path.read_bytes()
        if hashlib.sha256(files[record.name]).hexdigest() != record.sha256:
            raise damaged(where, f"{record.name} does not match its checksum")
    return Package(listed, files, where)
