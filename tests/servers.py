"""Real server processes on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

MODELFILE = '''FROM {gguf}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER num_ctx {context}
PARAMETER num_thread 1
'''


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, health_url, *, timeout=120, env=None, has_children=False):
    """Run `command` for the length of the block, which starts once `health_url` answers."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env) as process,
    ):
        try:
            deadline = time.monotonic() + timeout
            while not _answers(health_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:]!r}")
                time.sleep(0.05)
            yield process
        finally:
            if has_children:  # Killed outright, it would leave its model's process running.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
            process.kill()


@contextmanager
def llama(*options, slots=8, gguf=None):
    """Start ASYNCSTOP_LLAMA_SERVER on the model in ASYNCSTOP_GGUF, and give its base URL."""
    port = free_port()
    command = [os.environ["ASYNCSTOP_LLAMA_SERVER"], "-m", gguf or os.environ["ASYNCSTOP_GGUF"]]
    command += ["--host", "127.0.0.1", "--port", port, "-np", slots, "-c", 1024 * slots]
    with serving([*command, "--metrics", *options], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(*, context=2048):
    """Start ASYNCSTOP_OLLAMA with one slot and ASYNCSTOP_GGUF as "smol", and give its base URL."""
    program, host = os.environ["ASYNCSTOP_OLLAMA"], f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HOME": home, "OLLAMA_HOST": host, "OLLAMA_MODELS": f"{home}/models"}
        env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "1"}
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(MODELFILE.format(gguf=os.environ["ASYNCSTOP_GGUF"], context=context))
        with serving([program, "serve"], f"http://{host}/api/version", env=env, has_children=True):
            create = [program, "create", "smol", "-f", modelfile]
            subprocess.run(create, env=env, check=True, capture_output=True)
            yield f"http://{host}/v1"


def _answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
