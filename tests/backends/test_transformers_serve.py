"""A real ``transformers serve``, which is greedy unless it is told otherwise."""

import os
import sys
from pathlib import Path

import pytest

from asyncstop.backends import OpenAICompatible
from tests.backends.support import read, text
from tests.servers import free_port, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.real
async def test_it_is_made_to_sample():
    """From the first trace on, in both of the formats that it has."""
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", port]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    health = f"http://127.0.0.1:{port}/health"
    with serving(command, health, timeout=300, env=env, has_children=True):
        for api in ("chat", "responses"):
            llm = OpenAICompatible(f"http://127.0.0.1:{port}/v1", model=MODEL, api=api)
            source = llm.chat("Tell a long story.", max_tokens=10)
            replies = [await read(source, seed=seed) for seed in range(3)]
            assert len(set(map(text, replies))) == 3
            assert {reply[-1].finish_reason for reply in replies} == {"length"}
