"""An HTTP client for the OpenAI and Anthropic SDKs that takes a permit for every request."""

from queuety_async.integrations.extras import extra

with extra("llm"):
    from queuety_async.integrations.llm.client import metered_client
    from queuety_async.integrations.llm.prices import Price

__all__ = ["Price", "metered_client"]
