"""How the run of a durable function moves. Like every move, these are pure, and run no user code."""
