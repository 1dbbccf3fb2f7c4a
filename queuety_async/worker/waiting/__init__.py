"""Handlers that wait for other work: lend it their slots, and notice a wait that can never end."""
