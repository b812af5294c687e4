"""From an unchanged script to the Graph of one steady step. The script runs in a process of its own."""

from lcm.tracing.scripts.exchange import Loading, ScriptStep
from lcm.tracing.scripts.launching import read_command, trace_script

__all__ = ["Loading", "ScriptStep", "read_command", "trace_script"]
