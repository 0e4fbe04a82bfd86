"""A stand-in for a language model, for dry runs. Its answers are made up."""

import json
import random
import re
from collections.abc import AsyncIterator, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any, Self, final

import anyio

from asyncstop import _checks
from asyncstop._typed import VotingMethods
from asyncstop.cosq import prompts
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    IfSupported,
    Messages,
    Profile,
    SourceInfo,
    TraceRequest,
    as_messages,
    estimate_tokens,
    is_greedy,
)

_OPTION = re.compile(r"^([A-Z])\. ", re.MULTILINE)
_FILLER = ("this", "is", "mock", "reasoning", "from", "no", "real", "model")


@final
class MockModel(VotingMethods):
    """Streams filler and a made-up answer, with logprobs, in the formats that asyncstop asks for.

    Each prompt has a favourite answer, which some prompts give nearly always and others barely
    half the time. It also plays each stage of CoSQ, with made-up needs and scores. A reply depends
    only on the prompt and the trace's seed.

    Args:
        tokens_per_second: The speed of each stream. By default there is no delay.
        max_n: The most traces that one request may ask for. Choice i is the reply that a lone
            request would get with the seed plus i.
        caches_from: A prompt of at least this many tokens is reported as read from a prompt
            cache, once a reply to it has begun. By default nothing is cached.

    Attributes:
        profile: The `Profile` that its sources share.
    """

    model = "mock"

    def __init__(
        self,
        *,
        tokens_per_second: float | None = None,
        max_n: int = 1,
        caches_from: int | None = None,
    ) -> None:
        _checks.whole("max_n", max_n)
        if tokens_per_second is not None:
            _checks.within("tokens_per_second", tokens_per_second, "(0, inf)")
        self._pause = 1 / tokens_per_second if tokens_per_second else 0.0
        self._cache = PromptCache(caches_from)
        self.profile = Profile(max_n=max_n, caches_from=caches_from)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """There is nothing to close."""

    def chat(self, messages: Messages, **settings: Any) -> DescribedSource:
        """A source of mock replies. It obeys `max_tokens`, greedy sampling and a JSON Schema."""
        conversation = as_messages(messages, settings.pop("system", None))
        settings = {k: v.value if isinstance(v, IfSupported) else v for k, v in settings.items()}
        info = SourceInfo(
            model=self.model,
            greedy=is_greedy(settings),
            prompt_tokens=estimate_tokens(len(json.dumps(conversation))),
            identity={"endpoint": "mock", "request": {"messages": conversation, **settings}},
            max_tokens=settings.get("max_tokens") or settings.get("max_completion_tokens"),
            profile=self.profile,
        )
        return DescribedSource(partial(self._stream, conversation, info), info)

    def _profiles(self) -> list[Profile]:
        return [self.profile]

    async def _stream(
        self, conversation: list[dict[str, Any]], info: SourceInfo, request: TraceRequest
    ) -> AsyncIterator[Chunk]:
        prompt, cached = str(conversation[-1].get("content")), self._cache.read(conversation)
        choices = range(min(request.n, self.profile.max_n))
        traces = [_trace(prompt, info, request, choice, cached) for choice in choices]
        for position, step in enumerate(zip_longest(*traces)):
            if self._pause and any(chunk and chunk.tokens for chunk in step):
                await anyio.sleep(self._pause)
            if position == 0:
                self._cache.write(conversation)
            for chunk in filter(None, step):
                yield chunk


class PromptCache:
    """A simulated prompt cache, which holds entire prompts of at least `smallest` tokens."""

    def __init__(self, smallest: int | None) -> None:
        if smallest is not None:
            _checks.whole("caches_from", smallest)
        self._smallest = smallest
        self.prompts: set[str] = set()

    def read(self, messages: Messages) -> int | None:
        """How many tokens of this prompt are cached, or None if there is no cache."""
        if self._smallest is None:
            return None
        prompt = json.dumps(messages)
        return estimate_tokens(len(prompt)) if prompt in self.prompts else 0

    def write(self, messages: Messages) -> None:
        """Keep this prompt, if it is long enough."""
        if (
            self._smallest
            and estimate_tokens(len(prompt := json.dumps(messages))) >= self._smallest
        ):
            self.prompts.add(prompt)


def _trace(
    prompt: str, info: SourceInfo, request: TraceRequest, choice: int, cached: int | None
) -> Iterator[Chunk]:
    seed = (request.seed + choice) % 2**31 if choice else request.seed
    rng = random.Random(prompt if info.greedy else f"{seed} {prompt}")
    form = (info.identity or {})["request"].get("response_format")
    if isinstance(form, dict) and (schema := form.get("json_schema", {}).get("schema")):
        sure = rng.random() < 0.85
        text = json.dumps(_made_up(schema, schema, random.Random(prompt) if sure else rng))
    else:
        text, sure = _reply(prompt, rng)
    words = re.findall(r"\s*\S+", text)
    for word in words[: info.max_tokens]:
        gap = rng.uniform(6, 14) if sure else rng.uniform(4, 12)
        if request.top_logprobs:
            row = [-0.1, *(-gap - rank / 10 for rank in range(1, request.top_logprobs))]
            yield Chunk(word, [row], 1, logprobs=[-1 / gap], choice=choice)
        else:
            yield Chunk(word, tokens=1, choice=choice)
    cut = info.max_tokens is not None and len(words) > info.max_tokens
    yield Chunk(
        prompt_tokens=info.prompt_tokens,
        cache_read_tokens=cached,
        finish_reason="length" if cut else "stop",
        choice=choice,
    )


def _reply(prompt: str, rng: random.Random) -> tuple[str, bool]:
    """The text of a reply, and whether it gives the prompt's favourite answer."""
    if (stage := _cosq_stage(prompt, rng)) is not None:
        return stage, True
    prompt_rng = random.Random(prompt)
    answers = _OPTION.findall(prompt) or [
        str(number) for number in prompt_rng.sample(range(100), 4)
    ]
    favourite = prompt_rng.choice(answers)
    answer = favourite if rng.random() < prompt_rng.uniform(0.3, 1.3) else rng.choice(answers)
    if prompt.endswith(prompts.MAY_DECLINE) and rng.random() < 0.1:
        answer = prompts.DECLINE
    reasoning = " ".join(rng.choices(_FILLER, k=rng.randint(12, 40)))
    return f"{reasoning.capitalize()}.\nAnswer: {answer}", answer == favourite


def _made_up(
    schema: dict[str, Any], root: dict[str, Any], rng: random.Random, depth: int = 0
) -> Any:
    """A value of the types that `schema` gives."""
    make = partial(_made_up, root=root, rng=rng, depth=depth + 1)
    match schema:
        case _ if depth > 12:
            return None
        case {"$ref": reference}:
            return make(root.get("$defs", {}).get(reference.rpartition("/")[2], root))
        case {"enum": [_, *_] as values}:
            return rng.choice(values)
        case {"const": value}:
            return value
        case {"anyOf": [*options]}:
            return make(rng.choice([each for each in options if each != {"type": "null"}]))
        case {"type": "object"}:
            return {name: make(each) for name, each in schema.get("properties", {}).items()}
        case {"type": "array", "items": dict(items)} if depth < 6:
            return [make(items)]
    word, number = rng.choice(_FILLER), rng.randrange(100)
    values = {
        "string": word,
        "integer": number,
        "number": number,
        "boolean": number < 50,
        "array": [],
    }
    return values.get(str(schema.get("type")))


def _cosq_stage(prompt: str, rng: random.Random) -> str | None:
    """The reply to CoSQ's list, probe or check, if `prompt` is one."""
    if prompt.endswith((prompts.LIST, prompts.TAGGED_LIST)):
        tags = ["[critical] ", "[critical] ", "[supporting] ", "[critical] "]
        tagged = prompt.endswith(prompts.TAGGED_LIST)
        return "\n".join(
            f"- {tag if tagged else ''}What is mock fact {number}?"
            for number, tag in enumerate(tags[: rng.randint(2, 4)], 1)
        )
    if prompt.endswith(prompts.CHECK):
        return "CONSISTENT" if rng.random() < 0.95 else "CONTRADICTORY"
    probes = prompts.CLAIM_PROBE, prompts.ROLE_PROBE, prompts.GRADED_PROBE, prompts.BINARY_PROBE
    if not prompt.endswith(probes):
        return None
    score = rng.choice((30, 70, 80, 85, 90, 90, 95, 95, 95, 100, 100, 100))
    certainty = "certain" if score >= 80 else "uncertain"
    fields = {
        "Role": "critical" if rng.random() < 0.7 else "supporting",
        "Claim": f"Mock claim {rng.randrange(100)} holds.",
        "Confidence": certainty if prompt.endswith(prompts.BINARY_PROBE) else score,
    }
    return "\n".join(
        f"{label}: {said}" for label, said in fields.items() if f"\n{label}: <" in prompt
    )
