"""Batched decoding against a plain forward pass, on tiny models of many architectures."""

import string
from random import Random

import pytest

from asyncstop.backends._embedded.rows import Mailbox, Prompt, Reply, Row, Settings
from asyncstop.sources import TraceRequest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

from asyncstop.backends._embedded.decoder import Decoder, sample  # noqa: E402
from asyncstop.backends._embedded.model import load  # noqa: E402
from asyncstop.backends._embedded.packing import has_bfloat16_units  # noqa: E402
from asyncstop.backends._embedded.placement import MIXED, choose_placement  # noqa: E402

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


def assert_plain(model, prompt, chunks, *, at=None, tolerance=1e-3):
    """Check the logprobs of `chunks` against passes over the whole text, with no cache."""
    ids = [LETTERS.index(c) for c in prompt + "".join(chunk.text for chunk in chunks)]
    assert len(ids) == len(prompt) + len(chunks)
    for step in at or range(len(chunks)):
        end = len(prompt) + step
        with torch.no_grad():
            plain = model(torch.tensor([ids[:end]]), use_cache=False).logits[0, -1].log_softmax(-1)
        assert chunks[step].logprobs == pytest.approx([plain[ids[end]].item()], abs=tolerance)
        assert chunks[step].top_logprobs[0] == pytest.approx(
            plain.topk(5)[0].tolist(), abs=tolerance
        )


class Inbox(Mailbox):
    """A mailbox that needs no event loop."""

    def __init__(self):
        self.items, self.closed = [], False
        self.put = self.items.append


def admit(decoder, text, seed, max_tokens):
    settings = Settings(temperature=1.5, top_k=20, top_p=0.9, max_tokens=max_tokens)
    prompt = Prompt([{"role": "user", "content": text}], settings)
    row = Row(prompt, TraceRequest(0, seed, top_logprobs=5), Inbox())
    decoder.admit(row)
    return text, row.mailbox


def from_folder(model, folder, precision):
    model.save_pretrained(folder)
    return load(str(folder), letter_tokenizer(), None, choose_placement("cpu", precision))


def come_and_go(model, network, tolerance=1e-3):
    """Decode traces that join and leave at different steps, and check every token."""
    decoder = Decoder(network)
    short, long = "Hi", "A prompt that is wider"
    arrivals = {
        0: [(short, 14), (short, 5), (short, 99)],
        2: [(long, 6)],
        4: [(short, 9), ("x", 4)],
    }
    traces = []
    for step in range(14):
        for text, max_tokens in arrivals.get(step, []):
            traces.append(admit(decoder, text, len(traces), max_tokens))
        if step == 9:
            traces[2][1].closed = True
        decoder.step()
    assert not decoder.busy
    assert [len(inbox.items) for _, inbox in traces] == [14, 5, 10, 6, 9, 4], traces[0][1].items
    for text, inbox in traces:
        assert_plain(model, text, inbox.items, tolerance=tolerance)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_match_a_plain_forward_pass(kind):
    """Whoever joins or leaves, logprobs are the raw ones, before temperature and filtering."""
    model = tiny(kind)
    network = load(model, letter_tokenizer(), None, None)
    come_and_go(model, network)
    assert network.pads == ARCHITECTURES[kind][1]


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-3), *[(MIXED, 0.2)] * has_bfloat16_units()]
)
def test_a_model_that_is_tuned_for_the_cpu(kind, precision, tolerance, tmp_path):
    """Packed weights and shared prompts change nothing but the rounding."""
    model = tiny(kind)
    network = from_folder(model, tmp_path, precision)
    come_and_go(model, network, tolerance)
    assert network.shares_prompts == (kind in ("llama", "gpt2", "qwen2", "qwen3_moe"))


@pytest.mark.parametrize("precision", ["float32", *[MIXED, "bfloat16"] * has_bfloat16_units()])
def test_company_changes_no_digit(precision, tmp_path):
    """A trace has exactly the same logprobs alone as among others that come and go."""
    decoder = Decoder(from_folder(tiny(), tmp_path, precision))
    _, alone = admit(decoder, "Hello", 0, 70)
    while decoder.busy:
        decoder.step()
    for seed in range(1, 9):
        admit(decoder, "Hello" if seed % 3 else "A wider prompt", seed, 5 * seed)
        decoder.step()
    _, in_company = admit(decoder, "Hello", 0, 70)
    while decoder.busy:
        decoder.step()
    assert in_company.items == alone.items


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_long_prompts_and_replies(kind):
    """A prompt that is read in pieces, and a reply that outgrows the spare room, stay right."""
    model = tiny(kind)
    decoder = Decoder(load(model, letter_tokenizer(), None, None))
    traces = [admit(decoder, text, 0, 70) for text in (LETTERS * 10, "Hi")]
    while decoder.busy:
        decoder.step()
    for text, inbox in traces:
        assert_plain(model, text, inbox.items, at=[0, 1, 64, 65, 69])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.82}, [0.625, 0.375, 0, 0]),
    ],
)
def test_sampling_distribution(settings, shares):
    """Tokens are drawn as often as temperature, top-k and top-p say, and filtered ones never."""
    logprobs = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    random = Random(0)
    draws = [sample(logprobs, Settings(**settings), random) for _ in range(2000)]
    assert [draws.count(token) / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert set(draws) == {token for token in range(4) if shares[token]}


def pieces(data, stop=()):
    """What a reply releases when each byte of `data` is a token."""
    reply, released = Reply(lambda ids: bytes(ids).decode(errors="replace"), stop), []
    for count, token in enumerate(data, 1):
        text, stopped = reply.add(token, last=count == len(data))
        released.append(text)
        if stopped:
            break
    return released


def test_characters_are_never_split():
    """A character arrives whole with its last byte, and half of one at the end is left out."""
    assert pieces("é🙂!".encode()) == ["", "é", "", "", "", "🙂", "!"]
    assert pieces("a🙂".encode()[:-1]) == ["a", "", "", ""]


def test_only_a_possible_stop_string_is_held_back():
    """Text waits only while it may be the start of a stop string, which never comes out."""
    assert pieces(b"aENxENDb", ["END"]) == ["a", "", "", "ENx", "", "", ""]
    assert pieces(b"aEN", ["END"]) == ["a", "", "EN"]


def test_spaces_between_sentencepiece_tokens_survive():
    """A decoder that strips the first space, or skips a special token, loses no later space."""
    words = ["", " one", " two"]
    reply = Reply(lambda ids: "".join(words[i] for i in ids).removeprefix(" "), ())
    assert [reply.add(token, last=False)[0] for token in (1, 0, 2)] == ["one", "", " two"]
