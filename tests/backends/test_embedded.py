"""`Embedded` as users call it, on a tiny model: streams, batching, cancelling and bad input."""

import asyncio
import json
import threading
from contextlib import aclosing
from functools import partial

import anyio
import pytest

from asyncstop.backends._embedded.backend import Embedded
from asyncstop.errors import SetupError, TraceError
from asyncstop.sources import TraceRequest
from tests.backends.test_embedded_models import (
    LETTERS,
    assert_plain,
    letter_tokenizer,
    tiny,
    torch,
)


def embed(model=None, **options):
    return Embedded(model or tiny(), tokenizer=letter_tokenizer(), **options)


async def read(source, seed=0, top_logprobs=5):
    return [chunk async for chunk in source(TraceRequest(seed, seed, top_logprobs))]


async def text(source, seed=0):
    return "".join(chunk.text for chunk in await read(source, seed))


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "asyncstop"]


class Passes:
    """Records the shape of each forward pass, and holds the model at the numbered one."""

    def __init__(self, model, hold=None):
        self.shapes, self._hold = [], hold
        self._reached, self.release = threading.Event(), threading.Event()
        model.register_forward_pre_hook(self._enter, with_kwargs=True)

    def _enter(self, module, args, kwargs):
        self.shapes.append(tuple(kwargs["input_ids"].shape))
        if len(self.shapes) == self._hold:
            self._reached.set()
            assert self.release.wait(30)

    async def held(self):
        """Wait until the model is held, and every task that was started has queued its trace."""
        assert await asyncio.to_thread(self._reached.wait, 30)
        await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_chunks(backend):
    """On either loop, chunks carry tokens, logprobs, the prompt's size and why the reply ended."""
    model = tiny()

    async def main():
        async with embed(model) as llm:
            source = llm.chat("Hello", temperature=0.7, max_tokens=6)
            return await read(source), await read(source, top_logprobs=0)

    chunks, bare = anyio.run(main, backend=backend)
    assert_plain(model, "Hello", chunks)
    assert [chunk.count() for chunk in chunks] == [1] * 6
    assert (chunks[0].prompt_tokens, chunks[-1].output_tokens) == (5, 6)
    assert [chunk.finish_reason for chunk in chunks] == [None] * 5 + ["length"]
    assert [chunk.top_logprobs for chunk in bare] == [None] * 6
    assert not threads()


async def test_a_trace_depends_on_its_seed_alone():
    """A seed gives the same text alone as in company, and other seeds give other texts."""
    async with embed() as llm:
        source, other = llm.chat("Hello", max_tokens=20), llm.chat("Another one", max_tokens=9)
        alone = [await text(source, seed) for seed in range(3)]
        together = await asyncio.gather(text(other), *(text(source, seed) for seed in range(3)))
    assert together[1:] == alone
    assert len(set(alone)) == 3


async def test_prompts_are_read_once_and_share_a_batch():
    """Two prompts are read once each, even for a late trace, and their traces share each step."""
    model = tiny()
    async with embed(model) as llm:
        passes = Passes(model, hold=1)
        prompts = ["Hello", "Hello", "Goodbye", "Hello"]
        reading = asyncio.gather(*(read(llm.chat(prompt, max_tokens=3)) for prompt in prompts))
        await passes.held()
        passes.release.set()
        await reading
        await read(llm.chat("Hello", max_tokens=2))
    assert passes.shapes == [(1, 5), (1, 7), (4, 1), (4, 1), (1, 1)]


async def test_a_shared_start_is_read_once():
    """Another prompt reuses the whole pieces that it shares, and leaves them as they were."""
    model, start = tiny(), LETTERS * 5
    prompts = [start + "one", start + "two", start[:256], start + "one"]
    async with embed(model) as llm:
        passes = Passes(model)
        replies = [await read(llm.chat(prompt, max_tokens=2)) for prompt in prompts]
    assert [width for _, width in passes.shapes] == [128, 128, 22, 1, 22, 1, 128, 1, 1]
    for prompt, chunks in zip(prompts, replies, strict=True):
        assert_plain(tiny(), prompt, chunks)


async def test_rows_are_freed_and_filled_at_the_next_step():
    """During a step two traces are cancelled and one arrives; the next step shows both."""
    model = tiny()
    async with embed(model) as llm:
        source = llm.chat("Hello", max_tokens=4)
        first, second = Passes(model, hold=1), Passes(model, hold=2)
        tasks = [asyncio.create_task(read(source, seed)) for seed in range(3)]
        await first.held()
        first.release.set()
        await second.held()
        for task in tasks[1:]:
            task.cancel()
        late = asyncio.create_task(read(source, 3))
        await second.held()
        second.release.set()
        await asyncio.gather(tasks[0], late)
    assert first.shapes == [(1, 5), (3, 1), (2, 1), (2, 1), (1, 1)]


async def test_a_full_batch_queues_the_rest():
    """Past `max_batch` traces wait, marked as queued, and speculative ones go last."""
    model, ended = tiny(), []
    requests = [TraceRequest(index, index, speculative=index == 1) for index in range(4)]

    async def run(request):
        async for _ in source(request):
            pass
        ended.append(request.index)

    async with embed(model, max_batch=1) as llm:
        source, passes = llm.chat("Hello", max_tokens=3), Passes(model, hold=1)
        tasks = [asyncio.create_task(run(request)) for request in requests]
        await passes.held()
        assert [request.queued for request in requests] == [False, True, True, True]
        tasks[3].cancel()
        await passes.held()
        passes.release.set()
        await asyncio.wait(tasks)
    assert sorted(ended) == [0, 1, 2]
    assert ended.index(2) < ended.index(1)
    assert [request.queued for request in requests] == [False, False, False, True]
    assert passes.shapes == [(1, 5)] + [(1, 1)] * 6


async def test_a_long_prompt_can_be_cancelled():
    """The rest of a prompt is not read once its only trace has gone."""
    model = tiny()
    async with embed(model) as llm:
        passes = Passes(model, hold=1)
        task = asyncio.create_task(read(llm.chat("a" * 1000)))
        await passes.held()
        task.cancel()
        await asyncio.wait([task])
        passes.release.set()
        await read(llm.chat("Hi", max_tokens=1))
    assert passes.shapes == [(1, 128), (1, 2)]


async def test_closing_ends_traces_and_the_thread():
    """Even under cancellation, leaving the block fails open streams and leaves no thread."""
    with anyio.CancelScope() as scope:
        async with embed(tiny(max_position_embeddings=10**6)) as llm:
            stream = llm.chat("Hello")(TraceRequest(0, 0))
            await anext(stream)
            scope.cancel()
    assert not threads()
    with pytest.raises(SetupError, match="closed"):
        _ = [chunk async for chunk in stream]
    async with llm:
        assert len(await text(llm.chat("Hello", max_tokens=2))) == 2


async def test_an_error_outside_a_step_fails_the_traces(monkeypatch):
    """They do not wait for ever, and a later trace works. A broken GPU fails such calls too."""

    def broken(device):
        raise RuntimeError("device-side assert")

    async with embed() as llm:
        source = llm.chat("Hello", max_tokens=2)
        with monkeypatch.context() as patch, anyio.fail_after(30):
            patch.setattr("asyncstop.backends._embedded.pages.free_memory", broken)
            with pytest.raises(TraceError, match="device-side assert"):
                await read(source)
        assert len(await text(source)) == 2


def test_without_the_block():
    """One model serves a loop after another, and its thread ends when the traces have."""
    source = embed(tiny(max_position_embeddings=10**6)).chat("Hello")

    async def first_token():
        async with aclosing(source(TraceRequest(0, 0))) as stream:
            return (await anext(stream)).text

    assert anyio.run(first_token) == anyio.run(first_token, backend="trio") != ""
    for thread in threads():
        thread.join(30)
    assert not threads()


async def test_how_replies_end():
    """A reply ends at the context limit, a stop string or any of the model's end tokens."""
    model = tiny("gpt2", n_positions=40)
    async with embed(model) as llm:
        chunks = await read(llm.chat("Hello"))
        whole = "".join(chunk.text for chunk in chunks)
        assert (len(whole), chunks[-1].finish_reason) == (35, "length")
        source = llm.chat("Hello", stop=whole[10:13])
        assert await text(source) == whole[: whole.index(whole[10:13])]
        assert (await read(source))[-1].finish_reason == "stop"
        with pytest.raises(SetupError, match=r"40 tokens.*context of 40"):
            await read(llm.chat("a" * 40))
    model.generation_config.eos_token_id = [999, LETTERS.index(whole[5])]
    async with embed(model) as llm:
        assert await text(llm.chat("Hello")) == whole[: whole.index(whole[5])]
        assert (await read(llm.chat("Hello")))[-1].finish_reason == "stop"


async def test_conversations():
    """Turns go through the chat template or, with none, are labelled by role."""
    model, tokenizer = tiny(), letter_tokenizer()
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    async with Embedded(model, tokenizer=tokenizer) as llm:
        chunks = await read(llm.chat(messages, max_tokens=2))
        assert_plain(model, "System: Be brief\n\nUser: Hi\n\nAssistant:", chunks)
        assert await read(llm.chat("Hi", system="Be brief", max_tokens=2)) == chunks
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:{% endfor %}{{ cue }}"
        chunks = await read(llm.chat(messages, max_tokens=2, chat_template_kwargs={"cue": "Go"}))
        assert_plain(model, "Be brief:Hi:Go", chunks)
        tokenizer.chat_template = "{{ raise_exception('no system turns') }}"
        with pytest.raises(SetupError, match="no system turns"):
            await read(llm.chat(messages))


async def test_a_failed_step_fails_only_its_traces():
    """Running out of memory, or into NaN, fails the trace; the next one works."""
    model = tiny()

    def exhaust(module, args, output):
        if output.cache is None:
            raise MemoryError

    async with embed(model) as llm:
        source = llm.chat("Hello", temperature=0, max_tokens=3)
        with model.register_forward_hook(exhaust), pytest.raises(TraceError, match="MemoryError"):
            await read(source)
        spoil = model.lm_head.register_forward_hook(lambda module, args, out: out * torch.nan)
        with spoil, pytest.raises(TraceError, match="not finite"):
            await read(source)
        assert len(await read(source)) == 3


async def test_a_loaded_model_is_left_as_it_was():
    """A model in training mode stays so, yet is decoded without dropout or the global generator."""
    model = tiny("gpt2").train()
    before = model.config.to_dict(), model.generation_config.to_dict(), torch.get_rng_state()
    async with embed(model) as llm:
        chunks = await read(llm.chat("Hello", max_tokens=5))
    assert all(module.training for module in model.modules())
    assert (model.config.to_dict(), model.generation_config.to_dict()) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert_plain(model.eval(), "Hello", chunks)


async def test_a_folder(tmp_path):
    """A saved model loads from its folder, and its identity changes when its files do."""
    model = tiny()
    model.save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    embedded = partial(Embedded, tmp_path, dtype="float32")
    async with embedded() as llm:
        source = llm.chat("Hello", max_tokens=3)
        assert_plain(model, "Hello", await read(source))
    assert embedded().chat("Hello", max_tokens=3).info == source.info
    tiny(intermediate_size=16).save_pretrained(tmp_path)
    assert embedded().chat("Hello", max_tokens=3).info != source.info


@pytest.mark.parametrize(
    ("units", "options", "precision"),
    [
        (True, {"device": "cpu"}, "bfloat16-mixed"),
        (False, {"device": "cpu"}, None),
        (True, {"device": "cpu", "dtype": torch.float32}, None),
        (True, {"device": "cpu", "dtype": "bfloat16"}, "bfloat16"),
        (True, {"device": "cuda:1"}, "auto"),
        (True, {"device": "cuda", "dtype": "float32"}, "float32"),
    ],
)
def test_precision_and_saturation(units, options, precision, tmp_path, monkeypatch):
    """Precisions that give other traces have other identities, and only a CPU is saturated."""
    monkeypatch.setattr("asyncstop.backends._embedded.loading.has_bfloat16_units", lambda: units)
    llm = Embedded(tmp_path, **options)
    info = llm.chat("Hello", max_completion_tokens=7).info
    assert (info.identity["dtype"], info.max_tokens) == (precision, 7)
    assert info.profile is llm.chat("Another").info.profile
    assert info.profile.saturated == (options["device"] == "cpu")


def test_identity():
    """Identity is JSON that tells settings apart, and loaded models unless they are labelled."""
    model = tiny()
    llm = embed(model, revision="epoch-3")
    info = llm.chat("Hello", temperature=0).info
    assert info.greedy
    assert json.loads(json.dumps(info.identity))["revision"] == "epoch-3"
    assert embed(model, revision="epoch-3").chat("Hello", temperature=0, stop=None).info == info
    assert llm.chat("Hello", top_p=0.001).info.greedy
    assert not llm.chat("Hello").info.greedy
    assert llm.chat("Hello").info.identity != info.identity
    assert embed(model).chat("Hello").info.identity != embed(model).chat("Hello").info.identity


async def test_a_repository_s_code_is_never_run(tmp_path, monkeypatch):
    """A model that needs its own code is refused, with no question on the terminal."""
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text("raise SystemExit('the code ran')")
    letter_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="custom code"):
        await Embedded(tmp_path).__aenter__()


async def test_a_wrong_folder(tmp_path):
    """A missing or empty folder is one error that names it."""
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(SetupError, match=str(path)):
            await Embedded(path).__aenter__()
    assert not threads()


@pytest.mark.parametrize(
    ("settings", "kind", "named"),
    [
        ({"response_format": {}, "n": 2}, TypeError, "response_format, n"),
        ({"temperature": -1}, ValueError, "-1"),
        ({"temperature": float("nan")}, ValueError, "nan"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"top_k": 1.5}, ValueError, "1.5"),
        ({"max_completion_tokens": 0}, ValueError, "max_tokens"),
        ({"stop": ["a", ""]}, ValueError, "stop"),
        ({"chat_template_kwargs": "x"}, ValueError, "'x'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, ValueError, "image"),
    ],
)
def test_wrong_settings(settings, kind, named):
    """A wrong setting raises from `chat`, before anything is loaded, and is named."""
    with pytest.raises(kind, match=named):
        Embedded().chat(**{"messages": "Hello"} | settings)


def test_wrong_arguments():
    """A wrong argument raises at construction, and is named."""
    with pytest.raises(ValueError, match=r"max_batch.*0"):
        Embedded(max_batch=0)
    with pytest.raises(TypeError, match="42"):
        Embedded(42)
    with pytest.raises(ValueError, match="tokenizer="):
        Embedded(tiny())
    with pytest.raises(ValueError, match="device='cpu'"):
        embed(device="cpu")
    with pytest.raises(ValueError, match="'gpu'"):
        Embedded(".", device="gpu").chat("Hello")
