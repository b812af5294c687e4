"""The kernels on the spare dispatch key, which only a tracing thread turns on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lcm.errors import LcmError
from lcm.tracing import composites, internals
from lcm.tracing.cuda import attention, autocast, layers, recurrent
from lcm.tracing.tape import active

_LOWERINGS: dict[str, Callable[..., Any]] = {
    **composites.LOWERINGS,
    **layers.LOWERINGS,
    **attention.LOWERINGS,
    **recurrent.LOWERINGS,
}
"""Each takes the recorder and the op's arguments, and may return NotImplemented to leave the op as it is."""


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register them, once. They last as long as the libraries that the cache holds."""
    if internals.spare_key_is_taken():
        raise LcmError(
            f"Another extension uses the dispatch key {internals.SPARE_KEY}. Trace without importing it."
        )
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, internals.SPARE_KEY)
    policies = autocast.policies()
    # The CPU's autocast has lists of its own, which must not apply.
    for name in {*policies, *_LOWERINGS, *internals.aten_ops_with_kernel("AutocastCPU")}:
        packet, _, overload = name.partition(".")
        func = getattr(getattr(torch.ops.aten, packet), overload or "default")
        aten.impl(name, _kernel(name, func, policies.get(name)), internals.SPARE_KEY)
    return everything, aten


def _kernel(name: str, func: internals.Overload, policy: autocast.Policy | None) -> Callable[..., Any]:
    lowering, anywhere = _LOWERINGS.get(name), composites.LOWERINGS.get(name)
    # What such an op calls is still subject to autocast: cross_entropy_loss calls nll_loss, for one.
    transparent = not policy and not lowering and internals.is_composite(func)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        if recorder is not None and name != "to.device" and recorder.runs_for_real(args, kwargs):
            with internals.without_spare_key(or_autocast=True):
                return func(*args, **kwargs)
        if recorder is None or not recorder.placement.cuda:
            with internals.without_spare_key(or_autocast=False):
                result = anywhere(recorder, *args, **kwargs) if anywhere else NotImplemented
                return func(*args, **kwargs) if result is NotImplemented else result
        if transparent:
            return internals.call_composite(func, *args, **kwargs)
        lower_dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        with internals.without_spare_key(or_autocast=True):
            if policy and lower_dtype:
                args, kwargs = policy(autocast.Caster(recorder, lower_dtype), func, args, kwargs)
            result = lowering(recorder, *args, **kwargs) if lowering else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

    return kernel
