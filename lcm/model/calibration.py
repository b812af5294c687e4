"""How wide the intervals must be. Training fits this to errors on what it left out.

A spread is the half-width of a 90% interval in log space: the interval of x is x * exp(±spread).
"""

import math
from dataclasses import dataclass, field

import numpy as np

from lcm.devices import DeviceSpec
from lcm.graph import Step
from lcm.model.host import HostModel
from lcm.model.setting import device_key

COVERAGE = 0.9

# No left-out data can calibrate these, since they are for what no data covers. They are judgements.
UNBACKED_SPREAD = math.log(3)
FLOORED_SPREAD = math.log(1.6)
"""For an op that the network put under a physical floor."""
UNCHECKED_PEAK_SPREAD = math.log(1.2)
"""For the memory of a compiled step, or of one with an op whose workspace could be anything."""
RULED_WORKSPACE_SPREAD = 0.05
"""For a workspace that follows from torch's source. Only cuDNN's choices are learned and calibrated."""
LEAST_SPREAD = 0.02


@dataclass(frozen=True)
class Line:
    """A spread as a product of powers of the risks."""

    scale: float = math.log(2)
    powers: tuple[float, ...] = ()

    def __call__(self, risks: np.ndarray) -> np.ndarray:
        exponent = np.log(risks[:, : len(self.powers)]) @ np.array(self.powers)
        return np.minimum(np.maximum(self.scale * np.exp(exponent), LEAST_SPREAD), UNBACKED_SPREAD)


@dataclass(frozen=True)
class Spreads:
    """For one kind of device. The defaults stand where there were too few labels to do better."""

    context: float = 0.15
    """What is left of an op's spread in a step, once it has been measured alone."""
    peak: float = 0.1
    reserved: float = 0.25
    workspace: float = math.log(2)


@dataclass(frozen=True)
class Calibration:
    ops: dict[str, Line] = field(default_factory=dict)
    """By expert."""
    steps: dict[str, Line] = field(default_factory=dict)
    """By the names that `step_classes` gives."""
    kinds: dict[str, Spreads] = field(default_factory=dict)
    host: HostModel = field(default_factory=HostModel)

    def of(self, kind: str) -> Spreads:
        return self.kinds.get(kind) or Spreads()

    def step_line(self, device: DeviceSpec, step: Step) -> Line:
        return next((self.steps[name] for name in step_classes(device, step) if name in self.steps), Line())


def step_classes(device: DeviceSpec, step: Step) -> tuple[str, str]:
    """The steps whose errors speak for this one's: its like on its device, and then those on any."""
    mode = "compiled" if step.compile else "eager"
    return f"{device_key(device)}/{mode}/{'training' if step.train else 'inference'}", f"{device.kind}/{mode}"


def conformal_quantile(scores: np.ndarray) -> float:
    """The bound that a new score stays under with probability COVERAGE, as near as so few allow."""
    rank = min(math.ceil((len(scores) + 1) * COVERAGE), len(scores))
    return float(np.sort(scores)[rank - 1])
