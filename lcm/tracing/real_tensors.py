"""Stand-ins for the tensors that exist before the step: weights, buffers, inputs and constants."""

import weakref
from typing import Any

import torch

from lcm.errors import LcmError
from lcm.graph import StorageKind, TensorSpec
from lcm.tracing import internals, layouts, values
from lcm.tracing.stand_in import StandIn, new_stand_in
from lcm.tracing.tape import Allocation, Lease, Tape


class RealTensors:
    """Tensors that share memory get stand-ins that share an allocation."""

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self._tape, self._device = tape, device
        self._leases: weakref.WeakValueDictionary[Any, Lease] = weakref.WeakValueDictionary()
        self._originals: list[torch.Tensor] = []
        """Held so that no id or address is used twice."""
        self._strays: dict[int, StandIn] = {}
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def stand_in(self, real: torch.Tensor, kind: StorageKind, name: str = "", host: bool = False) -> StandIn:
        if real.is_nested:
            raise LcmError("lcm cannot trace a torch.nested tensor. Pass a padded one, with a mask.")
        self._originals.append(real)
        spec = layouts.spec_of(real)
        if isinstance(real, StandIn):  # left by an earlier trace in a global cache
            own = Lease(self._tape, Allocation(real.lease.allocation.size_bytes, real.spec.host, kind=kind))
            own.contents = real.lease.contents
            return new_stand_in(real.spec, real.dtype, own, self._device)

        storage, item_bytes = internals.storage_identity(real), real.element_size()
        start_bytes, size_bytes = 0, real.untyped_storage().nbytes()
        own_bytes = real.numel() * item_bytes
        is_part = own_bytes < size_bytes and (storage, 0, size_bytes) not in self._leases
        if is_part and not real.is_cuda and layouts.is_dense(spec):
            # Only the batch would be sent to the device, not the data set that it was cut from.
            start_bytes, size_bytes, spec = spec.offset * item_bytes, own_bytes, spec._replace(offset=0)
        lease = self._leases.get((storage, start_bytes, size_bytes))
        if lease is None:
            allocation = Allocation(size_bytes, host, kind=kind, name=name)
            lease = self._leases[storage, start_bytes, size_bytes] = Lease(self._tape, allocation)
            self._learn_values(real, spec, lease, start_bytes)
        if lease.allocation.host:
            spec = spec._replace(host=True)
        return new_stand_in(spec, real.dtype, lease, self._device)

    def stray(self, real: torch.Tensor, cuda: bool) -> StandIn:
        """For a real tensor that reaches an op, such as a global that was not found in advance."""
        if id(real) not in self._strays:
            trained = real.requires_grad and real.is_leaf
            host = cuda and real.dim() == 0 and real.device.type == "cpu" and not trained
            self._strays[id(real)] = self.stand_in(real, "parameter" if trained else "buffer", host=host)
            if trained:
                self._gradients.append((real, real.grad))
                real.grad = None
        return self._strays[id(real)]

    def passing(self, real: torch.Tensor, host: bool) -> StandIn:
        """For one op's use of a script's data. It holds the real tensor only while its values may be read."""
        stand_in = self.stand_in(real, "input", host=host)
        self._originals.pop()
        self._leases.clear()
        return stand_in

    def keep_on_host(self, real: torch.Tensor, cuda: bool) -> None:
        self._strays[id(real)] = self.stand_in(real, "buffer", host=cuda)

    def trained_strays(self) -> list[torch.Tensor]:
        return [real for real, _ in self._gradients]

    def restore(self) -> None:
        """Autograd knows a stray itself and not its stand-in, so it gives it a gradient."""
        for real, gradient in self._gradients:
            real.grad = gradient

    @staticmethod
    def _learn_values(real: torch.Tensor, spec: TensorSpec, lease: Lease, start_bytes: int) -> None:
        allocation = lease.allocation
        discrete = not (real.is_floating_point() or real.is_complex() or real.is_quantized)
        if real.is_meta:
            if (
                discrete
                and allocation.kind != "parameter"
                and values.is_small(spec)
                and layouts.is_dense(spec)
            ):
                name = allocation.name or "a tensor"
                counts = "position" in name
                assumption = f"{name}, which is on meta, {'counts from 0' if counts else 'is all ones'}"
                lease.contents = values.assumed(
                    spec, values.counting if counts else values.constant(1), assumption
                )
            elif allocation.name == "boxes" and spec.shape[1:] == (4,) and values.is_small(spec):
                assumption = "the boxes, which are on meta, are 128 pixels wide and high"
                lease.contents = values.assumed(spec, values.boxes, assumption)
            return
        if not values.is_small(spec) or (allocation.kind == "parameter" and spec.numel > values.MAX_WEIGHTS):
            return
        lease.contents = values.given(real, start_bytes, allocation.size_bytes)
        # A scalar buffer is a counter, which would only make equal graphs differ.
        worth_a_range = allocation.kind == "input" or (spec.shape and not real.is_cuda)
        if discrete and worth_a_range and spec.numel and spec.dtype in ("bool", "uint8", "int32", "int64"):
            with internals.real_tensors():
                allocation.value_range = int(real.min()), int(real.max())
