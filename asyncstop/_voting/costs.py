"""Where the cost of a trace lies, which the default schedule goes by."""

from asyncstop.sources import Prices, SourceInfo

_USUAL_PRICES = Prices(prompt=1, output=4)

_SHORTEST_COSTLY_PROMPT = 64
"""Below this many tokens, a prompt costs too little to wait on its account."""

_UNKNOWN_REPLY = 100
"""The tokens expected of a reply when nothing is known. A high token limit suggests more."""

_SPARES_SHARE = 0.1
"""Spare traces in one request may cost this much of the prompt that they save sending again."""

_LARGEST_REQUEST = 12
"""Most votes end within this many traces."""


def reply_size(info: SourceInfo, seen: float | None) -> float:
    """The tokens to expect of a reply, given how long others have been."""
    if info.max_tokens is None:
        return _UNKNOWN_REPLY if seen is None else seen
    return min(info.max_tokens, max(_UNKNOWN_REPLY, info.max_tokens / 8) if seen is None else seen)


def replies_per_prompt(info: SourceInfo, prompt: int, reply: float) -> float:
    """How many replies cost as much as the prompt. Above 1, the prompt is most of the bill."""
    if prompt < _SHORTEST_COSTLY_PROMPT:
        return 0.0
    prices = info.profile and info.profile.prices
    if not (prices and prices.prompt and prices.output):
        prices = _USUAL_PRICES
    return prompt * prices.prompt / (max(reply, 1) * prices.output)


def request_size(needed: int, ratio: float) -> int:
    """How many traces to ask for at once, given that `ratio` replies cost as much as the prompt."""
    return max(needed, min(needed + int(_SPARES_SHARE * ratio), _LARGEST_REQUEST))


def learn(info: SourceInfo, tokens: int) -> None:
    """Tell the backend's later runs of a reply's length. One long reply outweighs many short."""
    if profile := info.profile:
        profile.reply_tokens = max(tokens, 0.8 * (profile.reply_tokens or 0) + 0.2 * tokens)
