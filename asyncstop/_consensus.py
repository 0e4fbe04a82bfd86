"""`consensus`: a vote on what a function returns."""

import functools
import inspect
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

import anyio
import anyio.to_thread

from asyncstop import _checks
from asyncstop._async import run_blocking
from asyncstop._engine import LiveTrace
from asyncstop._values import key_of
from asyncstop._voting.reading import Exact, OtherReplies, Reading
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.driver import Run
from asyncstop.errors import SetupError
from asyncstop.policy import Options, Policy
from asyncstop.results import Result
from asyncstop.rules.counting import Method
from asyncstop.sources import Chunk, DescribedSource, Profile, SourceInfo, TraceRequest
from asyncstop.turns import Abstained

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
Value_co = TypeVar("Value_co", covariant=True)
Result_co = TypeVar("Result_co", covariant=True)


class Voted(Protocol[P, Value_co, Result_co]):
    """A function that `consensus` has decorated."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Value_co:
        """Vote, and give the winning value."""

    def result(self, *args: P.args, **kwargs: P.kwargs) -> Result_co:
        """Vote, and give the whole `Result`. For a method, use ``Class.method.result(self)``."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Voted[Concatenate[Any, Q], T, Any]", instance: object, owner: type, /
    ) -> Callable[Q, T]: ...


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Voted[P, Coroutine[Any, Any, T], Coroutine[Any, Any, Result[T]]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Voted[P, T, Result[T]]: ...


def consensus(
    policy: Policy | None = None,
    *,
    extract: Callable[[Any], Any] | None = None,
    **options: Unpack[Options],
) -> _Decorator:
    """Make a function, plain or async, vote on its own return value.

    Calling the decorated function runs the original several times at once, with the same
    arguments, and gives the winning value. ``function.result(...)`` gives the whole `Result`.
    Values are compared field by field, and ``None`` is a value like any other. A call that raises
    costs one trace.

    Async calls that are no longer needed are cancelled. A plain function runs in threads, which
    cannot be interrupted, so its default `schedule` is ``"frugal"``. **Any side effect happens once
    for each trace.**

    Args:
        policy: The options as one value.
        extract: Maps a return value to the answer that is voted on, such as ``FinalAnswer()`` for
            text. The call still gives a return value, unless the vote is a merge or an estimate.
        **options: Any of the options of `Policy`, which override those of `policy`.

    Raises:
        Abstained: From a call, if the vote withholds its answer or has none.
        AllTracesFailed: From a call, if every trace raised. Its cause is the first error.
    """
    if callable(policy):
        raise TypeError("write @consensus() with its parentheses")
    given = Policy.combine(policy, {**options} | ({"extract": extract} if extract else {}))
    VoteSettings.of(None, given)  # Fail on a bad option at decoration time.

    def decorate(function: Callable[..., Any]) -> Any:
        votes = _Votes(function, given)

        async def call(*args: Any, **kwargs: Any) -> Any:
            return votes.value_of(await votes.run(*args, **kwargs))

        voted: Any = functools.wraps(function)(call if votes.is_async else _blocking(call))
        voted.result = votes.run if votes.is_async else _blocking(votes.run)
        return voted

    return decorate


class _Votes:
    """Runs the votes of one decorated function."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        _checks.function("the decorated function", function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"consensus needs a function that returns a value, not {function!r}")
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._function, self._signature = function, inspect.signature(function)
        self._info = SourceInfo(profile=Profile())  # Runs learn here how many calls to start.
        settings = VoteSettings.of(
            None,
            options,
            extract=_same,
            end_loops=False,
            schedule="auto" if self.is_async else "frugal",
        )
        is_method = isinstance(settings.vote, Method)
        is_plain = settings.extract is _same and not (is_method or settings.key or settings.equal)
        self._settings = replace(settings, key=key_of) if is_plain else settings
        self._values = _ReturnValues(counts_blanks=is_plain)

    async def run(self, /, *args: Any, **kwargs: Any) -> Result:
        self._signature.bind(*args, **kwargs)  # A wrong call fails once, not in every trace.
        call = functools.partial(self._function, *args, **kwargs)

        async def source(request: TraceRequest) -> AsyncIterator[Chunk]:
            value = await (call() if self.is_async else _in_thread(call))
            yield Chunk(value if isinstance(value, str) else "", tokens=0, payload=value)

        settings = self._settings
        voting = Voting(DescribedSource(source, self._info), settings, self._values)
        run = Run(voting, deadline=settings.deadline, token_budget=settings.token_budget)
        return await run.run()

    def value_of(self, result: Result) -> Any:
        if result.abstained or result.winner is None:
            raise Abstained(result)
        vote = self._settings.vote
        return result.answer if isinstance(vote, Method) and vote.reads else result.winner.payload


class _ReturnValues(OtherReplies):
    """Gives the extractor what the function returned, which is each trace's payload.

    Args:
        counts_blanks: Whether None and the empty string are values, and not a lack of an answer.
    """

    def __init__(self, *, counts_blanks: bool) -> None:
        self._counts_blanks = counts_blanks

    def content(self, trace: LiveTrace) -> Any:
        return trace.payload

    def recognise(self, text: Any) -> Reading | None:
        is_blank = isinstance(text, str | None) and not text
        return Reading(text, Exact(text)) if is_blank and self._counts_blanks else None


def _same(value: T) -> T:
    return value


async def _in_thread(call: Callable[[], Any]) -> Any:
    unlimited = anyio.CapacityLimiter(math.inf)  # anyio's own would run only 40 at a time.
    return await anyio.to_thread.run_sync(_value, call, abandon_on_cancel=True, limiter=unlimited)


def _value(call: Callable[[], Any]) -> Any:
    if inspect.iscoroutine(value := call()):
        value.close()
        raise SetupError("the function returned a coroutine: define it with `async def`")
    return value


def _blocking(function: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., T]:
    def call(*args: Any, **kwargs: Any) -> T:
        return run_blocking(functools.partial(function, *args, **kwargs))

    return call
