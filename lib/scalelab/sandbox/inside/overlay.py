"""Sends Python's file functions through the layer: the script sees its own changes, and the user's files stay."""

import builtins
import errno
import io
import linecache
import os
import pathlib
import shutil
import stat
import sys
import tempfile
from importlib.machinery import PathFinder
from itertools import chain
from typing import Any

from scalelab.sandbox.inside.layer import Layer, error, is_path, kind, link_target, real
from scalelab.sandbox.inside.patching import wrap

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
CHECKING_SOURCE = linecache.checkcache.__code__
READERS = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "statvfs", "chdir")
CHANGERS = ("chmod", "fchmod", "chown", "fchown", "lchown", "utime", "truncate", "setxattr", "removexattr")


def _opener(path: Any, flags: int) -> int:
    """With it, a file keeps the name that the script gave."""
    return os.open(path, flags, 0o666)


class Overlay(Layer):
    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("opener") and len(args) < 6 and (mode.strip("rbt") or self.for_reading(file) is not file):
            kwargs["opener"] = _opener
        return original(file, mode, *args, **kwargs)

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if not flags & WRITING:
            return original(self.for_reading(path, dir_fd), flags, mode, dir_fd=dir_fd)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            self._must_be_new(path, dir_fd)
        elif not flags & os.O_CREAT:
            self.for_reading(path, dir_fd)
        keep = not (flags & os.O_TRUNC and flags & os.O_CREAT)
        return original(self.for_writing(path, dir_fd, keep), flags, mode, dir_fd=dir_fd)

    def _must_be_new(self, path: Any, dir_fd: int | None) -> None:
        if is_path(path) and self.kind(self.find(path, dir_fd, follow=False)):
            raise error(errno.EEXIST, path)

    def read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        # Anomaly detection gets here for every frame of every operation, and would seem to cost more than it does.
        if original is real.stat and getattr(sys._getframe().f_back, "f_code", None) is CHECKING_SOURCE:
            return original(path)
        follow = original not in (real.lstat, real.readlink) and kwargs.get("follow_symlinks", True)
        try:
            path = self.for_reading(path, kwargs.get("dir_fd"), follow)
        except OSError:
            if original is real.access:
                return False
            raise
        return original(path, *args, **kwargs)

    def change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        # Landlock lets a file's mode and times be changed through a descriptor that is only for reading.
        name = isinstance(path, int) and original is not real.truncate and self._users_file(path)
        if name:
            path = name
            original = getattr(real, original.__name__.removeprefix("f"))
        follow = original is not real.lchown and kwargs.get("follow_symlinks", True)
        return original(self.for_writing(path, kwargs.get("dir_fd"), True, follow), *args, **kwargs)

    def _users_file(self, descriptor: int) -> str | None:
        name = link_target(f"/proc/self/fd/{descriptor}")
        return name if name and name.startswith(os.sep) and kind(name) and not name.startswith(self.changed) else None

    def make(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        self._must_be_new(path, kwargs.get("dir_fd"))
        return original(self.for_writing(path, kwargs.get("dir_fd")), *args, **kwargs)

    def symlink(self, original: Any, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        self.make(lambda where, **_: original(src, where), dst, dir_fd=dir_fd)

    def link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.for_writing(src, kwargs.get("src_dir_fd"), keep=True)
        self.make(lambda where, **_: original(source, where), dst, dir_fd=kwargs.get("dst_dir_fd"))

    def delete(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        place = self.find(path, dir_fd, follow=False) if is_path(path) else None
        if not place or place.free:
            original(self.for_reading(path, dir_fd, follow=False), dir_fd=dir_fd)
            return
        if not self.kind(place):
            raise error(errno.ENOENT, path)
        if (original is real.rmdir) != (self.kind(place) == stat.S_IFDIR):
            raise error(errno.ENOTDIR if original is real.rmdir else errno.EISDIR, path)
        if original is real.rmdir and self.names(place):
            raise error(errno.ENOTEMPTY, path)
        self.remove(place)

    def delete_tree(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        place = self.find(path, kwargs.get("dir_fd"), follow=False) if is_path(path) else None
        if place and not place.free and self.kind(place) == stat.S_IFDIR:
            self.remove(place)
        else:
            original(path, *args, **kwargs)

    def rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.find(src, kwargs.get("src_dir_fd"), follow=False)
        target = self.find(dst, kwargs.get("dst_dir_fd"), follow=False)
        if source.free and target.free:
            original(source.name, target.name)
            return
        moved = self.kind(source)
        replaced = self.kind(target)
        if not moved:
            raise error(errno.ENOENT, src)
        if source.name == target.name:
            return
        if target.name.startswith(f"{source.name}/"):
            raise error(errno.EINVAL, src)
        if replaced and (moved == stat.S_IFDIR) != (replaced == stat.S_IFDIR):
            raise error(errno.ENOTDIR if moved == stat.S_IFDIR else errno.EISDIR, dst)
        if replaced == stat.S_IFDIR and self.names(target):
            raise error(errno.ENOTEMPTY, dst)
        try:
            if not target.free:
                self.move(source, target)
                return
        except OSError as failure:  # another disk, or Landlock before Linux 5.19, which keeps a file in its folder
            if failure.errno != errno.EXDEV:
                raise
        if moved == stat.S_IFDIR:
            shutil.copytree(source.name, target.name, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source.name)
        else:
            pathlib.Path(target.name).unlink(missing_ok=True)
            shutil.copy2(source.name, target.name, follow_symlinks=False)
            os.unlink(source.name)

    def _listing(self, path: Any) -> tuple[str, list[Any]] | None:
        """A folder and the names in it, or None where the user's folder says it all."""
        place = self.find(".", path) if isinstance(path, int) else self.find(path or ".")
        if not (place.copied or place.marked or place.diverted):
            return None
        if not self.kind(place):
            raise error(errno.ENOENT, path)
        return place.name or os.sep, list(map(os.fsencode if isinstance(path, bytes) else str, self.names(place)))

    def listdir(self, original: Any, path: Any = None) -> Any:
        listing = self._listing(path)
        return listing[1] if listing else original(path)

    def scandir(self, original: Any, path: Any = None) -> Any:
        listing = self._listing(path)
        if not listing:
            return original(path)
        folder = listing[0] if isinstance(path, int) else os.fspath(path or ".")
        return _Entries(_Entry(folder, name) for name in listing[1])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The last finder of modules, for one that the script has written."""
        copies = [self.changed + os.path.abspath(entry) for entry in path or sys.path if isinstance(entry, str)]
        files = [f"{name.rpartition('.')[2]}{end}.py" for end in ("", "/__init__")]
        return PathFinder.find_spec(name, [copy for copy in copies if any(kind(f"{copy}/{each}") for each in files)])

    def install(self) -> None:
        arounds: dict[str, Any] = {
            **dict.fromkeys(READERS, self.read),
            **dict.fromkeys(CHANGERS, self.change),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self.delete),
            "open": self.os_open,
            "mkdir": self.make,
            "mkfifo": self.make,
            "rename": self.rename,
            "replace": self.rename,
            "symlink": self.symlink,
            "link": self.link,
            "listdir": self.listdir,
            "scandir": self.scandir,
        }
        replaced = {id(wrap(builtins, "open", self.open)): builtins.open}
        for name in arounds.keys() & vars(os).keys():
            original = wrap(os, name, arounds[name])
            replaced[id(original)] = getattr(os, name)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                if original in able:
                    able.add(getattr(os, name))
        # io, bz2 and the pathlib of Python 3.10 are among those that have kept a function under a name of their own.
        keepers = [module for name, module in sys.modules.items() if name not in ("_io", os.name)]
        for keeper in [*keepers, getattr(pathlib, "_NormalAccessor", None)]:
            for alias, value in list(getattr(keeper, "__dict__", {}).items()):
                if id(value) in replaced:
                    setattr(keeper, alias, replaced[id(value)])
        for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
            if getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(replaced.get(id(each), each) for each in method.__defaults__)
        attributes = vars(wrap(shutil, "rmtree", self.delete_tree))
        vars(shutil.rmtree).update(attributes)
        io.FileIO = _FileIO  # type: ignore[misc,assignment]
        sys.meta_path.append(self)


class _AnyFileIO(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return type.__instancecheck__(cls.__base__ if cls is _FileIO else cls, instance)  # type: ignore[arg-type]


class _FileIO(io.FileIO, metaclass=_AnyFileIO):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


class _Entry:
    """Stands in for os.DirEntry."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Entries(chain):
    """Stands in for what os.scandir returns."""

    def close(self, *_: Any) -> None:
        pass

    __enter__, __exit__ = chain.__iter__, close
