"""`vllm serve` on loopback, in processes of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import engines

START_SECONDS = 900
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


class Server:
    def __init__(self, port, log):
        self._address, self.log = f"http://127.0.0.1:{port}", log

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._address + path, data, headers)
        with _DIRECT.open(request, timeout=START_SECONDS) as response:
            return json.loads(response.read() or "null")


@contextlib.contextmanager
def started(folder, log, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = _flags(engines.OPTIONS | options | {"host": "127.0.0.1", "port": port})
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=os.environ | own, stdout=file, stderr=file, start_new_session=True
        )
    try:
        server, deadline = Server(port, log), time.monotonic() + START_SECONDS
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            with contextlib.suppress(OSError):
                server.ask("/health")
                break
            time.sleep(0.5)
        yield server
    finally:
        # Its workers are in its process group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
