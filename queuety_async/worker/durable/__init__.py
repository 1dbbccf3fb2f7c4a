"""Run the bodies of durable functions, and their steps."""
