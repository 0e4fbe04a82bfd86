"""Sending a request again without a field of ours that the server refuses."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from asyncstop.errors import AsyncstopError

log = logging.getLogger("asyncstop.backends")

# How an error may name a field, where that is not only by the field's own name.
_NAMED_AS = {
    "n": r"(?<![\w\\])n\b(?![/=]a\b)|n_cmpl|candidate_?count|multiple candidates|\bchoices?\b",
    "stream_options": r"stream_options|include_usage",
}
_NOT_OUR_FAULT = {"context", "tokens", "key"}


class OptionalFields:
    """Remembers which of the fields that we add to requests one server refuses.

    ::

        offer = optional.offer()
        while True:
            try:
                reply = await send(offer.keep({"seed": seed}))
            except AsyncstopError as error:
                if not offer.withdraw(error):
                    raise
            else:
                offer.accepted()
                return reply
    """

    def __init__(self, server: str) -> None:
        self.server = server
        self.refused: set[str] = set()

    def offer(self, required: Iterable[str] = ()) -> "Offer":
        """Begin one request. `required` names the fields that it cannot do without."""
        return Offer(self, set(required))


class Offer:
    """The optional fields of one request, through its attempts."""

    def __init__(self, memory: OptionalFields, required: set[str]) -> None:
        self._memory = memory
        self._required = required
        self._names: set[str] = set()
        self._withdrawn: set[str] = set()

    def keep(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Those of our `fields` to send on the next attempt."""
        self._names = fields.keys() - self._withdrawn - self._memory.refused
        return {name: value for name, value in fields.items() if name in self._names}

    def withdraw(self, error: AsyncstopError) -> bool:
        """Leave out the fields that may have caused `error`. False if there are none."""
        suspects = self._suspects(error)
        self._withdrawn |= suspects
        return bool(suspects)

    def accepted(self) -> None:
        """The server took the request, which shows that what was withdrawn was the cause."""
        if news := self._withdrawn - self._memory.refused:
            self._memory.refused |= news
            # Without these two a run cannot be repeated, or counted exactly.
            level = logging.WARNING if news & {"seed", "stream_options"} else logging.INFO
            log.log(level, "%s refuses %s; leaving it out", self._memory.server, sorted(news))

    def _suspects(self, error: AsyncstopError) -> set[str]:
        if error.status not in (400, 422, 500, 501):
            return set()
        if named := {name for name in self._names if names_field(error, name)}:
            return named
        words = set(re.findall(r"\w+", str(error).lower()))
        if error.status >= 500 or words & (self._required | _NOT_OUR_FAULT):
            return set()
        # It names nothing at all. Of our fields `n` is the likeliest, and the least missed.
        return {"n"} & self._names or set(self._names)


def names_field(error: AsyncstopError, name: str) -> bool:
    """Whether a server's error is about this field of the request."""
    return bool(re.search(_NAMED_AS.get(name, rf"\b{name}\b"), str(error), re.IGNORECASE))
