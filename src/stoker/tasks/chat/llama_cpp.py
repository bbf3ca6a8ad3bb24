"""Runs llama.cpp's programs, where they are installed."""

import http.client
import json
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

from stoker.errors import InputError, StokerError

K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
PATIENCE_SECONDS = 600
POLL_SECONDS = 0.05


def is_installed() -> bool:
    return shutil.which("llama-server") is not None


def quantizer(dtype: str) -> Callable[[Path, Path], None]:
    if (program := shutil.which("llama-quantize")) is None:
        raise InputError(
            f"--dtype {dtype} needs llama.cpp's llama-quantize on the PATH. Install it, or use q8_0."
        )

    def quantize(source: Path, target: Path) -> None:
        command = [program, str(source.absolute()), str(target.absolute()), dtype.upper()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise _failure("llama-quantize", result.stderr)

    return quantize


class Server:
    """llama-server on one file, for this process alone."""

    def __init__(self, file: Path, context: int) -> None:
        self._key = secrets.token_hex()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        options = {"--model": file.absolute(), "--ctx-size": context, "--parallel": 1, "--api-key": self._key}
        options |= {"--host": "127.0.0.1", "--port": self._port}
        self._command = ["llama-server", *(str(word) for option in options.items() for word in option)]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = stack.enter_context(
                subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
            stack.callback(process.kill)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError, StokerError):
                    self._ask("GET", "/health")
                    self._stack = stack.pop_all()
                    return self
                time.sleep(POLL_SECONDS)
            log.seek(0)
            raise _failure("llama-server", log.read())

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def tokenize(self, text: str) -> list[int]:
        return self._ask("POST", "/tokenize", content=text, parse_special=True)["tokens"]

    def answer(self, prompt: list[int], limit: int) -> list[int]:
        """Greedy, with its stop token. The server refuses bytes that are no text, so it ends before any."""
        settings = {"temperature": 0, "cache_prompt": False, "return_tokens": True}
        try:
            return self._ask("POST", "/completion", prompt=prompt, n_predict=limit, **settings)["tokens"]
        except StokerError as error:
            if "Failed to parse" not in str(error):
                raise
        return self.answer(prompt, limit // 2) if limit > 1 else []

    def _ask(self, method: str, path: str, **body: Any) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, PATIENCE_SECONDS)) as connection:
            connection.request(
                method, path, json.dumps(body) if body else None, {"Authorization": f"Bearer {self._key}"}
            )
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status != 200:
            raise _failure("llama-server", text)
        return json.loads(text)


def _failure(program: str, output: str) -> StokerError:
    lines = output.strip().splitlines() or ["no message"]
    cause = next((line for line in lines if "error" in line.lower()), lines[-1])
    return StokerError(f"{program} failed on the export: {cause[:300]}. Nothing was written.")
