"""Which model to use, as plain data."""

import msgspec

from asyncstop import backends
from asyncstop.backends import Embedded, Limits
from asyncstop.backends.mock import MockModel


class Endpoint(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A server, the embedded model or the mock. It holds no key: that is ``OPENAI_API_KEY``.

    Attributes:
        base_url: An OpenAI-compatible server. Without it, the embedded model is used.
        model: The server's name for the model, or the embedded one's Hub name or folder.
        revision: The embedded model's branch, tag or commit.
        device: The embedded model's device.
        mock: Use `MockModel`, for a dry run.
    """

    base_url: str | None = None
    model: str | None = None
    revision: str | None = None
    device: str | None = None
    mock: bool = False

    def __post_init__(self) -> None:
        if self.mock and (self.base_url or self.model):
            raise ValueError("the mock model takes no base URL or model name")
        if self.base_url is not None and not self.model:
            raise ValueError("a base URL needs the name of one of that server's models")

    def __repr__(self) -> str:
        return f"Endpoint(model={self.model!r}, ...)"  # A URL may hold a password.

    def open(
        self, limits: Limits | None = None
    ) -> "backends.OpenAICompatible | Embedded | MockModel":
        """The backend, for use in ``async with``. `limits` apply to a server."""
        if self.mock:
            return MockModel()
        if self.base_url is not None and self.model:
            return backends.OpenAICompatible(self.base_url, model=self.model, limits=limits)
        named = [self.model] if self.model else []
        return Embedded(*named, revision=self.revision, device=self.device)
