"""A Redis of the run's own, on loopback and behind a random password, for when no URL is given."""

import ctypes
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial

from gan_ddp.errors import TrainingError, UserError

_PR_SET_PDEATHSIG = 1


class PrivateRedis:
    def __init__(self) -> None:
        if (program := shutil.which("redis-server")) is None:
            raise UserError(
                "strategy.name=redis needs a Redis. Give strategy.url=redis://host:6379, or install redis-server "
                "(apt install redis-server, or brew install redis) and one is started for you."
            )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        password = secrets.token_hex(16)
        self.url = f"redis://:{password}@127.0.0.1:{port}"
        # In its own session, so that Ctrl-C reaches only us; but it must not outlive us.
        die_with_us = (
            partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL) if sys.platform == "linux" else None
        )
        self._process = subprocess.Popen(
            [program, "-"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_us,
        )
        assert self._process.stdin is not None
        with self._process.stdin as settings:  # Arguments would show the password to every user.
            settings.write(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'.encode())
            settings.write(b"proto-max-bulk-len 64gb\nclient-query-buffer-limit 64gb\n")  # A net is one value.
        self._wait_until_listening(port)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _wait_until_listening(self, port: int) -> None:
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.02)
        self.stop()
        raise TrainingError("redis-server did not start. Start one yourself, and give its address as strategy.url.")
