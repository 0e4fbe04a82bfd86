"""What it takes to make a source behave as a backend's do, for other parts of the package."""

from asyncstop.backends._flow.retry import RETRIES, check_options, govern
from asyncstop.backends._transport.requests import describe_request

__all__ = ["RETRIES", "check_options", "describe_request", "govern"]
