"""Tool calls as text that can be voted on."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from asyncstop.errors import TraceError


def canonical_tool_calls(calls: Iterable[tuple[str, str | Mapping[str, Any] | None]]) -> str:
    """One turn's tool calls as JSON text that is equal whenever the calls are.

    The text is always a list, such as ``[{"arguments":{"city":"Oslo"},"name":"weather"}]``.
    Spacing, the order of keys and of parallel calls, and ``2.0`` for ``2`` make no difference.

    Args:
        calls: Each call's name and its arguments, parsed or as JSON text.

    Raises:
        TraceError: The arguments are not valid JSON.
    """
    texts = []
    for name, arguments in calls:
        try:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
            call = {
                "name": name,
                "arguments": json.loads(text.strip() or "{}", parse_float=_number),
            }
            texts.append(
                json.dumps(
                    call, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
                )
            )
        except (ValueError, RecursionError):
            raise TraceError(f"The call to {name[:80]!r} has arguments that are not JSON") from None
    return f"[{','.join(sorted(texts))}]"


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


class ToolCalls:
    """Joins the streamed fragments of one turn's tool calls."""

    def __init__(self) -> None:
        self._calls: list[dict[str, Any]] = []
        self._arguments: list[list[str]] = []
        self._by_index: dict[int | None, int] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, index: int | None, id: str | None, name: str | None, arguments: str, extra: Any = None
    ) -> None:
        place = self._by_index.get(index)
        # Some servers give every call the same index, or none, and only a new id parts them.
        if place is None or (id and name and self._calls[place]["id"] not in (None, id)):
            place = self._by_index[index] = len(self._calls)
            self._calls.append({"id": None, "type": "function", "function": {"name": ""}})
            self._arguments.append([])
        call = self._calls[place]
        call["id"] = call["id"] or id
        call["function"]["name"] = call["function"]["name"] or name or ""
        if extra:
            call["extra_content"] = extra
        self._arguments[place].append(arguments)

    def finish(self, prose: str) -> tuple[str, dict[str, Any]]:
        """The canonical text, and the turn as an assistant message in OpenAI's chat format."""
        functions = [call["function"] for call in self._calls]
        for place, (call, parts) in enumerate(zip(self._calls, self._arguments, strict=True)):
            call["id"] = call["id"] or f"call_{place}"
            call["function"]["arguments"] = "".join(parts) or "{}"
        if not all(function["name"] for function in functions):
            raise TraceError("A tool call has no name")
        text = canonical_tool_calls((each["name"], each["arguments"]) for each in functions)
        return text, {"role": "assistant", "content": prose or None, "tool_calls": self._calls}
