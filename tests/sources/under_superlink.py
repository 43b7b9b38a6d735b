"""Runs a shell script beside a SuperLink of its own. Only for a fresh network namespace."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

PORT = 8000
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
    (home := Path(os.environ["FLWR_HOME"])).mkdir(parents=True)
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{PORT}"\n'
        "insecure = true\n"
    )
    link = psutil.Popen(["flower-superlink", "--insecure", "--simulation", "--port", str(PORT)])
    try:
        while link.poll() is None and socket.socket().connect_ex(("127.0.0.1", PORT)):
            time.sleep(0.1)
        sys.exit(subprocess.run(["bash", "-ec", sys.argv[1]], timeout=600).returncode)
    finally:
        started = [link, *link.children(recursive=True)]
        link.terminate()
        for process in psutil.wait_procs(started, timeout=5)[1]:
            process.kill()
