"""Specs from TOML: the built-in catalogue, and users' own files."""

import math
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from lcm.devices.spec import DeviceSpec
from lcm.errors import LcmError, unknown
from lcm.files import PathLike, check_version, read_toml

VERSION = 1

_REQUIRED = ("memory_mib", "memory_bandwidth_gb_s", "cache_mib", "processors", "fp32_tflops")
_OPTIONAL = (
    *("tf32_tflops", "fp16_tflops", "bf16_tflops", "fp8_tflops", "int8_tops", "fp64_tflops"),
    *("power_w", "link_gb_s"),
)
_FIELDS = ("version", "name", "aliases", "compute_capability", "inline_ecc", *_REQUIRED, *_OPTIONAL)
# Wider than any GPU, yet narrow enough to catch GiB for MiB, or bytes for GB.
_SANE = {"memory_mib": (512, 2**24), "memory_bandwidth_gb_s": (10, 10**6), "cache_mib": (0.1, 10**4)}
_SANE_OTHERWISE = (0.01, 10**6)


@cache
def catalogue() -> tuple[DeviceSpec, ...]:
    tables = tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text(encoding="utf-8"))
    return tuple(_spec(short_name, table) for short_name, table in tables.items())


def find(name: str) -> DeviceSpec | None:
    """The catalogue's entry for a short name, an alias or the driver's name."""
    return _by_name().get(normalise(name))


def normalise(name: str) -> str:
    """A name without its case, separators and brand words."""
    return re.sub(r"^(nvidia)?(geforce|tesla)?", "", re.sub(r"[\s_-]", "", name.lower()))


def read_spec_file(path: PathLike) -> DeviceSpec:
    table: dict[str, Any] = {}
    for key, value in read_toml(path, "device file").items():
        if key.lower() in table:
            raise LcmError(f"The device file {path} gives {key.lower()!r} twice. Delete one.")
        table[key.lower()] = value
    check_version(table.get("version", 1), VERSION, "device file", path)
    try:
        return _spec(Path(path).stem, table)
    except LcmError as error:
        raise LcmError(f"In the device file {path}: {error}") from None


@cache
def _by_name() -> dict[str, DeviceSpec]:
    return {
        normalise(name): spec for spec in catalogue() for name in (spec.short_name, spec.name, *spec.aliases)
    }


def _spec(short_name: str, table: dict[str, Any]) -> DeviceSpec:
    for key in table:
        if key not in _FIELDS:
            raise unknown("field", key, _FIELDS)
    if missing := [key for key in ("name", "compute_capability", *_REQUIRED) if key not in table]:
        raise LcmError(f"Add the missing {', '.join(missing)}.")
    if not isinstance(name := table["name"], str) or not name.strip():
        raise LcmError(f'name must be the driver\'s name for the GPU, such as "NVIDIA L4", not {name!r}.')
    numbers = {key: table[key] for key in (*_REQUIRED, *_OPTIONAL) if key in table}
    for key, value in numbers.items():
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise LcmError(f"{key} must be a number above 0, not {value!r}.")
        least, most = _SANE.get(key, _SANE_OTHERWISE)
        if not least <= value <= most:
            raise LcmError(f"No GPU has {key} = {value:g}. Give it in the unit that its name ends with.")
    capability = re.fullmatch(r"([3-9]|1\d)(?:\.(\d))?", str(table["compute_capability"]))
    if not capability:
        raise LcmError(f'compute_capability must look like "8.9", not {table["compute_capability"]!r}.')
    if not isinstance(aliases := table.get("aliases", []), list):
        raise LcmError(f"aliases must be a list of names, not {aliases!r}.")
    if not isinstance(inline_ecc := table.get("inline_ecc", False), bool):
        raise LcmError(f"inline_ecc must be true or false, not {inline_ecc!r}.")
    return DeviceSpec(
        name=" ".join(name.split()),  # Text from a web page may hold no-break spaces.
        short_name=short_name,
        kind="cuda",
        memory_bytes=int(numbers.pop("memory_mib") * 2**20),
        cache_bytes=int(numbers.pop("cache_mib") * 2**20),
        processors=math.ceil(numbers.pop("processors")),
        compute_capability=(int(capability[1]), int(capability[2] or 0)),
        aliases=tuple(map(str, aliases)),
        inline_ecc=inline_ecc,
        **numbers,
    )
