"""What measuring yields: a measurement or a failure, and the record that says of what and where."""

import json
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from lcm.cost import Estimate
from lcm.devices import DeviceSpec
from lcm.devices.catalogue import find
from lcm.errors import LcmError, first_line
from lcm.files import with_tuples
from lcm.graph import Graph, Op, Step
from lcm.graph.format import dumps, from_document, op_from_document
from lcm.graph.op import to_json

Method = Literal["wall", "events", "graph-replay", "kernels"]
"""How a time was taken: the host's clock around a synchronised step, an event pair around eager calls,
CUDA-graph replay, or the sum of the profiler's kernel times."""

Cause = Literal["error", "out-of-memory", "crash", "timeout", "deadline", "busy", "refused"]

NOISY, THROTTLED, CONTENDED, COLD = "noisy", "throttled", "contended", "cold"

_Z90 = 1.645
_MAD_TO_SIGMA = 1.4826
_UNKNOWN_SPREAD = 0.25
"""For fewer than three samples. One model's timings on a CPU were seen to differ by this much."""


NO_OP = -1


class Kernel(NamedTuple):
    """A kernel, copy or fill, as the profiler saw it on the device."""

    op: int
    """The id of the node that launched it, or NO_OP."""
    name: str
    time_ms: float
    busy_ms: float
    """`time_ms`, less what an earlier kernel on another stream covers. These add up to an op's time."""


@dataclass(frozen=True)
class Measurement:
    """What was not measured is None, or an empty tuple."""

    samples_ms: tuple[float, ...] = ()
    """The device time of an op alone, or the time of a whole step."""
    host_time_ms: float | None = None
    """Until the host had issued all the work."""
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    workspace_bytes: int | None = None
    """Of an op alone."""
    op_times_ms: tuple[float | None, ...] = ()
    """Device time in context, by node id."""
    op_host_times_ms: tuple[float | None, ...] = ()
    op_workspace_bytes: tuple[int | None, ...] = ()
    repeatability: float = 0.0
    """How far a later run may differ on this kind of device, however close these samples are."""
    live: bool = False
    """The samples are of the program itself, with its Python, rather than of its graph."""
    flags: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What a reader of the numbers should know, in plain words."""
    kernels: tuple[Kernel, ...] = ()
    """Those of one run, in the order in which they started."""
    host_python_ns: float | None = None
    """With `host_launch_us`, the probes of the machine that issued the ops: see `lcm.devices.Host`."""
    host_launch_us: float | None = None
    least_memory_bytes: int | None = None
    """The smallest cap on the allocator under which the step still ran."""
    context_bytes: int | None = None
    """What the process held on the device outside the allocator."""
    replayed_ops: bool = False
    """The samples are `live`, but the kernels and all that is given by op are from a replay of the graph."""

    @property
    def time_ms(self) -> Estimate | None:
        return self.estimate(statistics.median(self.samples_ms)) if self.samples_ms else None

    def estimate(self, value_ms: float) -> Estimate:
        """A time from this run, with the interval that its samples support."""
        factor = math.exp(max(spread(self.samples_ms), self.repeatability))
        # These only ever add time, and nothing says how much.
        slowed = not {CONTENDED, THROTTLED, COLD}.isdisjoint(self.flags)
        return Estimate(value_ms, 0.0 if slowed else value_ms / factor, value_ms * factor, "measured")


def spread(samples_ms: Sequence[float]) -> float:
    """The half-width, in log space, of the range that holds 90% of such samples. Outliers do not move it."""
    logs = [math.log(sample) for sample in samples_ms if sample > 0]
    if len(logs) < 3:
        return _UNKNOWN_SPREAD
    middle = statistics.median(logs)
    return _Z90 * _MAD_TO_SIGMA * statistics.median(abs(value - middle) for value in logs)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    circumstantial: bool = False
    """It may be another process's doing, as when that holds the memory or sends the signal."""


Outcome = Measurement | Failure


@dataclass(frozen=True)
class Record:
    """One outcome, with all that it depends on."""

    subject: str
    """The op's signature or the graph's hash."""
    kind: Literal["op", "graph"]
    name: str
    device: DeviceSpec
    versions: Mapping[str, str]
    step: Step
    method: Method
    outcome: Measurement | Failure
    family: str = ""
    spent_s: float = 0.0
    created_at: float = field(default_factory=time.time)
    reusable: bool = True
    """False if the outcome is owed to circumstances, such as another process on the device."""
    source: Op | Graph | str | None = field(default=None, repr=False, compare=False)
    """What was run, or its JSON. A lookup leaves it out."""

    @classmethod
    def of(
        cls,
        program: Op | Graph,
        device: DeviceSpec,
        versions: Mapping[str, str],
        step: Step,
        method: Method,
        outcome: Measurement | Failure,
        **details: Any,
    ) -> "Record":
        kind: Literal["op", "graph"] = "op" if isinstance(program, Op) else "graph"
        subject = subject_of(program)
        return cls(
            subject, kind, program.name, device, versions, step, method, outcome, source=program, **details
        )

    @property
    def measurement(self) -> Measurement | None:
        return self.outcome if isinstance(self.outcome, Measurement) else None

    @property
    def failure(self) -> Failure | None:
        return self.outcome if isinstance(self.outcome, Failure) else None

    @property
    def quality(self) -> int:
        """Of two records of the same work the one of higher quality is kept, and then the newer."""
        if not self.reusable or self.measurement is None:
            return int(self.reusable)
        return 2 + 2 * (not self.measurement.flags) + self.measurement.live

    def program(self) -> Op | Graph:
        assert self.source is not None, "a lookup does not read the program"
        try:
            return program_from_json(self.source) if isinstance(self.source, str) else self.source
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise LcmError(f"The stored program of {self.name!r} is damaged: {first_line(error)}.") from error

    def to_row(self) -> dict[str, Any]:
        """Plain values, by the names of the store's columns."""
        estimate = self.measurement and self.measurement.time_ms
        return {
            "device": device_key(self.device),
            "subject": self.subject,
            "settings": settings_key(self.step),
            "method": self.method,
            "versions": versions_key(self.versions),
            "kind": self.kind,
            "name": self.name,
            "family": self.family,
            "time_ms": estimate.value if estimate else None,
            "quality": self.quality,
            "created_at": self.created_at,
            "spent_s": self.spent_s,
            "spec": spec_to_json(replace(self.device, local=None)),
            "step": to_json(_values(self.step)),
            "outcome": outcome_to_json(self.outcome),
            "program": program_to_json(self.source) if isinstance(self.source, Op | Graph) else self.source,
        }

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Record":
        """The inverse of `to_row`. A damaged row raises ValueError."""
        try:
            if row["method"] not in get_args(Method) or row["kind"] not in ("op", "graph"):
                raise ValueError("a record has an unknown method or kind")
            return cls(
                str(row["subject"]),
                row["kind"],
                str(row["name"]),
                spec_from_json(row["spec"]),
                dict(json.loads(row["versions"])),
                _step(row["step"]),
                row["method"],
                outcome_from_json(row["outcome"]),
                str(row["family"]),
                float(row["spent_s"]),
                float(row["created_at"]),
                row["quality"] > 0,
                row.get("program"),
            )
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"a record is malformed ({type(error).__name__}: {error})") from error


def subject_of(program: Op | Graph) -> str:
    return program.signature if isinstance(program, Op) else program.hash


def ops_of(program: Op | Graph) -> list[Op]:
    return [program] if isinstance(program, Op) else [node.op for node in program.nodes]


def device_key(device: DeviceSpec) -> str:
    """Equal for cards of one model. A CPU is another device with another number of threads."""
    if device.kind == "cuda":
        return device.name
    return f"{device.name}, {device.processors} thread{'s' * (device.processors != 1)}"


def settings_key(step: Step) -> str:
    """The settings that choose kernels. The other step options show in the ops themselves."""
    return ",".join(name for name in ("matmul_tf32", "cudnn_tf32", "cudnn_benchmark") if getattr(step, name))


def versions_key(versions: Mapping[str, str]) -> str:
    return to_json(dict(sorted(versions.items())))


def program_to_json(program: Op | Graph) -> str:
    return to_json(program) if isinstance(program, Op) else dumps(program)


def program_from_json(text: str) -> Op | Graph:
    document = json.loads(text)
    return op_from_document(document) if "op" in document else from_document(document, "in the store")


def outcome_to_json(outcome: Measurement | Failure) -> str:
    values = _values(outcome)
    if kernels := values.pop("kernels", None):
        values["kernels"] = _kernel_columns(kernels)
    return to_json(values)


def outcome_from_json(text: str) -> Measurement | Failure:
    values = with_tuples(json.loads(text))
    if "cause" in values:
        return Failure(**_known(Failure, values))
    values = _known(Measurement, values)
    if "kernels" in values:
        values["kernels"] = _kernels(**values["kernels"])
    elif values.get("live") and values.get("op_times_ms"):  # Version 1 had no other way to them.
        values.setdefault("replayed_ops", True)
    measurement = Measurement(**values)
    for name, value in values.items():
        numbers = value if isinstance(value, tuple) else (value,)
        if name.endswith(("_ms", "_bytes")) and not all(0 <= (number or 0) < math.inf for number in numbers):
            raise ValueError(f"its {name} is negative or not finite")
    if not all(0 <= kernel.busy_ms <= kernel.time_ms < math.inf for kernel in measurement.kernels):
        raise ValueError("a kernel's time is negative or not finite")
    return measurement


def _kernel_columns(kernels: Sequence[Kernel]) -> dict[str, list[Any]]:
    """A step runs a few dozen kernels thousands of times, so each name is written once."""
    numbers: dict[str, int] = {}
    return {
        "ops": [kernel.op for kernel in kernels],
        "name_ids": [numbers.setdefault(kernel.name, len(numbers)) for kernel in kernels],
        "times_ns": [round(kernel.time_ms * 1e6) for kernel in kernels],
        "covered_ns": [round((kernel.time_ms - kernel.busy_ms) * 1e6) for kernel in kernels],
        "names": list(numbers),
    }


def _kernels(
    ops: list[int], name_ids: list[int], times_ns: list[int], covered_ns: list[int], names: list[str]
) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(int(op), str(names[name]), time / 1e6, (time - covered) / 1e6)
        for op, name, time, covered in zip(ops, name_ids, times_ns, covered_ns, strict=True)
    )


def spec_to_json(device: DeviceSpec) -> str:
    return to_json(_values(device))


@lru_cache(maxsize=256)
def spec_from_json(text: str) -> DeviceSpec:
    values = _known(DeviceSpec, with_tuples(json.loads(text)))
    if "inline_ecc" not in values and (listed := find(str(values.get("name")))):  # Version 1 lacked it.
        values["inline_ecc"] = listed.inline_ecc
    return DeviceSpec(**values)


@lru_cache(maxsize=256)
def _step(text: str) -> Step:
    return Step(**json.loads(text))


def _values(record: Any) -> dict[str, Any]:
    return {item.name: getattr(record, item.name) for item in fields(record)}


def _known(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    """A later release may add a field without raising the format's version."""
    return {item.name: values[item.name] for item in fields(kind) if item.name in values}
