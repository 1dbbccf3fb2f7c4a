"""Whose work it is, what it may spend, and what it has spent."""
