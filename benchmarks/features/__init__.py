"""Times Queuety alone: with its features on, as things grow, and one feature at a time."""
