"""Real `vllm serve` on the CPU, in a test host. SOFTUB_TEST_VLLM names the Python that has it."""

import functools
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from support import namespaces
from support.processes import MAX_WAIT, Process

PYTHON = os.environ.get("SOFTUB_TEST_VLLM")
MODEL = "distilbert/distilgpt2"
BLOCK_TOKENS = 128
# Six layers of keys and values, each 768 floats wide.
BYTES_PER_TOKEN = 6 * 2 * 768 * 4
START_SECONDS = 600

# A test module's `pytestmark`.
MARKS = [
    pytest.mark.skipif(not PYTHON, reason="`make test-vllm` runs it"),
    pytest.mark.timeout(2 * START_SECONDS),
]

_OPTIONS = f"""
    --served-model-name {MODEL} --dtype float32 --enforce-eager --max-model-len 1024
    --max-num-seqs 4 --max-num-batched-tokens 1024 --block-size {BLOCK_TOKENS}
    --kv-cache-memory-bytes {8192 * BYTES_PER_TOKEN} --gpu-memory-utilization 0.05
    --enable-prompt-tokens-details
""".split()

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
    # Servers agree on the hashes of blocks only if they share this.
    "PYTHONHASHSEED": "0",
    # Each process of a server would otherwise compile vLLM, torch and transformers again.
    "PYTHONDONTWRITEBYTECODE": "",
}

_SITE = {
    # The packages of these tests, and so their softub, come after vLLM's own.
    "sitecustomize.py": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",
    # MooncakeConnector asks for its accelerator's index, which on a CPU is an error.
    "cpu_index.py": "import torch\ndef patch(): torch.accelerator.current_device_index = lambda: 0",
    "cpu_index-0.dist-info/METADATA": "Name: cpu_index\nVersion: 0",
    "cpu_index-0.dist-info/entry_points.txt": "[vllm.general_plugins]\ncpu_index = cpu_index:patch",
}

_DOWNLOAD = f"""
from huggingface_hub import snapshot_download
wanted = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "model.safetensors"]
print(snapshot_download({MODEL!r}, allow_patterns=wanted))
"""


@functools.cache
def model_folder():
    """Downloads the model, which a test host cannot."""
    return subprocess.check_output([PYTHON, "-c", _DOWNLOAD], text=True).strip()


def prompt(seed, length=3 * BLOCK_TOKENS + 20):
    """Token ids. No two seeds share a block, and what follows depends on the early ones."""
    phrase = [1000 + (seed * 7919 + 104_729 * n * n) % 20_000 for n in range(length - 8)]
    return phrase + phrase[:8]


@contextmanager
def environment(**variables):
    """The variables with which `PYTHON` imports the softub of these tests, and stays offline."""
    with TemporaryDirectory() as folder:
        for name, text in _SITE.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text + "\n")
        first = [variables.pop("PYTHONPATH")] if "PYTHONPATH" in variables else []
        own = {"PYTHONPATH": ":".join([*first, folder]), "VLLM_CACHE_ROOT": folder}
        own["VLLM_RPC_BASE_PATH"] = folder
        yield os.environ | _VARIABLES | own | variables


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    # The tokens of the prompt that this server did not compute.
    cached: int
    response: dict


class Server:
    """Starts at once, and the first request waits for it, so several can start together.

    `connector` is --kv-transfer-config, as a dict. `run` are options for `softub run`, such as
    ["--mooncake"]; with None, vLLM starts without it. `options` go to `vllm serve`.
    """

    def __init__(self, host, *, connector=None, run=None, env=None, options=(), port=8000):
        if reason := namespaces.unavailable():
            pytest.skip(reason)
        self.host, self.url = host, f"http://{host.address}:{port}"
        self._ready = False
        command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model_folder(), *_OPTIONS]
        command += ["--host", host.address, "--port", str(port), *options]
        if connector is not None:
            command += ["--kv-transfer-config", json.dumps(connector)]
        if run is not None:
            command = [sys.executable, "-m", "softub", "run", *run, "--", *command]
        with ExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory())
            variables = environment(**{"VLLM_HOST_IP": host.address} | (env or {}))
            self._client = host.adopt(stack.enter_context(Process()))
            self._log = Path(folder, "log")
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [*host.prefix, *command],
                    env=stack.enter_context(variables),
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            stack.callback(self.kill)
            self._stack = stack.pop_all()

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while not self._ready:
            assert self._process.poll() is None, f"vLLM exited:\n{self.log()[-20_000:]}"
            assert time.monotonic() < deadline, f"vLLM did not start:\n{self.log()[-20_000:]}"
            try:
                self._client.call(_fetch, f"{self.url}/health", None)
                self._ready = True
            except ConnectionError:
                time.sleep(0.2)
        return self

    def request(self, path, body=None):
        """The text of the response to a POST of `body` as JSON, or with no body to a GET."""
        self.wait()
        try:
            return self._client.call(_fetch, self.url + path, body)
        except (ConnectionError, AssertionError) as error:
            raise AssertionError(f"{path}: {error}\n{self.log()[-20_000:]}") from None

    def complete(self, prompt, max_tokens=16, **fields):
        """Continues a text or a list of token ids, greedily."""
        body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True} | fields
        response = json.loads(self.request("/v1/completions", body))
        cached = (response["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        return Completion(response["choices"][0]["token_ids"], cached or 0, response)

    def forget_prefixes(self):
        """Empties vLLM's own prefix cache, and not its connector's."""
        self.request("/reset_prefix_cache", {})

    def await_idle(self):
        """Returns once it has no request, and its connector has nothing left to save."""
        self.request("/pause?mode=wait&clear_cache=false", {})
        self.request("/resume", {})

    def metric(self, name):
        """The sum of a Prometheus metric over its labels."""
        lines = self.request("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def log(self):
        return self._log.read_text(errors="replace")

    def signal(self, number):
        """Sends it to every process of the server."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._ready = False
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()


def _fetch(url, body):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=MAX_WAIT - 5) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        raise ConnectionError(f"{error}: {error.read().decode()}") from None
    except OSError as error:
        raise ConnectionError(str(error)) from None
