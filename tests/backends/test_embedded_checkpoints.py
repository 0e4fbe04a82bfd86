"""Checkpoints as people have them: templates, special tokens, ends of replies and adapters."""

import json
from itertools import pairwise

import pytest

from asyncstop import Controller
from asyncstop.backends import Embedded
from asyncstop.errors import SetupError
from asyncstop.sources import TraceRequest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.backends.test_embedded import embed, read, text
from tests.backends.test_embedded_models import (
    ATTENTION,
    LETTERS,
    assert_plain,
    letter_tokenizer,
    tiny,
    tokenizers,
    torch,
    transformers,
)

# isort: split
from asyncstop.backends._embedded.chat import Chat, Reply

DRAFT = r"Maybe \boxed{9}."
CUE = "{{ messages[-1].content }} GO"


def reciter(*replies, template=CUE, special=(), **generation):
    """A model that follows each word of a reply with the next, and its tokenizer."""
    # Transformers needs the third word to check stop strings.
    words = list(dict.fromkeys(["<unk>", "<eos>", "abcdef", *special, *sum(replies, [])]))  # noqa: RUF017
    ids = {word: at for at, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", extra_special_tokens=list(special)
    )
    tokenizer.chat_template = template
    model = tiny(vocab_size=32, eos_token_id=1).requires_grad_(False)
    for weight in [*model.model.layers.parameters(), model.lm_head.weight]:
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(32))
    for reply in replies:
        for word, following in pairwise(reply):
            model.lm_head.weight[ids[following], ids[word]] = 9
    model.generation_config.update(**generation)
    return model, tokenizer


async def vote(checkpoint, messages="Question", **settings):
    model, tokenizer = checkpoint
    async with Embedded(model, tokenizer=tokenizer) as llm:
        result = await Controller(llm.chat(messages, **settings), max_traces=1).run()
    return result.traces[0].text, result.answer


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        (["[THINK]"], ["[/THINK]"]),
        (["<|channel>", "thought"], ["<channel|>"]),
        (["<|channel|>", "analysis"], ["<|end|>", "<|channel|>final", "<|message|>"]),
    ],
)
async def test_reasoning_tags_that_are_special_tokens_stay(opener, closer):
    """The draft between them casts no vote, and other special tokens are still left out."""
    reply = ["GO", *opener, DRAFT, *closer, "Answer: ", "<|box|>", "7", "<eos>"]
    special = [word for word in reply if word[0] in "<[" and word[-1] in ">]"]
    said, answer = await vote(reciter(reply, special=special))
    assert (said.endswith("Answer: 7"), answer) == (True, "7")


@pytest.mark.parametrize(("cue", "start"), [(" GO", ["<|in|>"]), (" <|in|> GO", [])])
async def test_reasoning_tokens_that_the_tokenizer_declares(cue, start):
    """Tags that no extractor knows are written as the usual ones."""
    reply = ["GO", *start, DRAFT, "<|out|>", "7", "<eos>"]
    template = "{{ messages[0].content }}" + cue
    model, tokenizer = reciter(reply, template=template, special=["<|in|>", "<|out|>"])
    tokenizer.response_template = {"fields": {"thinking": {"open": "<|in|>", "close": "<|out|>"}}}
    assert await vote((model, tokenizer)) == (f"<think>{DRAFT}</think>7", "7")


SHOWS_REASONING = (
    "{% for m in messages %}<|role|> {% if m.thinking %}<|in|>\n{{ m.thinking }}\n<|out|>"
    "{% endif %}{{ m.content }}{% endfor %} GO"
)


@pytest.mark.parametrize(
    ("opener", "closer", "template"),
    [
        ("<|in|>", "<|out|>", SHOWS_REASONING),
        ("<|think_start|>", "<|think_end|>", CUE),
        ("<|startofthought|>", "<|endofthought|>", CUE),
        ("[REASON]", "[/REASON]", CUE),
    ],
)
async def test_reasoning_tokens_that_nothing_declares(opener, closer, template):
    """The template's use of them, or their names, show what they are."""
    reply = ["GO", opener, DRAFT, closer, "<|no_think|>", "7", "<eos>"]
    special = [opener, closer, "<|role|>", "<|no_think|>"]
    checkpoint = reciter(reply, template=template, special=special)
    assert await vote(checkpoint) == (f"<think>{DRAFT}</think>7", "7")


@pytest.mark.parametrize(
    ("question", "after", "rest", "stop", "answer"),
    [
        ("Question", "<think> GO", [], None, None),
        ("Question", "[THINK] Well, GO", [], None, None),
        ("Question", "<think> GO", ["\n\n", "</think>", "Answer: 7"], "\n\n", None),
        ("Question", "<think> GO", ["</think>", "Answer: 7"], None, "7"),
        ("Question", "<think> </think> GO", [], None, "9"),
        ("What is <think>", "GO", [], None, "9"),
    ],
)
async def test_a_block_that_the_template_opened(question, after, rest, stop, answer):
    """A reply that ends inside it casts no vote. A closed block or a user's mention opens none."""
    template = "{{ messages[0].content }} " + after
    checkpoint = reciter(["GO", DRAFT, *rest, "<eos>"], template=template)
    assert (await vote(checkpoint, question, stop=stop))[1] == answer


TURNS = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
RUNS_ON = ["GO", "Answer: 7", "<|turn|>", "user", "\nAnswer: 9", "<eos>"]


@pytest.mark.parametrize(
    ("stated", "settings"),
    [
        ({}, {"stop": "<|turn|>"}),
        ({}, {"stop": "<|turn|>user"}),
        ({"stop_strings": "<|turn|>"}, {}),
        ({"stop_strings": ["user"]}, {"stop": "unused"}),
        ({"eos_token_id": [1, 3]}, {}),
        ({"template": TURNS + "{{ ' GO' if add_generation_prompt }}"}, {}),
    ],
)
async def test_no_next_turn_is_invented(stated, settings):
    """The call, the generation config or the template may each say where a reply ends."""
    checkpoint = reciter(RUNS_ON, special=["<|turn|>"], **stated)
    assert await vote(checkpoint, **settings) == ("Answer: 7", "7")


async def test_the_tokenizer_s_end_token_counts_only_if_the_model_states_none():
    """Otherwise the reply goes on past it, as it does in `generate`."""
    reply = ["GO", "Answer: 9", "<eos>", "\nAnswer: 7", "<|end|>"]
    assert (await vote(reciter(reply, special=["<|end|>"], eos_token_id=3)))[1] == "7"
    model, tokenizer = reciter(reply, eos_token_id=None)
    model.config.eos_token_id = None
    assert (await vote((model, tokenizer)))[1] == "9"


@pytest.mark.parametrize("stated", [{"max_new_tokens": 3}, {"max_length": 8}])
async def test_the_checkpoint_s_token_limit_is_the_default(stated):
    """`max_tokens` overrides it."""
    model = tiny()
    model.generation_config.update(**stated)
    async with embed(model) as llm:
        chunks = await read(llm.chat("Hello"))
        assert (len(chunks), chunks[-1].finish_reason) == (3, "length")
        assert len(await read(llm.chat("Hello", max_tokens=5))) == 5


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}, 16),
        ({"rope_type": "linear", "factor": 2.0}, 32),
        ({"rope_type": "default"}, 16),
    ],
)
def test_rope_scaling_extends_the_context(rope, context):
    """Checkpoints such as Qwen's add the scaling, and leave the stated length as it was."""
    model = tiny(max_position_embeddings=16, rope_parameters=rope)
    assert Chat(letter_tokenizer(), model).context == context


@pytest.mark.parametrize("template", [TURNS + "{{ ' GO' if add_generation_prompt }}", None])
async def test_a_begun_reply_is_continued(template):
    """The trace holds what the model adds, and a reasoning block that was begun stays open."""
    replies = ["So", "Answer: 7", "<eos>"], ["Hm", DRAFT, "<eos>"], ["GO", "Hello", "<eos>"]
    checkpoint = reciter(*replies, template=template, special=["<|turn|>"])

    def begun(start):
        return [{"role": "user", "content": "Question "}, {"role": "assistant", "content": start}]

    options = {"continue_final_message": True}
    assert await vote(checkpoint, begun("So"), **options) == ("Answer: 7", "7")
    assert (await vote(checkpoint, begun("So"), chat_template_kwargs=options))[1] == "7"
    assert (await vote(checkpoint, begun("<think> Hm"), **options))[1] is None


async def test_token_texts():
    """On request, the last chunk names each token and its alternatives. An end token is empty."""
    model, tokenizer = reciter(["GO", " yes", "<eos>"])
    async with Embedded(model, tokenizer=tokenizer) as llm:
        stream = llm.chat("Question")(TraceRequest(0, 0, top_logprobs=2, token_texts=True))
        first, last = [chunk async for chunk in stream]
    word, end = last.payload["logprobs"]
    assert (word["token"], end["token"], first.payload) == (" yes", "", None)
    assert word["top_logprobs"][0] == {"token": " yes", "logprob": word["logprob"]}
    assert [each["logprob"] for each in word["top_logprobs"]] == first.top_logprobs[0]


VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "mistral3": (
        {"model_type": "mistral"},
        {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen3_vl": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    ),
}
PARTS_ONLY = "{% for p in messages[0].content if p.type == 'text' %}Q:{{ p.text }}{% endfor %}:"


@pytest.mark.parametrize(
    ("kind", "file"), [("mistral3", "chat_template.json"), ("qwen3_vl", "processor_config.json")]
)
async def test_a_model_that_also_takes_images(kind, file, tmp_path):
    """It loads for text, with its processor's template, which reads only lists of parts."""
    language, vision = MULTIMODAL[kind]
    sizes = {"vocab_size": len(LETTERS), "head_dim": 8, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, text_config=ATTENTION | sizes | language, vision_config=VISION | vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps({"chat_template": PARTS_ONLY}))
    async with Embedded(tmp_path, device="cpu", dtype="float32") as llm:
        assert_plain(model, "Q:Hi:", await read(llm.chat("Hi", max_tokens=4)))


async def test_an_encoder_decoder_is_refused(tmp_path):
    """From a folder, Transformers would otherwise load its decoder alone."""
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=len(LETTERS), d_model=16, **sizes)
    model = transformers.BartForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(SetupError, match="encoder-decoder"):
            await embed(given).__aenter__()


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


async def test_adapters_that_act_through_generate_are_refused():
    """Calling such a model directly would silently give other text."""
    peft = pytest.importorskip("peft")
    options = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    refused = {
        "PREFIX_TUNING": peft.get_peft_model(tiny(), peft.PrefixTuningConfig(**options)),
        "PROMPT_TUNING": peft.get_peft_model(tiny(), peft.PromptTuningConfig(**options)),
        "activated LoRA": with_lora(tiny(), alora_invocation_tokens=[3]),
    }
    for name, model in refused.items():
        with pytest.raises(SetupError, match=name):
            await embed(model).__aenter__()


@pytest.mark.filterwarnings("ignore:Could not find a config file")
async def test_a_folder_with_an_adapter(tmp_path, monkeypatch):
    """It is applied to the base model that it names, or refused if peft is missing."""
    tiny().save_pretrained(tmp_path / "base")
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    async with embed(tmp_path / "adapter", device="cpu", dtype="float32") as llm:
        assert_plain(model, "Hello", await read(llm.chat("Hello", max_tokens=4)))
    monkeypatch.setattr("asyncstop.backends._embedded.loading.find_spec", lambda name: None)
    with pytest.raises(SetupError, match="pip install peft"):
        await embed(tmp_path / "adapter").__aenter__()


async def test_changes_between_votes_are_followed():
    """A prompt is read again after the user switches the adapter off, or trains the model."""
    model = with_lora(tiny())
    async with embed(model) as llm:
        source = llm.chat("Hello", max_tokens=4)
        assert_plain(model, "Hello", await read(source))
        with model.disable_adapter():
            assert_plain(tiny(), "Hello", await read(source))
        before = await text(source)
        with torch.no_grad():
            model.get_input_embeddings().weight.neg_()
        assert_plain(model, "Hello", await read(source))
        assert await text(source) != before


def pieces(data, stop=()):
    """What a reply releases when each byte of `data` is a token."""
    reply, released = Reply(lambda ids: bytes(ids).decode(errors="replace"), stop), []
    for count, token in enumerate(data, 1):
        piece, stopped = reply.add(token, last=count == len(data))
        released.append(piece)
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
