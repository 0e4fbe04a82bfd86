"""The models that a gateway serves: finding one by name, and limiting its requests."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, final

from asyncstop import _checks
from asyncstop._wire.serving import ApiError
from asyncstop.backends import Limits, limited
from asyncstop.gateway._response import busy
from asyncstop.policy import Policy
from asyncstop.sources import NEARLY_ZERO, Model, Source
from asyncstop.stats import Stats
from asyncstop.strategies import Rules
from asyncstop.turns import check_options

MAX_REQUESTS = 256
MAX_STREAMS = 1024

Embeddings: TypeAlias = Callable[..., Source]


@final
@dataclass(frozen=True, slots=True)
class ServedModel:
    """One of a gateway's models, with its policy and its limits.

    Attributes:
        model: The model to sample, such as ``llm.chat``.
        rules: Options over those of `policy`, as `Rules` or `TurnRules`.
        temperature: Replaces a request's temperature of 0, which otherwise gets no vote.
        embeddings: Such as ``llm.embeddings``, to pass requests for embeddings on.
        max_requests: The most requests in progress. One more gets a 429.
        max_streams: The most upstream streams open at once. Other traces wait their turn.
        limits: The `Limits` that the model's backend has, if those are to do the queueing in
            place of `max_streams`.
        max_tokens: The most output tokens in a trace. A request's higher limit is lowered to it.
        pass_fields: Unknown request fields to send upstream unchanged. Any other unknown field gets
            a 400.
        policy: Each request's default. Its `max_traces`, `concurrency`, `deadline` and
            `token_budget` are also the most that a request may choose.

    Raises:
        ValueError: A setting could never work.
    """

    model: Model
    rules: Rules | None = None
    temperature: float | None = None
    embeddings: Embeddings | None = None
    max_requests: int = MAX_REQUESTS
    max_streams: int = MAX_STREAMS
    limits: Limits | None = None
    max_tokens: int | None = None
    pass_fields: Collection[str] = ()
    policy: Policy | None = None

    def __post_init__(self) -> None:
        _checks.function("model", self.model)
        _checks.whole("max_requests", self.max_requests)
        _checks.whole("max_streams", self.max_streams)
        if self.max_tokens is not None:
            _checks.whole("max_tokens", self.max_tokens)
        if isinstance(self.pass_fields, str):
            raise TypeError(f"pass_fields must be a list of names, not {self.pass_fields!r}")
        if self.temperature is not None:
            _checks.within("temperature", self.temperature, f"({NEARLY_ZERO}, inf)")
        check_options(**_options(self))


def _options(served: ServedModel) -> dict[str, Any]:
    options = Policy.combine(served.policy, {}) | (served.rules or Rules()).arguments()
    return {"max_traces": Policy().max_traces} | options


class Upstream:
    """A `ServedModel` in service.

    Attributes:
        model: The model, behind its queue.
        options: The operator's options for each `Turn`.
    """

    def __init__(self, name: str, served: ServedModel) -> None:
        self.name, self.served, self.options = name, served, _options(served)
        # `max_requests` sheds load, so the queue needs no cap of its own.
        self.limits = served.limits or Limits(concurrency=served.max_streams)
        self.model = (
            served.model if served.limits else limited(served.model, self.limits, retries=0)
        )
        self.in_progress = 0
        self.stats = Stats()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count a request towards `max_requests` during the block, or raise `ApiError`."""
        check_room([self])
        self.in_progress += 1
        try:
            yield
        finally:
            self.in_progress -= 1


def check_room(upstreams: list[Upstream]) -> None:
    """Raise `ApiError` unless one of these could take another request."""
    if all(each.in_progress >= each.served.max_requests for each in upstreams):
        limit = upstreams[0].served.max_requests
        raise busy(f"The model is serving its limit of {limit} requests.")


class Models:
    """A gateway's models by name. `default` is the one for any other name."""

    def __init__(self, served: Mapping[str, ServedModel], default: str | None) -> None:
        if not served or not all(isinstance(each, ServedModel) for each in served.values()):
            raise TypeError("several models are given as a dict from each name to a ServedModel")
        if default is not None:
            _checks.one_of("the default model", default, served)
        self._by_name = {name: Upstream(name, each) for name, each in served.items()}
        self._default = None if default is None else self._by_name[default]
        self.upstreams = list(self._by_name.values())

    def find(self, name: str) -> Upstream:
        """The model for a request that asks for `name`, or raise `ApiError`."""
        if upstream := self._by_name.get(name, self._default):
            return upstream
        message = f"There is no model {name[:100]!r}. Ask for one of: {', '.join(self._by_name)}."
        raise ApiError(404, "model_not_found", message, param="model")
