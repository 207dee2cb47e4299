"""Spill files, in a private folder that does not outlive its process for long."""

import os
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.store.allocation import Bytes
from topologies.errors import SuperchipError
from topologies.units import format_bytes

PREFIX = "superchip-spill-"


class SpillFile(NamedTuple):
    path: Path
    checksum: int


class SpillFolder:
    """Made on the first write. Its owner holds a lock in it, which ends however the process does:
    so a folder whose lock can be taken is a dead run's."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent or Path(tempfile.gettempdir())
        self._files: dict[Hashable, SpillFile] = {}
        self._numbers = count()
        self._removals: list[weakref.finalize[..., SpillFolder]] = []
        if parent:
            try:
                parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=parent).close()
            except OSError as error:
                raise SuperchipError(
                    f"--spill-dir {parent} must be a folder that you can write to "
                    f"({error.strerror})."
                ) from error
        for folder in self._parent.glob(f"{PREFIX}*"):
            with suppress(OSError):  # Another user's, or just removed by another run.
                if not folder.is_symlink() and (lock := _claim(folder)) is not None:
                    _remove(folder, lock)

    def write(self, key: Hashable, data: Bytes) -> None:
        """If this fails, what the key had is still there."""
        try:
            path = self._folder / f"{next(self._numbers)}.bin"
            path.write_bytes(data.data)
        except OSError as error:
            raise SuperchipError(
                f"Could not spill {format_bytes(data.size)} to {self._parent} ({error.strerror}). "
                "Make room there, name another --spill-dir, or raise --ram-budget."
            ) from error
        self.delete(key)
        self._files[key] = SpillFile(path, zlib.crc32(data.data))

    def read(self, key: Hashable, size: int) -> Bytes:
        path, checksum = self._files[key]
        with suppress(OSError):
            data = np.fromfile(path, np.uint8, size)
            if data.size == size and zlib.crc32(data.data) == checksum:
                return data
        raise SuperchipError(
            f"The spill file {path} is damaged or gone. Run again, with a --spill-dir that "
            "nothing else cleans or writes to."
        )

    def delete(self, key: Hashable) -> None:
        if file := self._files.pop(key, None):
            with suppress(OSError):  # It goes with the folder at the latest.
                file.path.unlink()

    def close(self) -> None:
        for removal in self._removals:
            removal()

    @cached_property
    def _folder(self) -> Path:
        while True:  # Until it is locked, another run may take the new folder for a dead one.
            folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=self._parent))
            if (lock := _claim(folder)) is not None:
                self._removals.append(weakref.finalize(self, _remove, folder, lock))
                return folder


def _claim(folder: Path) -> int | None:
    """The descriptor that holds the folder's lock, unless another has it or the folder is gone."""
    try:
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return None
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), (folder / "lock").stat()):
            return lock
    except (BlockingIOError, PermissionError, FileNotFoundError):
        pass
    os.close(lock)
    return None


def _remove(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
    if sys.platform == "win32":  # There the lock file could not go while it was open.
        shutil.rmtree(folder, ignore_errors=True)
