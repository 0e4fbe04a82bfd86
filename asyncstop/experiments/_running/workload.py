"""The workload of one call to `run`: its questions, and its conditions with defaults filled in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from asyncstop._typed import Form
from asyncstop.experiments._data.questions import Question, balance, refuse_fixed_gold, sample
from asyncstop.experiments._running.config import Config, ResolvedConfig
from asyncstop.experiments._running.scoring import default_extract
from asyncstop.policy.names import extractor_for
from asyncstop.strategies import Strategy, cancels_traces, defaults_for, resolved


@dataclass(frozen=True, slots=True)
class Workload:
    """The conditions of one call.

    Attributes:
        apart: The conditions that may not be served another condition's cached traces, because
            that would make them seem cheaper than they are.
        shared_cache: Whether conditions that cancel traces may still be served others' traces.
    """

    config: ResolvedConfig
    apart: frozenset[str]
    shared_cache: bool

    def running_order(self, turn: int) -> list[str]:
        """The order in which one question gets its conditions.

        The conditions in `apart` take turns at going first. Otherwise the last would always get a
        less busy server and a warmer prompt cache than the others.
        """
        sharing = [name for name in self.config.conditions if name not in self.apart]
        rotating = [name for name in self.config.conditions if name in self.apart]
        first = turn % max(1, len(rotating))
        return sharing + rotating[first:] + rotating[:first]


def resolve(
    config: Config, data: Sequence[Question], earlier: ResolvedConfig | None, *, outside_cache: bool
) -> Workload:
    """Resolve `config` for a data set. A condition of the `earlier` run keeps its own defaults.

    Args:
        outside_cache: Whether the cache is one that other runs may use too.

    Raises:
        ValueError: A condition's settings are wrong.
    """
    pool = (earlier and earlier.pool) or config.recorded
    if config.record and pool not in config.conditions:
        raise ValueError(
            f"a run folder can record only one condition, and already records {pool!r}"
        )
    golds = [gold for question in data for gold in question.gold]
    defaults, conditions = {}, {}
    for name, strategy in config.conditions.items():
        try:
            defaults[name] = (earlier and earlier.defaults.get(name)) or _defaults(strategy, golds)
            conditions[name] = _resolved(strategy, defaults[name], is_recorded=name == pool)
        except ValueError as error:
            raise ValueError(f"condition {name!r}: {error}") from None
    has_others = len({*conditions, *(earlier.conditions if earlier else ())}) > 1
    apart = [name for name, each in conditions.items() if cancels_traces(each)]
    fields = asdict(replace(config, conditions=conditions))
    return Workload(
        ResolvedConfig(**fields, pool=pool, defaults=defaults),
        frozenset(apart if has_others and not config.share_traces else ()),
        shared_cache=outside_cache or config.share_traces,
    )


def _defaults(strategy: Strategy, golds: Sequence[Any]) -> dict[str, Any]:
    """The defaults of a new condition, with the extractor that suits its vote or the golds."""
    extract = strategy.extract or extractor_for(strategy.arguments().get("vote"))
    if not extract and strategy.instruction is None:
        found = next((gold for gold in golds if isinstance(gold, dict)), None)
        # The prompt would ask for no object, so every answer would be scored as wrong.
        if found and not (isinstance(form := strategy.extractor(), Form) and form.has_fields):
            raise ValueError(
                f"the gold answers are objects, such as {found!r:.100}. Name the field that holds "
                "the answer with --gold COLUMN.FIELD, or ask for the whole object with "
                "--extract json"
            )
    return defaults_for(strategy) | {"extract": extract or default_extract(golds)}


def _resolved(strategy: Strategy, defaults: Mapping[str, Any], *, is_recorded: bool) -> Strategy:
    if strategy.concurrency is not None:
        raise ValueError("concurrency is one limit for the whole run")
    if callable(strategy.extract):
        raise ValueError('a run folder stores its extractor by name, as in extract="json"')
    if is_recorded and "prune" not in strategy.arguments():
        strategy = replace(strategy, prune="track")
    return replace(resolved(strategy, defaults), extract=strategy.extract or defaults["extract"])


def choose(
    data: Sequence[Question], config: Config, asked: Mapping[str, Question]
) -> list[Question]:
    """The questions of the run, with their options in the order to show.

    Args:
        asked: The questions that have records, as they were shown.

    Raises:
        ValueError: There are none, or two share an id.
    """
    if not data or not all(isinstance(question, Question) for question in data):
        raise ValueError(f"questions must be one or more of Question, not {data!r:.80}")
    [(id, count)] = Counter(question.id for question in data).most_common(1)
    if count > 1:
        raise ValueError(f"{count} questions have the id {id!r}")
    questions = list(data[: config.limit])
    if config.sample is not None:
        questions = sample(questions, config.sample, config.seed)
    if config.balance:
        seed = config.seed if config.option_seed is None else config.option_seed
        questions = balance(questions, seed, asked)
    refuse_fixed_gold(questions)
    return questions


def in_conversation(strategy: Strategy, question: Question) -> Strategy:
    """`strategy`, with the question's earlier messages after its own preamble."""
    if not question.history:
        return strategy
    opening = int(question.history[0].get("role") in ("system", "developer"))
    preamble = (*question.history[:opening], *strategy.preamble, *question.history[opening:])
    return replace(strategy, preamble=preamble)
