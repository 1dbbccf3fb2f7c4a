"""What an operator can do. The command line and the dashboard both call these functions.

Each returns a `Result` that says what really happened, or raises one of Queuety's errors. An argument
named `seen` is the state that the operator was looking at. If that has changed, the operation is refused.
"""
