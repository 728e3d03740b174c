"""A user's network that misbehaves in its fifth call, in the way that `UNRULY` names."""

import ctypes
import os
import signal
import subprocess
import time
from itertools import count
from pathlib import Path


def hold_the_gil():
    ctypes.PyDLL(None).pause()


def stay():
    """Start a program, say which processes there are, and never return."""
    child = subprocess.Popen(["sleep", "600"])
    Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.part", "pids")
    while True:
        hold_the_gil()


FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(7),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raise": lambda: 1 / 0,
    "hang": lambda: time.sleep(600),
    "stay": stay,
}


def network():
    from torch import distributed, nn

    steps = count(1)

    def misbehave(*_):
        if next(steps) == 5 and (not distributed.is_initialized() or distributed.get_rank() == 1):
            print("my last words")
            FAULTS[os.environ["UNRULY"]]()

    layers = nn.Sequential(nn.Linear(8, 2))
    layers.register_forward_pre_hook(misbehave)
    return layers
