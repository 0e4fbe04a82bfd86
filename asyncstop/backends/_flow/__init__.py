"""Whether and when a request is sent: limits, retries and the cache."""
