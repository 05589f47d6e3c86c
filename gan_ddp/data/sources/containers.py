"""Folders, zip files and tar files, all seen as names with content."""

import hashlib
import lzma
import os
import re
import stat
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gan_ddp.data.images.decoding import IMAGE_SUFFIXES
from gan_ddp.data.limits import MAX_PACKED_BYTES, UnusableFile, check_file, memory_for, read_file
from gan_ddp.errors import UserError

READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ARCHIVE_SUFFIXES = (".zip", *_TAR_SUFFIXES)
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found", "system volume information"}
_ZIP_ENCRYPTED, _ZIP_UTF8_NAME = 0x1, 0x800


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # "~photos" names no user.
        return Path(path)


def is_litter(part: str) -> bool:
    return part.startswith(".") or part.lower() in _LITTER


def tidy_name(name: str) -> str:
    """One spelling for a relative path, whichever system wrote it: macOS splits accents, Windows uses backslashes."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def without_shared_folders(paths: Sequence[str]) -> list[str]:
    """An archive often wraps everything in one folder."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return [path[shared:] for path in paths]


def file_state(path: Path) -> str:
    """Changes whenever a file does. The change time catches tools that put the modification time back."""
    status = path.stat()
    return hashlib.sha256(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()).hexdigest()[:16]


class Container(ABC):
    path: Path
    names: list[str]  # Tidy, without litter, in the order of storage.
    is_stream = False  # Compressed as a whole, so that going back means starting over.

    def read(self, name: str) -> bytes:
        try:
            with memory_for(self.path / name):
                return self._read(name)
        except (*READ_ERRORS, NotImplementedError) as error:
            raise UnusableFile(getattr(error, "strerror", None) or str(error)) from error

    def folders(self, name: str) -> list[str]:
        """Those above a file that may name its class."""
        return name.split("/")[:-1]

    @abstractmethod
    def _read(self, name: str) -> bytes: ...


class Folder(Container):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._spellings: dict[str, str] = {}
        self._statuses: dict[str, tuple[int, int]] = {}
        for spelling, status in sorted(_walk(str(path), "", frozenset())):
            name = tidy_name(spelling)
            name = spelling if name in self._statuses else name
            if name != spelling:
                self._spellings[name] = spelling
            self._statuses[name] = status
        self.names = list(self._statuses)

    def locate(self, name: str) -> Path:
        return self.path / self._spellings.get(name, name)

    def size(self, name: str) -> int:
        return self._statuses[name][0]

    def state(self, names: list[str]) -> str:
        """Changes whenever one of these files does."""
        digest = hashlib.sha256()
        for name in names:
            digest.update(ascii((name, self._statuses[name])).encode())
        return digest.hexdigest()[:16]

    def _read(self, name: str) -> bytes:
        return read_file(self.locate(name))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each file's relative path, size and a hash of its times. Links are followed, but not round a loop."""
    if (real := os.path.realpath(folder)) in above or (prefix and _is_run_folder(folder)):
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                try:
                    status = entry.stat()
                except OSError:  # A broken link: it is reported if something tries to read it.
                    yield prefix + entry.name, (0, 0)
                    continue
                if stat.S_ISDIR(status.st_mode):
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
                elif stat.S_ISREG(status.st_mode):
                    yield prefix + entry.name, (status.st_size, hash((status.st_mtime_ns, status.st_ctime_ns)))
    except OSError as error:
        raise UserError(f"Cannot list '{folder}': {error.strerror}. Make it readable, or move it away.") from error


def _is_run_folder(folder: str) -> bool:
    """After `data.source=.`, a run's own samples must not become its data."""
    config, *records = (
        os.access(f"{folder}/{name}", os.F_OK) for name in ("config.yaml", "metrics.jsonl", "checkpoints")
    )
    return config and any(records)


class Archive(Container):
    """Members are read where they lie. Nothing is ever unpacked to disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            with memory_for(path):
                self._archive = self._open()
                members = {tidy_name(name): member for name, member in self._list()}
        except (*READ_ERRORS, NotImplementedError, UnicodeError) as error:
            raise UserError(f"The archive '{path}' is damaged or cut short: {error}. Fetch it again.") from error
        self._opened_by: int | None = os.getpid()
        self._members = {name: member for name, member in members.items() if not any(map(is_litter, name.split("/")))}
        self.names = list(self._members)

    def close(self) -> None:
        """The next read opens it again."""
        self._archive.close()
        self._opened_by = None

    def _open(self) -> zipfile.ZipFile | tarfile.TarFile:
        if not is_tar(self.path):
            return zipfile.ZipFile(self.path)
        with suppress(tarfile.ReadError):
            return tarfile.open(self.path, "r:")
        self.is_stream = True
        return tarfile.open(self.path)

    def _list(self) -> list[tuple[str, zipfile.ZipInfo | tarfile.TarInfo]]:
        if isinstance(self._archive, tarfile.TarFile):
            return [(each.name, each) for each in map(self._checked, self._archive) if each.isfile() or each.islnk()]
        if any(member.flag_bits & _ZIP_ENCRYPTED for member in self._archive.infolist()):
            raise UserError(f"'{self.path}' is protected by a password. Unpack it, and use the folder.")
        return [(_zip_name(member), member) for member in self._archive.infolist() if not member.is_dir()]

    def _checked(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """To skip a member of a compressed tar is to unpack it."""
        try:
            if self.is_stream and member.name.lower().endswith((*IMAGE_SUFFIXES, ".csv", ".json", ".jsonl")):
                check_file(member.size, MAX_PACKED_BYTES)
        except UnusableFile as error:
            raise UserError(f"Cannot read '{member.name}' in '{self.path}': {error}. Unpack the archive.") from None
        return member

    def _read(self, name: str) -> bytes:
        member = self._members[name]
        check_file(member.file_size if isinstance(member, zipfile.ZipInfo) else member.size, MAX_PACKED_BYTES)
        with self._lock:
            if self._opened_by != os.getpid():  # A forked worker would share the parent's place in the file.
                self._archive, self._opened_by = self._open(), os.getpid()
            if isinstance(member, zipfile.ZipInfo):  # Without a size, it would unpack more than it has declared.
                return self._archive.open(member).read(member.file_size + 1)  # type: ignore[call-overload]
            try:
                return self._archive.extractfile(member).read()  # type: ignore[union-attr]
            except KeyError:
                raise UnusableFile("it is a link to a file that the archive lacks") from None


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith(_TAR_SUFFIXES)


def archive_stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar)?\.\w+$", "", name)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without setting the flag that says so."""
    if not member.flag_bits & _ZIP_UTF8_NAME:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
