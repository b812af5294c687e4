import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Inductor's trial builds take most of a minute.
os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes would ask the Hub for a kernel.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test touches the user's own store or tracking server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LCM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LCM_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="session")
def public_data():
    """The public measurements, which are not part of the repository."""
    path = Path(os.environ.get("LCM_PUBLIC_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not path.is_dir():
        pytest.skip("the public measurements are absent: set LCM_PUBLIC_DATA")
    return path


@pytest.fixture
def cli(capsys):
    """Runs the `lcm` command in this process, and gives its `code`, `out` and `err`."""
    from types import SimpleNamespace

    from lcm.cli import run

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call
