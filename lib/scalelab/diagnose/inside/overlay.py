"""Copy-on-write for Python's file functions: the script sees its own changes, and the user's files never change.

A changed or new file lives under `changed`, at its own absolute path. A deleted one leaves a marker under `deleted`.
All ranks of a launch share the two folders.
"""

import builtins
import errno
import hashlib
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from scalelab.diagnose.inside.patching import wrap

LARGEST_COPY_BYTES, MOST_LINKS = 2**30, 40
SYSTEM = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
READERS = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "statvfs")
CHANGERS = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr")
real = SimpleNamespace(**vars(os))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _exists(path: str) -> bool:
    try:
        real.lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: str) -> bool:
    return _exists(path) and stat.S_ISDIR(real.lstat(path).st_mode)


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def _link_target(path: str) -> str | None:
    try:
        return str(real.readlink(path))
    except (OSError, ValueError):
        return None


def _parts(path: str) -> list[str]:
    """The last one first."""
    return [part for part in reversed(os.path.splitdrive(path)[1].split(os.sep)) if part not in ("", os.curdir)]


def _is_path(path: Any) -> bool:
    return isinstance(path, str | bytes | os.PathLike) and bool(os.fspath(path))


class Overlay:
    def __init__(self, folder: str, writable: list[str]) -> None:
        self.changed, self.deleted, self.temporary = (
            os.path.join(os.path.realpath(folder), n) for n in ("changed", "deleted", "tmp")
        )
        self.writable = [os.path.realpath(path) for path in (folder, *writable)]
        for path in (self.changed, self.deleted, self.temporary):
            os.makedirs(path, exist_ok=True)

    def _walk(self, path: Any, dir_fd: int | None, follow: bool) -> tuple[str, bool]:
        """The absolute path without links that the script means, and whether the system would take another way."""
        name = os.fsdecode(path)
        if not os.path.isabs(name):
            name = os.path.join(real.getcwd() if dir_fd is None else real.readlink(f"/proc/self/fd/{dir_fd}"), name)
        if diverted := _within(name, self.changed):
            name = name[len(self.changed) :] or os.sep
        if name.startswith(SYSTEM):
            return name, diverted
        at, left, links, copied = os.path.splitdrive(name)[0] + os.sep, _parts(name), 0, True
        while left:
            if (part := left.pop()) == os.pardir:
                at, copied = os.path.dirname(at), True
                continue
            here = os.path.join(at, part)
            copied = copied and _exists(self._copy(here))
            target = _link_target(self._copy(here) if copied else here) if follow or left else None
            if target is None or (not copied and _exists(self._marker(here))):
                diverted |= target is not None
                at = here
            elif (links := links + 1) > MOST_LINKS:
                raise _error(errno.ELOOP, name)
            else:
                at, left = os.sep if os.path.isabs(target) else at, left + _parts(target)
                diverted, copied = diverted or copied, True
        return at, diverted

    def _name(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str:
        return self._walk(path, dir_fd, follow)[0]

    def _copy(self, name: str) -> str:
        return self.changed + os.path.splitdrive(name)[1]

    def _marker(self, name: str) -> str:
        return os.path.join(self.deleted, hashlib.sha256(os.fsencode(name)).hexdigest())

    def _untouched(self, name: str) -> bool:
        """Whether the user's own file or folder shows through."""
        return _exists(name) and not _exists(self._marker(name))

    def _there(self, name: str) -> bool:
        return _exists(self._copy(name)) or self._untouched(name)

    def _free(self, name: str) -> bool:
        """Whether writing here harms nothing: our own folder, a cache, a device or a pipe."""
        with suppress(OSError):
            if stat.S_IFMT(real.lstat(name).st_mode) in (stat.S_IFCHR, stat.S_IFIFO):
                return True
        return name.startswith(SYSTEM) or any(_within(name, folder) for folder in self.writable)

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not _is_path(path):
            return path
        name, diverted = self._walk(path, dir_fd, follow)
        if _exists(copy := self._copy(name)) and not (_is_folder(copy) and self._untouched(name)):
            return copy
        if _exists(self._marker(name)):
            raise _error(errno.ENOENT, os.fsdecode(path))
        return name if diverted else path

    def for_writing(self, path: Any, dir_fd: int | None = None, keep: bool = False, follow: bool = True) -> Any:
        """Where to write instead. With `keep`, the file's present content is there."""
        if not _is_path(path):
            return path
        if self._free(name := self._name(path, dir_fd, follow)):
            if _exists(self._copy(os.path.dirname(name))):  # the script has just made, say, the first ~/.cache
                self._make_folders(os.path.dirname(name))
            return name
        if not self._there(os.path.dirname(name)):
            raise _error(errno.ENOENT, os.fsdecode(path))
        self._make_folders(os.path.dirname(copy := self._copy(name)))
        if self._untouched(name) and not _exists(copy):
            if _is_folder(name):
                self._make_folders(copy)
            elif keep and (target := _link_target(name)):
                real.symlink(target, copy)
            elif keep:
                self._duplicate(name, copy)
        return copy

    def _make_folders(self, path: str) -> None:
        if not _exists(path):
            self._make_folders(os.path.dirname(path))
            with suppress(FileExistsError):
                real.mkdir(path)

    def _duplicate(self, source: str, copy: str) -> None:
        with io.FileIO(source) as reader, io.FileIO(copy, "w") as writer:
            shutil.copyfileobj(reader, writer, 2**20)

    def _before_writing(self, path: Any, dir_fd: int | None, keep: bool, exclusive: bool) -> Any:
        if _is_path(path) and not self._free(name := self._name(path, dir_fd, follow=not exclusive)):
            if exclusive and self._there(name):
                raise _error(errno.EEXIST, name)
            if keep and self._untouched(name) and real.stat(name).st_size > LARGEST_COPY_BYTES:
                advice = (
                    "This file is too large for scalelab to copy. Open it read-only, or add its folder to `writable`"
                )
                raise PermissionError(errno.EACCES, advice, name)
        return self.for_writing(path, dir_fd, keep)

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it calls os.open
            return original(file, mode, *args, **kwargs)
        if set(mode) & set("wax+"):
            return original(self._before_writing(file, None, "w" not in mode, "x" in mode), mode, *args, **kwargs)
        return original(self.for_reading(file), mode, *args, **kwargs)

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if flags & WRITING:
            path = self._before_writing(path, dir_fd, not flags & os.O_TRUNC, bool(flags & os.O_EXCL))
        else:
            path = self.for_reading(path, dir_fd)
        return original(path, flags, mode, dir_fd=dir_fd)

    def read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = original not in (real.lstat, real.readlink) and kwargs.get("follow_symlinks", True)
        return original(self.for_reading(path, kwargs.get("dir_fd"), follow), *args, **kwargs)

    def change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._before_writing(path, kwargs.get("dir_fd"), True, False), *args, **kwargs)

    def make(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self._there(name := self._name(path, kwargs.get("dir_fd"))):
            raise _error(errno.EEXIST, name)
        return original(self.for_writing(path, kwargs.get("dir_fd")), *args, **kwargs)

    def symlink(self, original: Any, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        self.make(lambda where: original(src, where), self._name(dst, dir_fd))

    def link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.for_writing(self._name(src, kwargs.get("src_dir_fd")), keep=True)
        self.make(lambda where: original(source, where), self._name(dst, kwargs.get("dst_dir_fd")))

    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if self._free(name := self._name(path, dir_fd)):
            original(path, dir_fd=dir_fd)
            return
        if not self._there(name):
            raise _error(errno.ENOENT, name)
        if (original is real.rmdir) != _is_folder(self.for_reading(name, follow=False)):
            raise _error(errno.ENOTDIR if original is real.rmdir else errno.EISDIR, name)
        if original is real.rmdir and os.listdir(name):
            raise _error(errno.ENOTEMPTY, name)
        if _exists(copy := self._copy(name)):
            original(copy)
        if _exists(name):
            real.close(real.open(self._marker(name), os.O_CREAT | os.O_WRONLY))

    def rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._name(src, kwargs.get("src_dir_fd")), self._name(dst, kwargs.get("dst_dir_fd"))
        if self._free(source) and self._free(target):
            original(src, dst, **kwargs)
        elif not self._there(source):
            raise _error(errno.ENOENT, source)
        elif source == target:
            return
        elif os.path.isdir(source) and not os.path.islink(source):
            os.makedirs(target, exist_ok=True)
            for entry in os.listdir(source):
                self.rename(original, os.path.join(source, entry), os.path.join(target, entry))
            os.rmdir(source)
        else:
            moved, destination = (
                self.for_writing(source, keep=True, follow=False),
                self.for_writing(target, follow=False),
            )
            try:
                original(moved, destination)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self._duplicate(moved, destination)
            if self._there(source):
                os.remove(source)

    def _listing(self, path: Any) -> list[str] | None:
        """The names in a folder, or None where the user's folder says it all."""
        name, diverted = self._walk(".", path, True) if isinstance(path, int) else self._walk(path or ".", None, True)
        copy, gone = self._copy(name), set(real.listdir(self.deleted))
        if not (_exists(copy) or gone or diverted) or self._free(name):
            return None
        if not self._there(name):
            raise _error(errno.ENOENT, name)
        own = real.listdir(name) if self._untouched(name) else []
        kept = [entry for entry in own if os.path.basename(self._marker(os.path.join(name, entry))) not in gone]
        return list(dict.fromkeys(kept + (real.listdir(copy) if _exists(copy) else [])))

    def listdir(self, original: Any, path: Any = None) -> Any:
        if (names := self._listing(path)) is None:
            return original(path)
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def scandir(self, original: Any, path: Any = None) -> Any:
        if (names := self._listing(path)) is None:
            return original(path)
        folder = self._name(".", path) if isinstance(path, int) else os.fsdecode(path or ".")
        return _Entries(_Entry(folder, name) for name in names)

    def temporary_files(self, original: Callable[..., Any], prefix: Any, suffix: Any, folder: Any) -> Any:
        """Compilers and sockets need temporary files that are really where they are said to be."""
        prefix, suffix, folder, kind = original(prefix, suffix, folder)
        return prefix, suffix, self.temporary if folder == tempfile.gettempdir() else folder, kind

    def install(self) -> None:
        tempfile.gettempdir()  # it tries a write, which must be a real one
        arounds: dict[str, Any] = dict.fromkeys(READERS, self.read) | dict.fromkeys(CHANGERS, self.change)
        arounds |= {"open": self.os_open, "chdir": self.read, "mkdir": self.make, "mkfifo": self.make}
        arounds |= dict.fromkeys(("remove", "unlink", "rmdir"), self.remove)
        arounds |= {"rename": self.rename, "replace": self.rename, "symlink": self.symlink, "link": self.link}
        arounds |= {"listdir": self.listdir, "scandir": self.scandir}
        for name in arounds.keys() & vars(os).keys():
            original = wrap(os, name, arounds[name])
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                if original in able:
                    able.add(getattr(os, name))
        own_open = wrap(builtins, "open", self.open)
        for name, module in list(sys.modules.items()):  # io, and modules such as bz2 that have kept it under a name
            for alias in [alias for alias, value in getattr(module, "__dict__", {}).items() if value is own_open]:
                if name != "_io":
                    setattr(module, alias, builtins.open)
        for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
            if defaults := getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(os.unlink if each is real.unlink else each for each in defaults)
        wrap(tempfile, "_sanitize_params", self.temporary_files)


class _Entry:
    """Stands in for os.DirEntry."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Entries:
    """Stands in for what os.scandir returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close
