"""What a reader must know before trusting a study's figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from asyncstop.experiments._reports.study import Condition, Study


def cautions(study: Study) -> list[str]:
    """Each as a sentence or two, which opens with a word of ours."""
    found = []
    if any(manifest.mock for manifest in study.manifests.values()):
        found.append("MOCK MODEL: these answers are made up.")
    if missing := {label: c.missing for label, c in study.conditions.items() if c.missing}:
        found.append(
            f"The run is incomplete: {sum(missing.values()):,} results are still to come, under "
            f"{', '.join(map(repr, missing))}."
        )
    for label, condition in study.conditions.items():
        found += (f"In {label!r}, {caution}" for caution in _about(condition))
    if any(each.estimated_tokens for c in study.conditions.values() for each in c.fairly_costed):
        found.append(
            "Token counts marked ~ are partly estimates, since a server reports none for a trace "
            "that is cut off."
        )
    return found + _unreasoned(study)


def _about(condition: Condition) -> Iterator[str]:
    finished, failed = condition.finished, condition.failed
    if failed:
        [(error, _)] = Counter(each.error for each in failed).most_common(1)
        yield (
            f"{len(failed):,} failed and count as not correct; the same run command tries again. "
            f"The commonest error: {error!s:.200}"
        )
    if lost := sum(each.lost_traces for each in finished):
        yield f"{lost:,} traces were lost to lasting faults, and cast no vote."
    if finished and not condition.fairly_costed:
        yield (
            "tokens are not shown, because cached traces let it stop sooner than live ones would. "
            "To measure them, run it again under a new name, without --share-traces or --cache."
        )
    if unlabelled := len(finished) + len(failed) - len(condition.labelled):
        yield f"accuracy leaves out {unlabelled:,} with no gold answer."
    if 2 * sum(each.outcome == "unparseable" for each in finished) > len(finished):
        yield "most replies could not be read: check the prompt and max_tokens."


def _unreasoned(study: Study) -> list[str]:
    """A chain of thought that is hardly longer than a direct answer is no control for reasoning."""
    lengths: dict[str, dict[str, float]] = defaultdict(dict)
    for label, condition in study.conditions.items():
        if condition.finished:
            tokens = fmean(each.tokens for each in condition.finished)
            lengths[condition.strategy.strategy][label] = tokens
    return [
        f"In {label!r}, replies are hardly longer than direct answers, so may hold no reasoning."
        for label, tokens in lengths["cot"].items()
        if tokens < 1.2 * min(lengths["direct"].values(), default=0)
    ]
