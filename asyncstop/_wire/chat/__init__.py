"""OpenAI's chat completions format, and the legacy completions that share its events."""
