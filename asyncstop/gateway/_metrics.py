"""Prometheus metrics. Every label comes from a fixed set, never from a request."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from asyncstop._wire.serving import Counts
from asyncstop.gateway._body import Memory
from asyncstop.gateway._models import Upstream
from asyncstop.results import Result, Trace
from asyncstop.stats import Stats

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


def bill(traces: Sequence[Trace]) -> Counts:
    """The tokens of all these traces."""
    each = ((t.prompt_tokens, t.tokens, t.cache_read_tokens, t.cache_write_tokens) for t in traces)
    return Counts(*map(sum, zip(*each, strict=True)))


class Metrics:
    """One gateway's metrics.

    Args:
        upstreams: One for each model.
        memory: What the requests' bodies share.
    """

    def __init__(self, upstreams: Sequence[Upstream], memory: Memory) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_VoteStats(upstreams))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"asyncstop_{name}", meaning, labels, registry=registry)

        self._requests = counter("requests", "Requests; 499 if the client left.", "route", "status")
        self._replies = counter("replies", "Replies, by how they were chosen.", "outcome")
        self._traces = counter("traces", "Upstream streams, by how they ended.", "status")
        self._tokens = counter("tokens", "Tokens of all traces.", "kind")
        self._model_tokens = counter("model_tokens", "The same, by model.", "model", "kind")
        self._seconds = Histogram(
            "asyncstop_reply_seconds",
            "Time to a complete reply.",
            buckets=_SECONDS,
            registry=registry,
        )

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"asyncstop_{name}", meaning, labels, registry=registry)

        limits = {upstream.limits for upstream in upstreams}
        gauge("requests_in_progress", "Requests being served.").set_function(
            lambda: sum(upstream.in_progress for upstream in upstreams)
        )
        gauge("streams_open", "Upstream streams that are open.").set_function(
            lambda: sum(each.in_flight for each in limits)
        )
        gauge("streams_waiting", "Traces queued for an upstream stream.").set_function(
            lambda: sum(each.waiting for each in limits)
        )
        gauge("body_bytes", "Memory set aside for requests.").set_function(lambda: memory.used)
        spent = gauge("spent", "What counts against a spend cap, at the given prices.", "model")
        for upstream in upstreams:
            spent.labels(upstream.name).set_function(partial(getattr, upstream.limits, "spent"))

    def count_request(self, request: web.Request, status: int) -> None:
        resource = request.match_info.route.resource
        self._requests.labels(resource.canonical if resource else "unknown", status).inc()

    def count_reply(self, result: Result, seconds: float) -> None:
        outcome = "abstained" if result.abstained else "voted" if result.tally else "unvoted"
        self._replies.labels(outcome).inc()
        self._seconds.observe(seconds)

    def count_bill(self, model: str, traces: Sequence[Trace]) -> None:
        for status, count in collections.Counter(trace.status for trace in traces).items():
            self._traces.labels(status).inc(count)
        for kind, tokens in bill(traces)._asdict().items():
            if tokens:
                self._tokens.labels(kind).inc(tokens)
                self._model_tokens.labels(model, kind).inc(tokens)

    async def serve(self, request: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _VoteStats(Collector):
    """Each field of each model's `Stats`, as a counter."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self._upstreams = upstreams

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name in (field.name for field in fields(Stats)):
            labels = ["model", "cause"] if name == "lost" else ["model"]
            family = CounterMetricFamily(f"asyncstop_stats_{name}", f"Stats.{name}", labels=labels)
            for upstream in self._upstreams:
                if name == "lost":
                    for cause, count in upstream.stats.lost.items():
                        family.add_metric([upstream.name, cause], count)
                else:
                    family.add_metric([upstream.name], getattr(upstream.stats, name))
            yield family
