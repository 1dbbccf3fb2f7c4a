"""Durable functions: workflows that are ordinary asyncio code."""
