"""Device specs: the catalogue, users' spec files and the devices of this machine. And their hosts."""

from lcm.devices.hosts import Host, HostLike, resolve_host
from lcm.devices.names import DeviceLike, resolve_device
from lcm.devices.spec import DeviceSpec

__all__ = ["DeviceLike", "DeviceSpec", "Host", "HostLike", "resolve_device", "resolve_host"]
