"""A trace's tokens: sampling the next one of every row at once, and turning each into a chunk."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from asyncstop.backends._embedded.chat import Chat, Encoded
from asyncstop.backends._embedded.engine import Row
from asyncstop.errors import TraceError
from asyncstop.sources import Chunk

_GREEDY = 1e-6
"""A temperature below this always gives the likeliest token."""

_CANDIDATES = 256
"""How many tokens a CPU sorts at first, which is enough for most rows."""


class Trace:
    """A row that has been given to the decoder.

    Attributes:
        ids: The tokens of its prompt and its reply. The model has not yet read the last.
        draw: The uniform random number that picks its next token.
        overflowed: Whether the model gave it logits that are not finite.
    """

    def __init__(self, row: Row, prompt: Encoded, chat: Chat) -> None:
        self.row = row
        self.settings = row.prompt.settings
        self.prompt = prompt.ids
        self.ids = list(prompt.ids)
        self.overflowed = False
        self._limit = prompt.limit
        self._chat = chat
        self._reply = chat.reply(prompt)
        self._random = Random(row.request.seed)
        self.draw = self._random.random()
        self._ended = False
        self._sampled: list[list[float]] = []
        self._entries: list[dict[str, Any]] = []

    @property
    def live(self) -> bool:
        """Whether it needs another token."""
        return not (self._ended or self.row.closed)

    def append(self, sampled: list[list[float]]) -> None:
        """Take this trace's row of `sample`. Call `send` before the next one."""
        self._sampled = sampled
        self.ids.append(token := int(sampled[0][0]))
        self.draw = self._random.random()
        self.overflowed = math.isnan(sampled[1][0])
        self._ended = self.overflowed or token in self._chat.ends or len(self.ids) >= self._limit

    def send(self) -> None:
        """Turn the last token into a chunk, and hand it to the reader."""
        if self.overflowed:
            self.row.fail(TraceError("the model's logits are not finite; try another dtype"))
        if self.row.closed:
            return
        logprob, *top = self._sampled[1]
        token, count = self.ids[-1], len(self.ids) - len(self.prompt)
        is_end = token in self._chat.ends
        text, stopped = self._reply.add(None if is_end else token, last=self._ended)
        wanted = self.row.request.top_logprobs
        if self.row.request.token_texts:
            chosen, *others = (
                {"token": self._chat.token_text(int(each)), "logprob": value}
                for each, value in zip(*self._sampled, strict=True)
            )
            self._entries.append(chosen | {"top_logprobs": others[:wanted]})
        finish = "stop" if is_end or stopped else "length" if self._ended else None
        chunk = Chunk(
            text=text,
            tokens=1,
            top_logprobs=[top[:wanted]] if wanted else None,
            logprobs=[logprob],
            prompt_tokens=len(self.prompt) if count == 1 else None,
            output_tokens=count,
            finish_reason=finish,
            payload={"logprobs": self._entries} if finish and self._entries else None,
        )
        self.row.put(chunk)
        if finish:
            self.row.closed = True


def controls(traces: Sequence[Trace]) -> torch.Tensor:
    """A row for each trace: its temperature, top-k, top-p and a uniform random number."""
    rows = [(t.settings.temperature, t.settings.top_k, t.settings.top_p, t.draw) for t in traces]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def top_count(traces: Sequence[Trace]) -> int:
    """How many top logprobs to take. Rounding up lets most steps use the same CUDA graph."""
    return max(20, *(trace.row.request.top_logprobs for trace in traces))


def sample_traces(logprobs: torch.Tensor, traces: Sequence[Trace], static: bool) -> torch.Tensor:
    """`sample` with the settings of `traces`."""
    return sample(logprobs, controls(traces).to(logprobs.device), top_count(traces), static)


def sample(logprobs: torch.Tensor, controls: torch.Tensor, top: int, static: bool) -> torch.Tensor:
    """Draw a token for each row, after temperature, then top-k, then top-p.

    Args:
        logprobs: The raw logprobs of each row.
        controls: The settings of each row, from `controls`.
        top: How many top logprobs to return.
        static: Sort the whole vocabulary, so that no shape depends on the data. That suits a GPU.
            Otherwise only the rows that need it are sorted, which suits a CPU.

    Returns:
        For each row, two lists: its token and then the top tokens; and their raw logprobs.
    """
    if static:
        likeliest, order = logprobs.sort(descending=True)
        tokens, _ = _draw(logprobs, controls, likeliest, order)
    else:
        likeliest, order = logprobs.topk(min(max(top, _CANDIDATES), logprobs.shape[1]))
        tokens, unsure = _draw(logprobs, controls, likeliest, order)
        if unsure.any():
            rows = logprobs[unsure]
            # NumPy's vectorized sort is several times faster than torch's.
            ranked = torch.from_numpy((-rows).cpu().numpy().argsort()).to(rows.device)
            tokens[unsure], _ = _draw(rows, controls[unsure], rows.gather(1, ranked), ranked)
    tokens = torch.cat([tokens, order[:, :top]], 1)
    return torch.stack([tokens.float(), logprobs.gather(1, tokens)], 1)


def _draw(
    logprobs: torch.Tensor, controls: torch.Tensor, likeliest: torch.Tensor, order: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, drawn among its `likeliest`, and whether those were too few to tell."""
    temperature, top_k, top_p, draw = torch.split(controls, 1, dim=1)
    vocabulary, count = logprobs.shape[1], likeliest.shape[1]
    best, scale = likeliest[:, :1], 1 / temperature.clamp(min=_GREEDY)
    totals = (likeliest - best).mul_(scale).exp_().cumsum(1)

    # Each filter keeps the start of the sorted tokens, so it only lowers the total to draw from.
    total = totals[:, -1:]
    if count < vocabulary:
        total = 1 / (logprobs * scale).softmax(1).gather(1, order[:, :1])
    kept = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()
    total = torch.where(kept <= count, totals.gather(1, kept.clamp(max=count) - 1), total)
    kept = torch.where(top_p < 1, kept.minimum(torch.searchsorted(totals, top_p * total) + 1), kept)
    total = torch.where(kept <= count, totals.gather(1, kept.clamp(max=count) - 1), total)
    rank = torch.searchsorted(totals, draw * total).minimum(kept - 1)
    tokens = order.gather(1, rank.clamp(max=count - 1))
    # Among tied tokens, a greedy row takes the first, as `generate` does.
    first = torch.where(likeliest == best, order, vocabulary).amin(1, keepdim=True)
    tokens = torch.where(temperature < _GREEDY, first.clamp(max=vocabulary - 1), tokens)
    filtered = (top_k > 0) | (top_p < 1)
    return tokens, ((rank >= count) | (filtered & (kept > count)))[:, 0]
