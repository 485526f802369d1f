"""A vLLM server for granite-docling on loopback, and a client that has it read a page."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tools.pictures import DOCLING, PROMPT

INT8 = ("--quantization", "vitops_int8")
_HOST = "127.0.0.1"
_OPTIONS = "--dtype bfloat16 --max-model-len 4096 --max-num-seqs 1 --skip-mm-profiling --no-enable-prefix-caching"
# Without the first three, vLLM looks for an outside address and reports its use.
_ENVIRONMENT = {
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_open = build_opener(ProxyHandler({})).open


@dataclass
class Engine:
    address: str
    log: Path

    def read(self, image, max_tokens):
        """The text, and the seconds that it took."""
        image.save(file := io.BytesIO(), "png")
        picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": PROMPT}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, "temperature": 0}
        request = Request(
            f"{self.address}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        start = time.perf_counter()
        with _open(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"], time.perf_counter() - start


@contextmanager
def serving(*options, model=DOCLING, **environment):
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", _HOST, "--port", str(port)]
    inherited = {name: value for name, value in os.environ.items() if name != "VITOPS_VLLM"}
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(
            [*command, *_OPTIONS.split(), *options],
            env=inherited | _ENVIRONMENT | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        engine = Engine(f"http://{_HOST}:{port}", Path(log.name))
        try:
            while not _is_up(engine):
                if server.poll() is not None:
                    raise RuntimeError(f"vLLM ended as it started:\n{engine.log.read_text()}")
                time.sleep(0.5)
            yield engine
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def _is_up(engine):
    try:
        _open(f"{engine.address}/health").close()
    except OSError:
        return False
    return True
