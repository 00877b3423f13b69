"""Where a path leads in a launch's copy-on-write layer, which all of its processes share.

A changed or new file lives under `changed`, at its own absolute path. The tree under `moved` says, for a path and all
beneath it, which of the user's files shows through there: none after a deletion, and another after a renaming.
"""

import errno
import mmap
import os
import shutil
import stat
from contextlib import suppress
from io import FileIO
from types import SimpleNamespace
from typing import Any, NamedTuple

LARGEST_COPY_BYTES, MOST_LINKS, MOST_KNOWN = 2**30, 40, 100_000
SYSTEM = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")
ORIGIN, NOTHING = ".scalelab-origin", "-"
real = SimpleNamespace(**vars(os))


class Place(NamedTuple):
    name: str  # as the script sees it: absolute, without links, and "" for the root
    own: str | None  # the user's file that shows through, if there is one at that path
    copied: bool = False  # it is under `changed`
    marked: bool = False  # it is under `moved`
    free: bool = False  # writing here harms nothing
    diverted: bool = False  # the system would take another way


ROOT = Place("", "", copied=True, marked=True)


def error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path) if is_path(path) else path)


def kind(path: str | None) -> int:
    """As stat.S_IFMT gives it, or 0 if nothing is there."""
    try:
        return 0 if path is None else stat.S_IFMT(real.lstat(path or os.sep).st_mode)
    except (OSError, ValueError):
        return 0


def is_path(path: Any) -> bool:
    return isinstance(path, (str, bytes, os.PathLike)) and bool(os.fspath(path))


def link_target(path: str | None) -> str | None:
    try:
        return path and str(real.readlink(path))
    except (OSError, ValueError):
        return None


def _erase(path: str) -> None:
    with suppress(FileNotFoundError):  # another rank may be at it too
        if kind(path) == stat.S_IFDIR:
            for entry in real.listdir(path):
                _erase(f"{path}/{entry}")
            real.rmdir(path)
        else:
            real.unlink(path)


class Layer:
    def __init__(self, folder: str, writable: list[str]) -> None:
        folder = os.path.realpath(folder)
        self.changed, self.moved = f"{folder}/changed", f"{folder}/moved"
        self.writable = {os.path.realpath(path).rstrip(os.sep) for path in (folder, *writable)}
        self._root = Place("", "", free=True) if "" in self.writable else ROOT
        for path in (self.changed, self.moved):
            os.makedirs(path, exist_ok=True)
        # Reading a data set must cost next to nothing, so each process remembers its folders until any changes one.
        with FileIO(f"{folder}/version", "a+") as file:
            file.truncate(8)
            self._version = mmap.mmap(file.fileno(), 8)
        self._known: tuple[bytes, dict[str, Place]] = (b"", {})

    def announce(self) -> None:
        self._version[:] = os.urandom(8)

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        name = os.fsdecode(path)
        if not name.startswith(os.sep):
            name = f"{real.getcwd() if dir_fd is None else real.readlink(f'/proc/self/fd/{dir_fd}')}/{name}"
        if name.startswith(SYSTEM):
            return Place(name, name, free=True)
        if f"{name}/".startswith(f"{self.changed}/"):
            return self._resolve(name[len(self.changed) :], follow, 0)._replace(diverted=True)
        return self._resolve(name, follow, 0)

    def _resolve(self, name: str, follow: bool, links: int) -> Place:
        folder, _, part = name.rstrip(os.sep).rpartition(os.sep)
        if not part:
            return self._root
        parent = self._folder(folder, links)
        if part == os.curdir:
            return parent
        if part == os.pardir:
            place = self._folder(parent.name.rpartition(os.sep)[0], links)
            return place._replace(diverted=parent.diverted or parent.copied or parent.own != parent.name)
        place = self.step(parent, part)
        if not follow:
            return place
        target = link_target(self.shown(place))
        if not target:  # the system may find a link that the script has removed
            return place if place.own == place.name else place._replace(diverted=True)
        if links >= MOST_LINKS:
            raise error(errno.ELOOP, name)
        target = os.path.join(f"{parent.name}/", target)
        if target.startswith(SYSTEM):
            return Place(target, target, free=True)
        end = self._resolve(target.removeprefix(self.changed), True, links + 1)
        return end._replace(diverted=True) if place.diverted or place.copied or place.own != place.name else end

    def _folder(self, name: str, links: int) -> Place:
        version, known = self._known
        now = self._version[:]
        if version != now or len(known) > MOST_KNOWN:
            known = {}
            self._known = now, known
        place = known.get(name)
        if not place:
            place = self._resolve(name, True, links)
            if not place.free and kind(place.own):  # any other may change without our knowing
                known[name] = place
        return place

    def step(self, parent: Place, part: str) -> Place:
        name = f"{parent.name}/{part}"
        if parent.free or name in self.writable:
            return Place(name, name, free=True, diverted=parent.diverted)
        own = None if parent.own is None else f"{parent.own}/{part}"
        marked = parent.marked and kind(self.moved + name)
        origin = marked and link_target(f"{self.moved}{name}/{ORIGIN}")
        if origin:
            own = None if origin == NOTHING else origin
        return Place(name, own, parent.copied and bool(kind(self.changed + name)), bool(marked), False, parent.diverted)

    def shown(self, place: Place) -> str | None:
        return self.changed + place.name if place.copied else place.own

    def kind(self, place: Place) -> int:
        return kind(self.shown(place))

    def names(self, place: Place) -> list[str]:
        """In a folder."""
        shows = kind(place.own) == stat.S_IFDIR or not place.copied
        names = dict.fromkeys(real.listdir(place.own or os.sep) if shows else [])
        for entry in real.listdir(self.moved + place.name) if place.marked else []:
            if kind(self.step(place, entry).own):
                names[entry] = None
            else:
                names.pop(entry, None)
        return [*names | dict.fromkeys(real.listdir(self.changed + place.name) if place.copied else [])]

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not is_path(path):
            return path
        place = self.find(path, dir_fd, follow)
        is_moved = place.own != place.name
        if is_moved and self.kind(place) == stat.S_IFDIR:
            return self.for_writing(place.name)  # its old path would lead a descriptor or chdir() astray
        if place.copied and not (self.kind(place) == kind(place.own) == stat.S_IFDIR):
            return self.changed + place.name
        if is_moved and not self.kind(place):
            raise error(errno.ENOENT, path)
        return (place.own or os.sep) if place.diverted or is_moved else path

    def for_writing(self, path: Any, dir_fd: int | None = None, keep: bool = False, follow: bool = True) -> Any:
        """Where to write instead. With `keep`, the file's present content is there."""
        if not is_path(path):
            return path
        place = self.find(path, dir_fd, follow)
        if place.free or (not place.copied and kind(place.own) in (stat.S_IFCHR, stat.S_IFIFO)):
            return place.own or os.sep
        if not place.copied:
            around = self.kind(self.find(os.path.dirname(place.name)))
            if around != stat.S_IFDIR:
                raise error(errno.ENOTDIR if around else errno.ENOENT, path)
            self._copy(place, keep)
        return self.changed + place.name

    def _copy(self, place: Place, keep: bool) -> None:
        copy, shown = self.changed + place.name, kind(place.own)
        self._make_folders(copy if shown == stat.S_IFDIR else os.path.dirname(copy))
        if not keep or not place.own or shown not in (stat.S_IFLNK, stat.S_IFREG):
            return
        if shown == stat.S_IFLNK:
            real.symlink(real.readlink(place.own), copy)
            return
        status = real.stat(place.own)
        if status.st_size > LARGEST_COPY_BYTES:
            advice = "This file is too large for scalelab to copy. Open it read-only, or add its folder to `writable`"
            raise PermissionError(errno.EACCES, advice, place.name)
        with suppress(FileExistsError), FileIO(place.own) as reader, FileIO(copy, "x") as writer:
            shutil.copyfileobj(reader, writer, 2**20)
            real.chmod(copy, stat.S_IMODE(status.st_mode))
            real.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _make_folders(self, path: str) -> None:
        if not kind(path):
            self._make_folders(os.path.dirname(path))
            with suppress(FileExistsError):
                real.mkdir(path)
            self.announce()

    def _show(self, name: str, origin: str | None) -> None:
        self._make_folders(self.moved + name)
        link = f"{self.moved}{name}/{ORIGIN}"
        _erase(link)
        with suppress(FileExistsError):
            real.symlink(origin or NOTHING, link)
        self.announce()

    def remove(self, place: Place) -> None:
        """With all that is beneath it."""
        for tree, there in ((self.changed, place.copied), (self.moved, place.marked)):
            if there:
                _erase(tree + place.name)
        if kind(self.step(self.find(os.path.dirname(place.name)), os.path.basename(place.name)).own):
            self._show(place.name, None)
        self.announce()

    def move(self, source: Place, target: Place) -> None:
        """Copies nothing, however large. The source may be free, and the target is not."""
        copy = self.for_writing(target.name, follow=False)
        is_ours = source.copied or source.free
        if is_ours and self.kind(source) != stat.S_IFDIR:
            real.rename(self.shown(source), copy)  # other ranks see no gap
        else:
            _erase(copy)
            _erase(self.moved + target.name)
            if is_ours:
                real.rename(self.shown(source), copy)
            if source.marked:
                self._make_folders(os.path.dirname(self.moved + target.name))
                real.rename(self.moved + source.name, self.moved + target.name)
            self._show(target.name, None if source.free else source.own)
        if not source.free:
            self.remove(source)
