import multiprocessing
import tempfile
import textwrap
from pathlib import Path

import pytest

from lcm.devices import resolve_device
from lcm.tracing.scripts import read_command
from lcm.tracing.scripts.exchange import read_reply, write_request

HEADER = "import sys, torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader, TensorDataset\n"
# Only what does not ask about a GPU as it is imported may be there before the script's process is set up.
_PRELOADED = ["lcm.tracing.scripts.worker", "torch._dynamo", "pandas", "scipy.signal", "sklearn.metrics"]
_PRELOADED += [
    "matplotlib.pyplot",
    "huggingface_hub.hf_api",
    "torchvision",
    "torch.distributed.fsdp",
]
_START = """
import multiprocessing, os
multiprocessing.set_start_method(None, force=True)
os.chdir(folder); os.environ.update(environment)
log = os.open(exchange + "/output", os.O_WRONLY | os.O_CREAT)
os.dup2(log, 1); os.dup2(log, 2)
import sys; sys.stdout.reconfigure(write_through=True)
from lcm.tracing.scripts.worker import main
main(exchange)
"""


@pytest.fixture
def run_script(tmp_path):
    """Traces the text of a script in `tmp_path`. Its process is a fork, which has torch imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)

    def run(source, *arguments, device="a100", timeout_s=120, environment=()):
        (tmp_path / "train.py").write_text(HEADER + textwrap.dedent(source))
        call = read_command([str(tmp_path / "train.py"), *map(str, arguments)])
        with tempfile.TemporaryDirectory() as exchange:
            write_request(Path(exchange), call, resolve_device(device), timeout_s)
            names = {"folder": str(tmp_path), "exchange": exchange, "environment": dict(environment)}
            process = context.Process(target=exec, args=(_START, names))
            process.start()
            process.join(timeout_s + 60)
            process.kill()
            run.output = Path(exchange, "output").read_text()
            print(run.output)
            step = read_reply(Path(exchange))
        assert step is not None
        return step

    return run
