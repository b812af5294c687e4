"""Starting the script's process, and ending it with all that it started."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lcm.devices import DeviceSpec
from lcm.errors import LcmError
from lcm.tracing.scripts.exchange import ScriptCall, ScriptStep, read_reply, write_request

SEVERAL_PROCESSES = (
    "lcm runs a script as one process on one GPU. Start it that way for one GPU's step, and see "
    "`lcm plan` for several."
)
_LAUNCHERS = (
    *("torchrun", "accelerate", "deepspeed", "mpirun", "srun"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
)
_GRACE_S = 30
"""For the process to say what it saw, once its time is up."""
# lcm need not be installed, and its folder must not stay on the script's path.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import lcm; del sys.path[0]; "
    "from lcm.tracing.scripts.worker import main; main(sys.argv[2])"
)


def read_command(words: Sequence[str]) -> ScriptCall:
    """A script or ``-m module``, and its arguments. "python" may come first."""
    words = list(words)
    if words and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    is_module = words[:1] == ["-m"]
    if not (words := words[is_module:]):
        raise LcmError("Name the script to run, as in `lcm run -d a100 -- train.py --batch 256`.")
    target, *arguments = words
    if (target if is_module else Path(target).name) in _LAUNCHERS:
        raise LcmError(f"Leave out {target}, and name the script itself. {SEVERAL_PROCESSES}")
    if not is_module:
        target = str(Path(target).expanduser())
        if not Path(target).is_file():
            raise LcmError(f"There is no script {target}. Name a Python file, or a module after -m.")
        if Path(target).suffix in (".sh", ".ipynb"):
            raise LcmError(f"{target} is no Python script. Name the .py file that trains the model.")
    return ScriptCall(target, tuple(arguments), is_module)


def trace_script(call: ScriptCall, device: DeviceSpec, timeout_s: float) -> ScriptStep:
    """Run the script until it has taken a steady step on `device`. What it prints goes to stderr."""
    with tempfile.TemporaryDirectory(prefix="lcm-run-", ignore_cleanup_errors=True) as folder:
        write_request(Path(folder), call, device, timeout_s)
        command = [sys.executable, "-P", "-u", "-c", _START, str(Path(__file__).parents[3]), folder]
        # In a session of its own, so that Ctrl-C reaches no handler of the script's that would save.
        process = subprocess.Popen(command, stdout=2, start_new_session=True)
        try:
            code = process.wait(timeout_s + _GRACE_S)
        except subprocess.TimeoutExpired:
            raise LcmError(f"{call.name} took no step in {timeout_s:g} s. Raise --timeout-s.") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if step := read_reply(Path(folder)):
            return step
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"left with exit code {code}"
    raise LcmError(f"{call.name} {how} before lcm had found a step. Its own output is above.")
