"""Where transformers would need a real GPU, or real tokens."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from lcm.tracing import values
from lcm.tracing.scripts.replacing import ImportWatch, wrap
from lcm.tracing.stand_in import StandIn

_HUB_KERNELS = (
    "With the kernels package, transformers may replace some layers by faster kernels from the Hub. lcm "
    "costed torch's own ops for them."
)


def adapt_transformers(imports: ImportWatch, remark: Callable[[str], None]) -> None:
    replaces_layers = os.environ.get("USE_HUB_KERNELS", "yes").lower() in ("1", "on", "yes", "true")
    # It would load weights in threads, which are not traced, and kernels that need the driver.
    os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO")

    def attention(choose: Any, model: Any, attn_implementation: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "flash" in (attn_implementation or ""):
            remark(f"{attn_implementation} was costed as torch's own fused attention, padding included.")
            attn_implementation = "sdpa"
        return choose(model, attn_implementation, *args, **kwargs)

    def adapt_models(library: Any) -> None:
        wrap(library.PreTrainedModel, "_check_and_adjust_attn_implementation", attention)
        if replaces_layers and hasattr(library, "_kernels_enabled") and find_spec("kernels"):
            remark(_HUB_KERNELS)

    imports.after("transformers.modeling_utils", adapt_models)
    imports.after(
        "transformers.generation.stopping_criteria",
        lambda library: wrap(library.EosTokenCriteria, "__call__", _never_done),
    )


def _never_done(is_done: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Made-up tokens must not end a sequence, so `generate` runs to its limit."""
    done = is_done(*args, **kwargs)
    if type(done) is StandIn:
        done.lease.contents = values.assumed(done.spec, values.constant(False), None)
    return done
