"""Processes that build and trace models side by side.

Unlike multiprocessing's, they are spoken to in lines of JSON, and never import the caller's main module.
"""

import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from lcm.errors import LcmError, first_line


class ProcessLost(LcmError):
    """A process died during a call. Another takes its place."""


class Pool:
    """Calls one module-level function, whose arguments and result are JSON. Processes start on demand."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self._processes = [_Process(function) for _ in range(size)]
        self._idle: queue.LifoQueue[_Process] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    def submit(self, *arguments: Any) -> Future[Any]:
        """What the function raises becomes an LcmError."""
        return self._threads.submit(self._call, arguments)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        process = self._idle.get()
        try:
            return process.call(arguments)
        finally:
            self._idle.put(process)


class _Process:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._command = [sys.executable, "-m", __name__, function.__module__, function.__name__]
        self._child: subprocess.Popen[str] | None = None
        self._closed = False

    def call(self, arguments: tuple[Any, ...]) -> Any:
        if self._closed:
            raise ProcessLost("The pool is closed.")
        child = self._child = self._child or subprocess.Popen(
            self._command,
            cwd=Path(__file__).parents[2],  # Where lcm is importable, installed or not.
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            process_group=0,  # Ctrl-C reaches the parent alone, which stops it.
        )
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(arguments), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()).endswith("\n"):
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()
            raise ProcessLost(f"The tracing process ended with the code {child.returncode}.")
        answer = json.loads(line)
        if "error" in answer:
            raise LcmError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child.kill()
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout)):
                with suppress(OSError):
                    pipe.close()


def _serve(module: str, name: str) -> None:
    """It ends with its input, so it does not outlive a parent that was killed."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no answer.
    function = getattr(import_module(module), name)
    for line in sys.stdin:
        try:
            answer = {"result": function(*json.loads(line))}
        except Exception as error:
            answer = {"error": first_line(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
