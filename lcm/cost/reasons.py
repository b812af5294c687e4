"""Which of a cost's reasons matter most.

Reasons are plain sentences from every stage, and from saved graphs of any release, so they are known by
their words. One that is not listed here ranks above the small remarks and below the rest.
"""

import re
from collections import Counter
from collections.abc import Iterable

# What the reader must not miss, by topic. Within a topic, the first phrase matters most.
PRESSING = {
    "it does not fit": ("It does not fit", "Whether it fits is too close", "It fits only as the allocator"),
    "how it would fit": ("It would fit with",),
    "a script's run may cost more": (
        "more on the device than this step",
        "The device_map would move",
        "lcm stopped generate early",
        "The script did not train",
        "more on the device after each step",
        "had not stepped when lcm stopped",
        "After this step, ",
        "The data loader also has batches",
        "The steps differ in size",
        "the data loader needs",
    ),
    "what makes it uncertain": (
        "The tracer had to guess",
        "No data backs",
        " failed. ",
        "busy or throttled",
        "Another process used the device",
        "throttled by heat",
        "The samples are noisy",
        " not modelled. ",
        "The interval is ",
    ),
    "the question may be misread": (
        "A model also runs after each update",
        "needs a real GPU",
        "moves its model to the CPU",
        "which a real GPU would refuse",
        "reads values that a trace does not have",
        "has no fake kernel",
        "on large tensors on the host",
        "The config names no dtype",
        "lcm runs no remote code",
        "The model's files ",
        " ignores ",
        "needs kernels from elsewhere",
        "was traced as one device's work",
        "has no optimizer",
        "is in eval() mode",
        "is given only text",
        "The experts are counted as quantised",
        "has no units for",
        "has no matrix units for",
        "in plain PyTorch",
        "The paged optimizer's states",
    ),
}
WIDENING = (
    "The host's time to issue the ops matters",
    "The model has seen no",
    "The model has few or no measurements",
    "The model has not seen",
    "Some ops are timed by a formula",
    "than any of their kind",
    "No measurement checks",
)
SMALL = (
    "The model is fitted to torch",
    " bits each, with their scales",
    "The optimizer's states are",
    "The step accumulates",
    "without naming a device",
    "What the script saved was dropped",
    "An evaluation was cut short",
)

_PHRASES = [*(phrase for phrases in PRESSING.values() for phrase in phrases), *WIDENING, "", *SMALL]
_TOPICS = {phrase: topic for topic, phrases in PRESSING.items() for phrase in phrases}
_KNOWN = re.compile("|".join(map(re.escape, filter(None, _PHRASES))))


def ranked(reasons: Iterable[str]) -> list[str]:
    """Each pressing topic has its say before any has a second, so that none crowds out another."""
    places = {reason: min(map(_PHRASES.index, _KNOWN.findall(reason) or [""])) for reason in reasons}
    said = Counter[str]()
    leading, others = list[str](), list[str]()
    for reason in sorted(places, key=places.__getitem__):
        topic = _TOPICS.get(_PHRASES[places[reason]], "")
        (leading if topic and not said[topic] else others).append(reason)
        said[topic] += 1
    return leading + others
