import json

import pytest
import torch

import lcm
from lcm.devices.hosts import local_host, read_host_file


@pytest.fixture(autouse=True)
def one_thread():
    """With several threads, other tests that run meanwhile would make the samples contended."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_doctor_passes_a_sound_backend_and_fails_one_whose_clock_misses_the_work(cli, tmp_path):
    class Hasty(lcm.Backend, name="hasty"):
        def spec(self):
            return lcm.DeviceSpec("Hasty", "hasty", "cpu", 2**28, 0.01, 2**20, 1, 0.0001)

    sound = cli("doctor", "--device", "cpu", "--json")
    assert sound.code == 0 and len(json.loads(sound.out)["checks"]) == 8
    (tmp_path / "host.json").write_text(sound.out)
    assert read_host_file(tmp_path / "host.json").python_ns == local_host().python_ns
    hasty = cli("doctor", "--device", "hasty")
    assert hasty.code == 1 and "compute, bandwidth" in hasty.err
