"""`queuety demo`: a guarded workflow that digests a folder, under a shared budget."""
