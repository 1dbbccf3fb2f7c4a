"""Queuety beside tuned peers and bare SQL, on ten workloads."""
