"""Benchmarks. `scripts/bench --help` lists the options of the comparison with peers."""
