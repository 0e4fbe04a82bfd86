"""The GPU's way of decoding: on a CPU with a stand-in for CUDA graphs, and on a GPU if marked."""

import logging
import weakref
from dataclasses import replace
from functools import partial
from operator import itemgetter

import pytest

from asyncstop.errors import TraceError
from tests.backends.test_embedded_models import (
    ARCHITECTURES,
    LETTERS,
    add,
    assert_plain,
    come_and_go,
    finish,
    new_decoder,
    tiny,
    torch,
)

# isort: split
from torch.utils._python_dispatch import TorchDispatchMode

from asyncstop.backends._embedded import pages
from asyncstop.backends._embedded.graphs import Graphs, RejectHostAccess
from asyncstop.backends._embedded.paged import CUDA, PagedBatch

CAPTURED = ("llama", "gpt2", "qwen2", "mistral", "gemma3_text")
SLOT_BYTES = 256
"""The keys and values of one token in `tiny()`."""


class Tape(TorchDispatchMode):
    """Replays torch operations like a CUDA graph: it runs no Python, and keeps no input alive."""

    def __init__(self, step):
        super().__init__()
        self._calls, self._made = [], {}
        with self:
            self._output = step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = self._reader(args)
        options = {name: self._reader(value) for name, value in (kwargs or {}).items()}
        result = func(*args, **kwargs or {})
        self._made |= {id(tensor): tensor for tensor in tensors_in(result)}
        self._calls.append((func, inputs, options, list(map(id, tensors_in(result)))))
        return result

    def _reader(self, given):
        """A function from a replay's tensors to the argument that takes the place of `given`."""
        if isinstance(given, list | tuple):
            readers = list(map(self._reader, given))
            return lambda values: [read(values) for read in readers]
        if not torch.is_tensor(given):
            return lambda values: given
        if id(given) in self._made:
            return itemgetter(id(given))
        if given.dim() == 0:  # A scalar on the host is copied into the graph.
            return partial(lambda value, values: value, given.clone())
        return partial(self._still_alive, weakref.ref(given))

    @staticmethod
    def _still_alive(reference, values):
        assert reference() is not None, "the graph reads a tensor that was freed"
        return reference()

    def __call__(self):
        values = {}
        for func, inputs, options, outputs in self._calls:
            result = func(*inputs(values), **{name: read(values) for name, read in options.items()})
            values.update(zip(outputs, tensors_in(result), strict=True))
        return self._output.copy_(values[id(self._output)])


def tensors_in(result):
    return list(filter(torch.is_tensor, result if isinstance(result, list | tuple) else [result]))


class TapeRecorder:
    def __init__(self, device):
        pass

    def record(self, step):
        with RejectHostAccess():
            step()
        return Tape(step)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.param


@pytest.fixture
def tuning(device):
    """A GPU's tuning, with small pages so that short traces cross them."""
    recorder = TapeRecorder if device == "cpu" else CUDA.recorder
    return replace(CUDA, piece=16, prompt_page=16, reply_page=16, recorder=recorder)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "asyncstop")
    return caplog


def rows_in_each_step(decoder, monkeypatch):
    """A list that gains the number of live rows at each step."""
    counts, step = [], decoder.batch.step
    monkeypatch.setattr(
        decoder.batch, "step", lambda: counts.append(len(decoder.batch.traces)) or step()
    )
    return counts


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_match_a_plain_forward_pass(kind, device, tuning, log):
    """They do with replayed steps where the model allows that, and with usual ones elsewhere."""
    model = tiny(kind).to(device)
    come_and_go(model, new_decoder(model, tuning=tuning))
    if kind in CAPTURED:
        assert "checked a CUDA graph" in log.text
        assert "without CUDA graphs" not in log.text


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_pages_move_and_the_cache_grows(kind, device, tuning, log):
    """Traces leave gaps that others' pages fill, and graphs are recorded anew after a resize."""
    model = tiny(kind).to(device)
    decoder = new_decoder(model, tuning=tuning)
    prompts = [LETTERS, LETTERS[:40] + "other", "Hi"]
    traces = [add(decoder, prompts[seed // 4], seed, 4 + 5 * seed) for seed in range(11)]
    finish(decoder)
    for seed, (text, inbox) in enumerate(traces):
        assert len(inbox.items) == 4 + 5 * seed
        assert_plain(model, text, inbox.items, at=[1, len(inbox.items) - 1])
    assert "without CUDA graphs" not in log.text


def test_a_second_vote_only_replays(device, tuning, monkeypatch):
    """It reuses the first one's graphs, so the model's Python runs only for the new prompt."""
    model = tiny().to(device)
    decoder = new_decoder(model, tuning=tuning)
    for _ in range(2):
        for seed in range(3):
            add(decoder, "Hello", seed, 8)
        finish(decoder)
    calls, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda **given: calls.append(1) or forward(**given))
    traces = [add(decoder, "Other", seed, 8) for seed in range(5)]
    finish(decoder)
    assert len(calls) == 1
    for text, inbox in traces:
        assert_plain(tiny(), text, inbox.items)


def test_a_cancelled_trace_gives_back_its_row_and_pages(device, tuning, monkeypatch):
    """Steps shrink to the traces that are left, and all of them share one copy of the prompt."""
    decoder, shapes, run = new_decoder(tiny().to(device), tuning=tuning), [], Graphs.run

    def watch(self, function, count, inputs):
        controls, _, _, prompt_pages, reply_pages = inputs
        shapes.append((len(controls), len(prompt_pages), len(reply_pages)))
        return run(self, function, count, inputs)

    monkeypatch.setattr(Graphs, "run", watch)
    traces = [add(decoder, "a" * 120, seed, 4) for seed in range(40)]
    for _ in range(2):
        decoder.advance()
    for _, inbox in traces[:-5]:
        inbox.closed = True
    finish(decoder)
    assert shapes == [(64, 8, 64), (8, 8, 8), (8, 8, 8)]


def limit_memory(monkeypatch, slots):
    """Make room for `slots` tokens in the cache."""
    monkeypatch.setattr(pages.PagedCache, "limit", lambda self: slots)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_full_cache_makes_traces_wait(kind, device, tuning, monkeypatch):
    """Those that do not fit, at first or as they grow, go on later with the same text."""
    model = tiny(kind).to(device)

    def texts():
        decoder = new_decoder(model, tuning=tuning)
        counts = rows_in_each_step(decoder, monkeypatch)
        traces = [add(decoder, "Hello", seed, 40) for seed in range(6)]
        finish(decoder)
        for text, inbox in traces:
            assert_plain(model, text, inbox.items, at=[17, 18, 33, 34, 39])
        return [[chunk.text for chunk in inbox.items] for _, inbox in traces], counts

    unlimited, counts = texts()
    assert set(counts) == {6}
    limit_memory(monkeypatch, 6 * 16)
    limited, counts = texts()
    assert limited == unlimited
    assert (counts[0], counts[16], counts[32]) == (5, 2, 1)


def test_the_batch_is_sized_from_free_memory(device, tuning, monkeypatch):
    """It goes past 32 rows if there is room, and leaves a fifth of the memory free."""
    for free_slots, rows in ((10**6, 100), (16 * 60, 47)):
        decoder = new_decoder(tiny().to(device), tuning=tuning)
        cache = decoder.batch._cache
        monkeypatch.setattr(
            pages, "free_memory", lambda _, n=free_slots, c=cache: (n - c.capacity) * SLOT_BYTES
        )
        counts = rows_in_each_step(decoder, monkeypatch)
        traces = [add(decoder, "Hello", seed, 2) for seed in range(100)]
        finish(decoder)
        assert max(counts) == rows
        assert all(inbox.items[-1].finish_reason == "length" for _, inbox in traces)


def test_a_trace_that_cannot_fit_alone_fails_alone(device, tuning, monkeypatch):
    """Its prompt or its reply is too long for the memory, and the error says so."""
    decoder = new_decoder(tiny().to(device), tuning=tuning)
    limit_memory(monkeypatch, 32)
    traces = [add(decoder, *job) for job in [("a" * 40, 0, 2), ("Hi", 1, 30), ("Hi", 2, 5)]]
    finish(decoder)
    (*_, long_prompt), (*sent, long_reply), short = (inbox.items for _, inbox in traces)
    assert "memory does not hold one trace of 40 tokens" in str(long_prompt)
    assert (len(sent), type(long_reply)) == (17, TraceError)
    assert short[-1].finish_reason == "length"


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "mamba"])
def test_running_out_of_memory_retries_with_fewer_rows(kind):
    """Every kind of batch does, and no token is lost or sent twice."""
    model = tiny(kind)
    decoder = new_decoder(model)

    def exhaust(module, args, output):
        if len(output.logits) > 2:
            raise torch.OutOfMemoryError

    traces = [add(decoder, "Hello", seed, 5) for seed in range(7)]
    with model.register_forward_hook(exhaust):
        finish(decoder)
    for text, inbox in traces:
        assert [chunk.output_tokens for chunk in inbox.items] == [1, 2, 3, 4, 5]
        assert_plain(model, text, inbox.items)


def test_an_overflow_does_not_spread(device, tuning):
    """A trace with NaN keys fails, and neither its neighbour nor its page's next owner does."""
    model = tiny().to(device)
    decoder = new_decoder(model, tuning=tuning)
    (_, spoiled), neighbour = add(decoder, "Hello", 0, 12), add(decoder, "Hello", 1, 12)
    for _ in range(5):
        decoder.advance()
    with torch.inference_mode():
        decoder.batch._cache.layers[0].values[-16:] = torch.nan
    decoder.advance()
    newcomer = add(decoder, "Hello", 2, 6)
    finish(decoder)
    assert "not finite" in str(spoiled.items[-1])
    for text, inbox in (neighbour, newcomer):
        assert_plain(model, text, inbox.items)


def test_a_model_that_waits_for_the_host_is_not_recorded(device, tuning, log):
    """Dynamic RoPE reads the positions on the host. It decodes as usual, after one warning."""
    model = tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).to(device)
    come_and_go(model, new_decoder(model, tuning=tuning))
    assert log.text.count("without CUDA graphs") == 1
    assert "checked a CUDA graph" not in log.text


def test_a_graph_that_froze_a_value_is_not_trusted(device, tuning, log):
    """A replay is compared with a usual step on new inputs, whose result is the one used."""
    graphs, scale = Graphs(torch.device(device), tuning.recorder), 0
    for scale in range(1, 6):
        result = graphs.run(lambda count, ones: ones * scale, 0, [torch.ones(2, 2, 5)])  # noqa: B023
        assert result.unique().tolist() == [scale]
    assert "off by 1 " in log.text


def test_hooks_run_at_every_step(device, tuning):
    """A hook that is added between votes applies to the prompt and to every token."""
    model = tiny().to(device)
    decoder = new_decoder(model, tuning=tuning)
    for _ in range(2):
        add(decoder, "Hello", 0, 8)
        finish(decoder)
    model.model.norm.register_forward_hook(lambda module, args, output: output + 1)
    text, inbox = add(decoder, "Hello", 0, 8)
    finish(decoder)
    assert_plain(model, text, inbox.items)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.max().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0),
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x.to("meta"),
    ],
)
def test_host_access_is_noticed(step):
    """Reading a value, a shape that depends on one, or a copy between devices, is rejected."""
    values = torch.ones(2)
    with torch.inference_mode(), pytest.raises(RuntimeError, match="host"), RejectHostAccess():
        step(values)


def test_the_gpu_kernel_gets_shapes_and_strides_that_it_takes():
    """On meta tensors, which take the GPU's branch. Its bias must be aligned to 16 elements."""

    class Aligned(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten._scaled_dot_product_efficient_attention:
                query, key, _, bias = args[:4]
                self.calls += 1
                assert bias.shape == (*query.shape[:3], key.shape[2])
                assert len({tensor.dtype for tensor in args[:4]}) == 1
                for tensor in args[:4]:
                    assert tensor.stride(3) == 1
                    assert not any(n % 16 for n in (*tensor.stride()[:3], tensor.storage_offset()))
            return func(*args, **kwargs or {})

    states = partial(torch.empty, device="meta", dtype=torch.bfloat16)
    indices = partial(torch.empty, device="meta", dtype=torch.long)
    layer = pages.Layer(states(5003, 8, 128), states(5003, 8, 128), None)
    prompt, reply = CUDA.prompt_page, CUDA.reply_page
    both = [
        pages.Pages(slice(8 * prompt), indices(8, 2 + 16), prompt, prompt),
        pages.Pages(slice(-16 * reply, None), indices(16, 2 + 1), reply, reply),
    ]
    step = pages.PagedStep([layer], indices(16), indices(16), both, indices(16, 8))
    new = states(16, 8, 1, 128)
    with Aligned() as mode:
        output = step.attend(0, states(16, 40, 1, 128), new, new, 0.1)
    assert (output.shape, output.dtype, mode.calls) == ((16, 1, 40, 128), torch.bfloat16, 2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_a_gpu_s_own_tuning(dtype, tolerance, log):
    """With the real page sizes and head size, graphs are used and their logprobs are right."""
    model = tiny(head_dim=128, initializer_range=0.1).to("cuda", getattr(torch, dtype))
    decoder = new_decoder(model)
    assert isinstance(decoder.batch, PagedBatch), log.text
    traces = [add(decoder, LETTERS * (1 + seed // 4), seed, 10 + 8 * seed) for seed in range(40)]
    finish(decoder)
    for text, inbox in traces:
        assert_plain(model, text, inbox.items, at=[len(inbox.items) - 1], tolerance=tolerance)
    assert "checked a CUDA graph" in log.text
    assert "without CUDA graphs" not in log.text
