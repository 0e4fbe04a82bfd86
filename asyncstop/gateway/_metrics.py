"""Prometheus metrics. Every label comes from a fixed set, never from a request."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from asyncstop._wire.serving import Counts
from asyncstop.gateway._body import Memory
from asyncstop.gateway._models import Upstream
from asyncstop.results import Result, Trace
from asyncstop.stats import Stats

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

_Labels = tuple[str, ...]


def bill(traces: Sequence[Trace]) -> Counts:
    """The tokens of all these traces."""
    each = ((t.prompt_tokens, t.tokens, t.cache_read_tokens, t.cache_write_tokens) for t in traces)
    return Counts(*map(sum, zip(*each, strict=True)))


class Metrics(Collector):
    """The metrics of a gateway with these models, whose requests' bodies share `memory`."""

    def __init__(self, upstreams: Sequence[Upstream], memory: Memory) -> None:
        self._upstreams, self._memory = upstreams, memory
        self._requests: Counter[_Labels] = Counter()
        self._replies: Counter[_Labels] = Counter()
        self._traces: Counter[_Labels] = Counter()
        self._tokens: Counter[_Labels] = Counter()
        self._model_tokens: Counter[_Labels] = Counter()
        self._process = ProcessCollector(registry=None)
        self._seconds = Histogram(
            "asyncstop_reply_seconds", "Time to a complete reply.", buckets=_SECONDS, registry=None
        )

    def count_request(self, request: web.Request, status: int) -> None:
        resource = request.match_info.route.resource
        self._requests[resource.canonical if resource else "unknown", str(status)] += 1

    def count_reply(self, result: Result, seconds: float) -> None:
        outcome = "abstained" if result.abstained else "voted" if result.tally else "unvoted"
        self._replies[(outcome,)] += 1
        self._seconds.observe(seconds)

    def count_bill(self, model: str, traces: Sequence[Trace]) -> None:
        for trace in traces:
            self._traces[(trace.status,)] += 1
        for kind, tokens in bill(traces)._asdict().items():
            if tokens:
                self._tokens[(kind,)] += tokens
                self._model_tokens[model, kind] += tokens

    async def serve(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(self), headers=headers)

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        yield from self._seconds.collect()
        yield _counter("requests", "499 if the client left.", self._requests, "route", "status")
        yield _counter("replies", "Replies, by how they were chosen.", self._replies, "outcome")
        yield _counter("traces", "Upstream streams, by how they ended.", self._traces, "status")
        yield _counter("tokens", "Tokens of all traces.", self._tokens, "kind")
        yield _counter("model_tokens", "The same, by model.", self._model_tokens, "model", "kind")
        models = self._upstreams
        for name in (field.name for field in fields(Stats) if field.name != "lost"):
            totals: dict[_Labels, float] = {(m.name,): getattr(m.stats, name) for m in models}
            yield _counter(f"stats_{name}", f"Stats.{name}", totals, "model")
        totals = {(m.name, cause): count for m in models for cause, count in m.stats.lost.items()}
        yield _counter("stats_lost", "Stats.lost", totals, "model", "cause")
        queues = {model.limits for model in models}
        for name, meaning, value in (
            ("requests_in_progress", "Requests being served.", sum(m.in_progress for m in models)),
            ("streams_open", "Open upstream streams.", sum(each.in_flight for each in queues)),
            ("streams_waiting", "Traces queued for one.", sum(each.waiting for each in queues)),
            ("body_bytes", "Memory set aside for requests.", self._memory.used),
        ):
            yield GaugeMetricFamily(f"asyncstop_{name}", meaning, value)
        spent = GaugeMetricFamily("asyncstop_spent", "What counts against a cap.", labels=["model"])
        for model in models:
            spent.add_metric([model.name], model.limits.spent)
        yield spent


def _counter(name: str, meaning: str, totals: Mapping[_Labels, float], *labels: str) -> Metric:
    family = CounterMetricFamily(f"asyncstop_{name}", meaning, labels=labels)
    for values, total in totals.items():
        family.add_metric(values, total)
    return family
