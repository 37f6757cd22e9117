"""A network namespace with nothing but loopback.

Ray asks cloud metadata addresses as it starts, and both Ray and torchft listen on every interface with no
authentication, so neither may run anywhere else.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from typing import NoReturn

import psutil

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def is_isolated() -> bool:
    return [name for name, state in psutil.net_if_stats().items() if "up" in state.flags.split(",")] == ["lo"]


def require_isolation() -> None:
    if not is_isolated():
        sys.exit("This runs only where loopback is the one network. Start it with `python -m benchmarks`.")


def restart_isolated() -> NoReturn:
    """Replaces this process with the same command in a new namespace."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    enter = [*unshare, sys.executable, "-m", __name__]
    if shutil.which("unshare") is None:
        _refuse("`unshare` is not installed. It comes with util-linux.")
    trial = subprocess.run(enter, capture_output=True, text=True, check=False)
    if trial.returncode:
        _refuse(
            f"{trial.stderr.strip()}\nRun as root, allow unprivileged user namespaces, "
            "or use a container with no network and the model already downloaded."
        )
    os.execvp("unshare", [*enter, sys.executable, *sys.orig_argv[1:]])


def _refuse(reason: str) -> NoReturn:
    sys.exit(f"The benchmarks need a network namespace of their own, and cannot make one: {reason}")


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    require_isolation()
    if command := sys.argv[1:]:
        os.execv(command[0], command)
