"""Reading and writing users' files: atomic writes, bounded reads and format versions."""

import gzip
import json
import os
import tomllib
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lcm.errors import LcmError, first_line

PathLike = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"


def cache_dir() -> Path:
    """Where lcm keeps the default store and traced graphs. It may not exist yet."""
    if chosen := os.environ.get("LCM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lcm"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` only if the block ends without an error."""
    target = Path(path)
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise LcmError(f"Cannot write {target}: {error.strerror or first_line(error)}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def read_bytes(path: PathLike, what: str, limit_bytes: int) -> bytes:
    """The content of a plain or gzipped file, refused if it unpacks to more than `limit_bytes`."""
    try:
        with Path(path).open("rb") as file:
            packed = file.peek(2)[:2] == _GZIP_MAGIC
            content = (gzip.GzipFile(fileobj=file) if packed else file).read(limit_bytes + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LcmError(f"The {what} {path} is cut off or damaged: {first_line(error)}.") from error
    except OSError as error:
        raise LcmError(f"Cannot read the {what} {path}: {error.strerror or first_line(error)}.") from error
    if len(content) > limit_bytes:
        raise LcmError(f"The {what} {path} is over the limit of {limit_bytes / 2**20:,.0f} MiB unpacked.")
    return content


def read_json(path: PathLike, what: str, limit_bytes: int) -> Any:
    """A JSON file, plain or gzipped, in any Unicode encoding."""
    content = read_bytes(path, what, limit_bytes)
    try:
        return json.loads(content)
    except RecursionError:
        raise LcmError(f"The {what} {path} is nested too deeply to be a {what}.") from None
    except ValueError as error:
        raise LcmError(f"The {what} {path} is cut off, damaged or not JSON: {first_line(error)}.") from error


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a JSON object as a frozen record takes them."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def read_toml(path: PathLike, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_bytes(path, what, 2**20).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise LcmError(f"The {what} {path} is not TOML in UTF-8: {first_line(error)}.") from error


def check_version(found: object, newest: int, what: str, path: PathLike) -> int:
    """The file's format version, if this release can read it."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise LcmError(f"The {what} {path} is damaged: its format version is {found!r}.")
    if found > newest:
        raise LcmError(
            f"The {what} {path} has format version {found}, and this lcm reads up to {newest}. Upgrade lcm."
        )
    return found
