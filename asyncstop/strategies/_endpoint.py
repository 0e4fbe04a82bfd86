"""Which model to use, as plain data."""

import msgspec

from asyncstop import backends
from asyncstop._wire.api import ApiName
from asyncstop.backends import Embedded, Limits
from asyncstop.backends.mock import MockModel


class Endpoint(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A server, the embedded model or the mock. It holds no key, only where to find one.

    Attributes:
        base_url: An OpenAI-compatible server. Without it, the embedded model is used.
        model: The server's name for the model, or the embedded one's Hub name or folder.
        api_key_env: The environment variable that holds the server's key. Without it,
            ``OPENAI_API_KEY`` is sent to OpenAI and to the server in ``OPENAI_BASE_URL`` only.
        api: The format that the server speaks: ``chat`` (the default), ``responses`` or
            ``messages``.
        revision: The embedded model's branch, tag or commit.
        device: The embedded model's device.
        mock: Use `MockModel`, for a dry run.
    """

    base_url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    api: ApiName | None = None
    revision: str | None = None
    device: str | None = None
    mock: bool = False

    def __post_init__(self) -> None:
        if self.mock and (self.base_url or self.model):
            raise ValueError("the mock model takes no base URL or model name")
        if self.base_url is not None and not self.model:
            raise ValueError("a base URL needs the name of one of that server's models")
        if self.base_url is None and (self.api or self.api_key_env):
            raise ValueError("api and api_key_env apply to a server, so they need a base URL")

    def __repr__(self) -> str:
        return f"Endpoint(model={self.model!r}, ...)"  # A URL may hold a password.

    def open(
        self, limits: Limits | None = None
    ) -> "backends.OpenAICompatible | Embedded | MockModel":
        """The backend, for use in ``async with``. `limits` apply to a server."""
        if self.mock:
            return MockModel()
        if self.base_url is not None and self.model:
            return backends.OpenAICompatible(
                self.base_url,
                model=self.model,
                api_key_env=self.api_key_env,
                api=self.api or "chat",
                limits=limits,
            )
        named = [self.model] if self.model else []
        return Embedded(*named, revision=self.revision, device=self.device)
