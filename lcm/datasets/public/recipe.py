"""What a public run did, in enough detail to build its model and trace its step again."""

import hashlib
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from lcm.datasets.label import Label
from lcm.devices import DeviceSpec
from lcm.graph.op import to_json

UNTRACED = Path()
"""The program of a `Pending` label."""


@dataclass(frozen=True)
class Benchmark:
    """A step, at any batch size."""

    library: Literal["timm", "torchvision", "transformers"]
    model: str
    size: int
    """The side of an image, or the length of a sequence."""
    device: str
    """The catalogue GPU to trace for."""
    train: bool = False
    optimizer: Literal["sgd", "adam"] | None = None
    autocast: str | None = None
    dtype: str = "float32"
    channels_last: bool = False
    classes: int | None = None
    fused_attention: bool = True
    reparameterised: bool = False
    config: str = ""
    """A transformers config, as JSON."""
    any_batch: bool = False
    """It is run at many batch sizes, so it is traced once and rescaled."""
    fast_norm: bool = False
    """timm's own norm layers stay in half precision under autocast."""

    def folder(self, root: Path) -> Path:
        """Where its graphs are cached."""
        *fields, fast_norm = astuple(self)
        digest = hashlib.blake2b(to_json(fields).encode(), digest_size=6).hexdigest()
        name = re.sub(r"\W", "_", self.model)[:100]  # It comes from a table, and must not steer the path.
        return root / "graphs" / self.library / f"{name}-{self.size}-{digest}{'-fast-norm' * fast_norm}"


class Pending(NamedTuple):
    """A label whose graph has yet to be traced."""

    label: Label
    recipe: Benchmark
    batch: int
    parameters_m: float | None = None
    """What the source counted, in millions. A model that has changed since no longer agrees."""


def stand_in(device: DeviceSpec) -> str:
    """The GPU whose graphs serve for `device`. Those that choose attention kernels alike share theirs."""
    return "rtx4090" if device.compute_capability in ((8, 6), (8, 9), (12, 0)) else device.short_name
