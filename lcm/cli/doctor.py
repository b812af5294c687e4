"""`lcm doctor`: can this machine's measurements be trusted?"""

import json
from typing import Annotated

from typer import Option

import lcm
from lcm.cli.options import JsonOption, StoreOption, store_path
from lcm.errors import LcmError


def command(
    device: Annotated[
        str | None, Option("--device", "-d", help="A local device. Default: cuda if there is one, else cpu.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    host_only: Annotated[bool, Option("--host-only", help="Only measure the host, in about a second.")] = False,
) -> None:
    """Measure this machine as a host, and check its backend against work whose cost is known."""
    from lcm.devices.hosts import SERVER, local_host
    from lcm.profiling.checkup import check_backend, check_store, default_device
    from lcm.profiling.measurer import Measurer
    from lcm.profiling.record import device_key

    measurer = Measurer(device or default_device())
    versions = {"lcm": lcm.__version__, **measurer.versions}
    host = local_host(measurer.device)
    if not as_json:
        print(f"{device_key(measurer.device)}: {', '.join(map(' '.join, versions.items()))}")
        launch = f", a launch {host.launch_us:.1f} µs ({SERVER.launch_us})" if host.launch_us else ""
        turn = f"{host.python_ns:.0f} ns (a typical server: {SERVER.python_ns:.0f})"
        print(f"host: a turn of a Python loop takes {turn}{launch}", flush=True)
    findings = []
    for checks in () if host_only else (check_backend(measurer.device), check_store(store_path(store))):
        for finding in checks:
            findings.append(finding)
            if not as_json:
                print(f"{finding.verdict:<9}{finding.check:<15}{finding.detail}", flush=True)
    if as_json:
        checked = [finding._asdict() for finding in findings]
        probes = {"python_ns": host.python_ns, "launch_us": host.launch_us}
        document = {"device": measurer.device.name, "versions": versions, "host": probes, "checks": checked}
        print(json.dumps(document, indent=2))
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise LcmError(
            f"These checks failed: {', '.join(failed)}. Do not rely on measurements until they pass."
        )
