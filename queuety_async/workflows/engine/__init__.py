"""Decide how a run moves. Nothing here does I/O."""
