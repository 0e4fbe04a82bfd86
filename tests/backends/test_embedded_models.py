"""Batched decoding against a plain forward pass, on tiny models of many architectures."""

import string

import pytest

from asyncstop.backends._embedded.engine import Prompt, Row, Settings
from asyncstop.sources import TraceRequest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

from asyncstop.backends._embedded.batches import CohortBatch  # noqa: E402
from asyncstop.backends._embedded.chat import Chat  # noqa: E402
from asyncstop.backends._embedded.decoder import Decoder  # noqa: E402
from asyncstop.backends._embedded.loading import (  # noqa: E402
    MIXED,
    choose_placement,
    has_bfloat16_units,
    load_model,
)
from asyncstop.backends._embedded.paged import PagedBatch  # noqa: E402
from asyncstop.backends._embedded.sampling import sample  # noqa: E402

LETTERS = string.ascii_letters + " :\n"
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = SMALL | {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
# The settings of each, and whether its rows can be padded into one batch.
ARCHITECTURES = {
    "llama": (ATTENTION, True),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}, True),
    "qwen2": (ATTENTION, True),
    "qwen3_moe": (ATTENTION | EXPERTS, True),
    "deepseek_v3": (ATTENTION | LATENT, True),
    "mistral": (ATTENTION | {"sliding_window": 8}, True),
    "gemma3_text": (
        ATTENTION
        | {"head_dim": 8, "sliding_window": 8}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        True,
    ),
    "phi3": (
        ATTENTION | {"original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE},
        False,
    ),
    "bloom": (SMALL | {"n_head": 4}, False),
    "lfm2": (ATTENTION | {"layer_types": ["conv", "full_attention"]}, False),
    "bamba": (ATTENTION | MAMBA_2 | {"attn_layer_indices": [1]}, False),
    "minimax": (
        ATTENTION
        | {"num_local_experts": 2}
        | {"layer_types": ["linear_attention", "full_attention"]},
        False,
    ),
    "roberta": (SMALL | {"num_attention_heads": 4, "is_decoder": True, "pad_token_id": 51}, False),
    "mamba": (SMALL | {"state_size": 4}, False),
    "openai-gpt": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}, False),
}
PAGED = ("llama", "gpt2", "qwen2", "qwen3_moe")


def letter_tokenizer():
    """One token for each letter, so that a reply's text gives its tokens. No chat template."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def tiny(kind="llama", **settings):
    """A model with random weights and no end token."""
    no_ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = no_ends | ARCHITECTURES[kind][0] | {"vocab_size": len(LETTERS)} | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_plain(model, prompt, chunks, *, at=None, tolerance=1e-4):
    """Check the logprobs of `chunks` against passes over the whole text, with no cache."""
    ids = [LETTERS.index(c) for c in prompt + "".join(chunk.text for chunk in chunks)]
    assert len(ids) == len(prompt) + len(chunks)
    for step in at or range(len(chunks)):
        end = len(prompt) + step
        with torch.no_grad():
            read = torch.tensor([ids[:end]], device=model.device)
            plain = model(read, use_cache=False).logits[0, -1].float().log_softmax(-1)
        assert chunks[step].logprobs == pytest.approx([plain[ids[end]].item()], abs=tolerance)
        assert chunks[step].top_logprobs[0] == pytest.approx(
            plain.topk(5)[0].tolist(), abs=tolerance
        )


class Inbox(Row):
    """A row that needs no event loop."""

    def __init__(self, prompt, request):
        self.prompt, self.request = prompt, request
        self.items, self.closed = [], False
        self.put = self.items.append


def new_decoder(model, **options):
    return Decoder(model, Chat(letter_tokenizer(), model), **options)


def add(decoder, text, seed, max_tokens):
    """Queue a trace, and return its prompt and its inbox."""
    settings = Settings(temperature=1.5, top_k=20, top_p=0.9, max_tokens=max_tokens)
    prompt = Prompt([{"role": "user", "content": text}], settings)
    row = Inbox(prompt, TraceRequest(0, seed, top_logprobs=5))
    decoder.add([row])
    return text, row


def finish(decoder):
    while decoder.busy:
        decoder.advance()


def from_folder(model, folder, precision):
    model.save_pretrained(folder)
    return load_model(str(folder), None, choose_placement("cpu", precision))


def come_and_go(model, decoder, tolerance=1e-4):
    """Decode traces that join and leave at different steps, and check every token."""
    short, long = "Hi", "A prompt that is wider"
    arrivals = {
        0: [(short, 14), (short, 5), (short, 99)],
        3: [(long, 6)],
        6: [(short, 9), ("x", 4)],
    }
    traces = []
    for turn in range(12):
        for text, max_tokens in arrivals.get(turn, []):
            traces.append(add(decoder, text, len(traces), max_tokens))
        decoder.advance()
    _, cancelled = traces[2]
    cancelled.closed, received = True, len(cancelled.items)
    finish(decoder)
    assert [len(inbox.items) for _, inbox in traces] == [14, 5, received, 6, 9, 4], cancelled.items
    assert received > 5
    for text, inbox in traces:
        assert_plain(model, text, inbox.items, tolerance=tolerance)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_match_a_plain_forward_pass(kind):
    """Whoever joins or leaves, logprobs are the raw ones, before temperature and filtering."""
    model = tiny(kind)
    decoder = new_decoder(model)
    come_and_go(model, decoder)
    assert isinstance(decoder.batch, CohortBatch) != ARCHITECTURES[kind][1]
    assert isinstance(decoder.batch, PagedBatch) == (kind in PAGED)


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), *[(MIXED, 0.2)] * has_bfloat16_units()]
)
def test_a_model_that_is_tuned_for_the_cpu(kind, precision, tolerance, tmp_path):
    """Packed weights change nothing but the rounding."""
    model = tiny(kind)
    decoder = new_decoder(from_folder(model, tmp_path, precision))
    come_and_go(model, decoder, tolerance)
    assert isinstance(decoder.batch, PagedBatch) == (kind in PAGED)


@pytest.mark.parametrize("precision", ["float32", *[MIXED, "bfloat16"] * has_bfloat16_units()])
def test_other_traces_change_no_digit(precision, tmp_path):
    """A trace has exactly the same logprobs alone as among others that come and go."""
    decoder = new_decoder(from_folder(tiny(), tmp_path, precision))
    _, alone = add(decoder, "Hello", 0, 70)
    finish(decoder)
    for seed in range(1, 9):
        add(decoder, "Hello" if seed % 3 else "A wider prompt" * 30, seed, 8 * seed)
        decoder.advance()
        decoder.advance()
    _, among_others = add(decoder, "Hello", 0, 70)
    finish(decoder)
    assert among_others.items == alone.items


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_long_prompts_and_replies(kind):
    """A prompt that is read in pieces, and a reply that outgrows its cache, stay right."""
    model = tiny(kind)
    decoder = new_decoder(model)
    traces = [add(decoder, text, 0, 70) for text in (LETTERS * 10, "Hi")]
    finish(decoder)
    for text, inbox in traces:
        assert_plain(model, text, inbox.items, at=[0, 1, 32, 33, 64, 65, 69])


def draw_evenly(logprobs, static, count=1000, temperature=1, top_k=0, top_p=1):
    """The tokens for `count` evenly spaced random numbers."""
    rows = [[temperature, top_k, top_p, (n + 0.5) / count] for n in range(count)]
    return sample(logprobs.expand(count, -1), torch.tensor(rows), 2, static)[:, 0, 0].long()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 2},
        {"top_k": 200},
        {"top_k": 9999},
        {"top_p": 0.3},
        {"top_p": 0.95},
        {"top_p": 1e-9},
        {"temperature": 1.5, "top_k": 100, "top_p": 0.82},
    ],
)
def test_sampling_distribution(settings, static):
    """Tokens are drawn as often as Transformers' filters say, and filtered ones never."""
    logits = 2 * torch.randn(1, 1500, generator=torch.Generator().manual_seed(0))
    scores = logits / settings.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(settings.get("top_k", 1500))(None, scores)
    scores = transformers.TopPLogitsWarper(settings.get("top_p", 1))(None, scores)
    expected = scores.softmax(-1)[0]
    counts = draw_evenly(logits.log_softmax(-1), static, 400, **settings).bincount(minlength=1500)
    order = expected.argsort(descending=True)
    assert (counts / 400 - expected)[order].cumsum(0).abs().max() < 1 / 400
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("static", [False, True])
def test_each_row_has_its_own_settings(static):
    """A greedy row takes the first of tied tokens, and even the highest draw obeys top-k."""
    logprobs = torch.tensor([0.05, 0.3, 0.3, 0.2, 0.15, 0]).log().expand(3, -1)
    controls = torch.tensor([[0, 0, 1, 0.9], [1, 3, 1, 1], [1, 0, 1, 0.99]])
    sampled = sample(logprobs, controls, 2, static)
    assert sampled[:, 0, 0].tolist() == [1, 3, 0]
    assert sampled[1, 1].exp().tolist() == pytest.approx([0.2, 0.3, 0.3])
