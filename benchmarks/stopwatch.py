"""Time a program that runs in a pseudo-terminal."""

import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

# A program prints this marker to exclude its setup from the measured time.
START_MARKER = "<start>"


class Timing(NamedTuple):
    """Wall time, peak memory of the largest process (`gigabytes`), and longest output gap (`silence`).

    Both times are in seconds.
    """

    seconds: float
    gigabytes: float
    silence: float


def time_python(*arguments, **environment):
    """Run Python with `arguments` and additional `environment` variables, and return its `Timing`."""
    # A child inherits its parent's peak memory, so a small intermediate process starts it.
    command = [sys.executable, "-S", __file__, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return Timing(*json.loads(process.stdout))


def time_command(*arguments, **environment):
    """Run the `gatefit` command with `arguments` and return its `Timing`."""
    return time_python("-m", "gatefit", *arguments, **environment)


def _time_in_terminal(command):
    controller_fd, terminal_fd = pty.openpty()
    timestamps, output = [time.perf_counter()], b""
    process = subprocess.Popen(
        command, stdout=terminal_fd, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal_fd)
    with suppress(OSError):  # A pseudo-terminal reports end of file as OSError.
        while chunk := os.read(controller_fd, 1 << 16):
            output = (output + chunk)[-2000:]
            if START_MARKER.encode() in chunk:
                timestamps.clear()
            timestamps.append(time.perf_counter())
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed: {output.decode(errors='replace')}")
    timestamps.append(time.perf_counter())
    max_output_gap = max(map(float.__sub__, timestamps[1:], timestamps))
    return Timing(timestamps[-1] - timestamps[0], usage.ru_maxrss * 1024 / 1e9, max_output_gap)


if __name__ == "__main__":
    print(json.dumps(_time_in_terminal(sys.argv[1:])))
