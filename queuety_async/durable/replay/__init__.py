"""Run a body against its record. Nothing in this package does I/O."""
