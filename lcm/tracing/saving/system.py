"""Python's file functions on an `Overlay`. Each takes the overlay, the original and its arguments."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lcm.tracing.saving.overlay import Overlay

Function = Callable[..., Any]
CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _shown(overlay: Overlay, path: Any, dir_fd: int | None = None) -> Any:
    """What to read for `path`. It stays as it was given if the program has not changed it."""
    if not is_path(path) or (overlay.is_empty and dir_fd is None):
        return path
    located = overlay.locate(path, dir_fd)
    moved = dir_fd is not None or overlay.covers(located) or overlay.owns(os.fsdecode(os.path.abspath(path)))
    return overlay.to_read(located) if moved else path


def _open(overlay: Overlay, call: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if is_path(file) and set(mode) & set("wax+"):
        file = overlay.to_write(overlay.locate(file), keep="w" not in mode)
    else:
        file = _shown(overlay, file)
    return Later(call, file, mode, *args, **kwargs)


def _os_open(
    overlay: Overlay, call: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> Any:
    located = overlay.locate(path, dir_fd)
    if flags & CHANGING:
        return Later(call, overlay.to_write(located, keep=not flags & os.O_TRUNC), flags, mode)
    if not os.path.isdir(shown := _shown(overlay, path, dir_fd)):
        return Later(call, shown, flags, mode)
    descriptor = call(shown, flags, mode)
    overlay.folders[descriptor] = located
    return descriptor


class Later:
    """A call to make on the program's side of the overlay, where it may wait or use files itself."""

    def __init__(self, call: Function, /, *args: Any, **kwargs: Any) -> None:
        self.run = lambda: call(*args, **kwargs)


def reading(overlay: Overlay, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    dir_fd = kwargs.pop("dir_fd", None)
    return Later(call, _shown(overlay, path, dir_fd), *args, **kwargs)


def _stat(
    overlay: Overlay, call: Function, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True
) -> os.stat_result:
    shown = _shown(overlay, path, dir_fd)
    return os.stat(shown, follow_symlinks=follow_symlinks or (isinstance(shown, str) and overlay.owns(shown)))


def _lstat(overlay: Overlay, call: Function, path: Any, *, dir_fd: int | None = None) -> os.stat_result:
    return _stat(overlay, call, path, dir_fd=dir_fd, follow_symlinks=False)


def _folder(overlay: Overlay, path: Any) -> str:
    return overlay.locate(os.curdir, path) if isinstance(path, int) else overlay.locate(path or os.curdir)


def _listdir(overlay: Overlay, call: Function, path: Any = None) -> Any:
    if overlay.is_empty or isinstance(path, bytes):
        return call(path)
    folder = _folder(overlay, path)
    return overlay.names_in(folder if overlay.covers(folder) else os.path.realpath(folder))


class _DirEntry:
    """An ``os.DirEntry``, which Python code cannot make."""

    def __init__(self, path: str, shown: str, is_link: bool) -> None:
        self.name, self.path, self._shown, self._is_link = os.path.basename(path), path, shown, is_link

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return self._is_link

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self._is_link) and os.path.isdir(self._shown)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self._is_link) and os.path.isfile(self._shown)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._shown, follow_symlinks=follow_symlinks)


class _DirEntries(suppress):
    def __init__(self, entries: list[_DirEntry]) -> None:
        super().__init__()
        self._entries = iter(entries)

    def __enter__(self) -> Any:
        return self

    def __iter__(self) -> Iterator[_DirEntry]:
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())


def _scandir(overlay: Overlay, call: Function, path: Any = None) -> Any:
    if overlay.is_empty or isinstance(path, bytes):
        return call(path)
    folder, prefix = _folder(overlay, path), "" if isinstance(path, int) else path or os.curdir
    entries = []
    for name in _listdir(overlay, os.listdir, path):
        shown = overlay.to_read(overlay.locate(os.path.join(folder, name)))
        entries.append(
            _DirEntry(os.path.join(prefix, name), shown, os.path.islink(shown) and not overlay.owns(shown))
        )
    return _DirEntries(entries)


def _fail(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def _mkdir(overlay: Overlay, call: Function, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
    located = overlay.locate(path, dir_fd)
    if os.path.lexists(overlay.to_read(located)):
        raise _fail(errno.EEXIST, path)
    call(overlay.take(located), mode)


def _remove(overlay: Overlay, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
    call(overlay.take(overlay.locate(path, dir_fd)))


def _rmdir(overlay: Overlay, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
    located = overlay.locate(path, dir_fd)
    if overlay.names_in(located):
        raise _fail(errno.ENOTEMPTY, path)
    mirror = overlay.take(located)
    (os.unlink if os.path.islink(mirror) else call)(mirror)


def _rename(
    overlay: Overlay, call: Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> None:
    call(overlay.take(overlay.locate(src, src_dir_fd)), overlay.take(overlay.locate(dst, dst_dir_fd)))


def _link(overlay: Overlay, call: Function, src: Any, dst: Any, **options: Any) -> None:
    source = overlay.to_read(overlay.locate(src, options.get("src_dir_fd")))
    mirror = overlay.take(overlay.locate(dst, options.get("dst_dir_fd")))
    (call if overlay.owns(source) and not os.path.islink(source) else os.symlink)(source, mirror)


def _symlink(overlay: Overlay, call: Function, src: Any, dst: Any, *_: Any, **options: Any) -> None:
    link = overlay.locate(dst, options.get("dir_fd"))
    source = overlay.locate(os.path.join(os.path.dirname(link), os.fsdecode(src)))
    call(overlay.to_read(source), overlay.take(link))


def _truncate(overlay: Overlay, call: Function, path: Any, length: int) -> None:
    call(overlay.to_write(overlay.locate(path), keep=length > 0) if is_path(path) else path, length)


def _set_attribute(overlay: Overlay, call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    """Only a file that the program wrote gets a new mode, owner or time."""
    if is_path(path):
        path = overlay.to_read(overlay.locate(path, kwargs.pop("dir_fd", None)))
        os.stat(path)
        if not overlay.owns(os.path.realpath(path)):
            return
    call(path, *args, **kwargs)


READERS: dict[str, Function] = {
    **dict.fromkeys(["os:access", "os:chdir", "os:listxattr", "os:getxattr", "os:statvfs"], reading),
    "os:stat": _stat,
    "os:lstat": _lstat,
    "os:listdir": _listdir,
    "os:scandir": _scandir,
}
WRITERS: dict[str, Function] = {
    **dict.fromkeys(["builtins:open", "io:open", "tarfile:bltn_open", "bz2:_builtin_open"], _open),
    "numpy.lib._datasource:open": _open,
    **dict.fromkeys(["os:remove", "os:unlink"], _remove),
    **dict.fromkeys(["os:rename", "os:replace"], _rename),
    **dict.fromkeys(["os:chmod", "os:chown", "os:utime", "os:setxattr"], _set_attribute),
    "os:open": _os_open,
    "os:mkdir": _mkdir,
    "os:rmdir": _rmdir,
    "os:link": _link,
    "os:symlink": _symlink,
    "os:truncate": _truncate,
}
