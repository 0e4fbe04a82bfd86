"""OpenTelemetry spans: one for each run and, inside it, one for each trace.

They hold counts and outcomes. No prompt, reply, answer or error message goes into one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, StatusCode, TracerProvider, get_tracer

from asyncstop._engine.tasks import installed_observers
from asyncstop.results import Result, Trace
from asyncstop.stats import Stats

__all__ = ["instrument", "uninstrument"]


def instrument(tracer_provider: TracerProvider | None = None) -> None:
    """Record spans from now on, with `tracer_provider` or the global one.

    A second call replaces the first.
    """
    uninstrument()
    installed_observers.append(_Spans(tracer_provider))


def uninstrument() -> None:
    """Stop recording spans."""
    installed_observers[:] = [each for each in installed_observers if not isinstance(each, _Spans)]


class _Spans:
    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = get_tracer("asyncstop", tracer_provider=provider)

    @contextmanager
    def run(self, name: str, outcome: Callable[[], tuple[Result | None, Stats]]) -> Iterator[None]:
        with self._span("asyncstop.run") as span:
            span.set_attribute("asyncstop.kind", name)
            try:
                yield
            finally:
                ended, stats = outcome()
                if span.is_recording() and ended is not None:
                    # Not under `gen_ai.usage`, which dashboards sum over the traces' spans too.
                    names = "decided", "abstained", "agreement", "tokens", "prompt_tokens"
                    _set(span, **{name: getattr(ended, name) for name in names})
                    _set(span, reason=str(ended.reason), traces=len(ended.traces))
                    _set(span, **_beside_one_call(stats))

    @contextmanager
    def trace(self, record: Callable[[], Trace]) -> Iterator[None]:
        with self._span("asyncstop.trace") as span:
            try:
                yield
            finally:
                if span.is_recording():
                    _describe(span, record())

    @contextmanager
    def _span(self, name: str) -> Iterator[Span]:
        # An exception's message may quote a reply, so only its type is recorded.
        with self._tracer.start_as_current_span(
            name, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield span
            except Exception as error:
                _fail(span, error)
                raise


def _beside_one_call(stats: Stats) -> dict[str, Any]:
    """The attributes for what a vote changed and cost, leaving out what is not known."""
    if not stats.votes:
        return {}
    names = ["one_call_tokens", "one_call_seconds", *["cost", "one_call_cost"] * bool(stats.cost)]
    return {
        **{name: getattr(stats, name) for name in names},
        **{f"lost.{cause}": count for cause, count in stats.lost.items()},
        **({"changed": bool(stats.changed)} if stats.compared else {}),
    }


def _describe(span: Span, trace: Trace) -> None:
    _set(span, index=trace.index, status=str(trace.status), role=trace.role, cached=trace.cached)
    span.set_attribute("gen_ai.request.seed", trace.seed)
    span.set_attribute("gen_ai.usage.input_tokens", trace.prompt_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", trace.tokens)
    if trace.model:
        span.set_attribute("gen_ai.request.model", trace.model)
    if trace.error is not None:
        _fail(span, trace.error)


def _set(span: Span, **attributes: Any) -> None:
    span.set_attributes({f"asyncstop.{name}": value for name, value in attributes.items()})


def _fail(span: Span, error: Exception) -> None:
    span.set_attribute("error.type", type(error).__name__)
    span.set_status(StatusCode.ERROR)
