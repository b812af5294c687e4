"""Finding the line of the user's code at which the host waits for the device."""

import sys
from pathlib import Path
from traceback import walk_stack

import torch

from lcm.tracing.python_calls import LCM_FOLDER, LIBRARIES
from lcm.tracing.tape import Tape

_PASSED = (str(Path(torch.__file__).parent), LCM_FOLDER)
_STEPPER = str(Path(__file__).with_name("stepping.py"))


def note_sync(tape: Tape) -> None:
    """Keep the line of the last entry, unless it is another library that waits."""
    for frame, line in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file == _STEPPER or not file.startswith(_PASSED):
            if file != _STEPPER and not file.startswith(LIBRARIES):
                entry = tape.entries[-1]
                tape.sync_lines[entry.module, entry.op.name, f"{Path(file).name}:{line}"] = None
            return
