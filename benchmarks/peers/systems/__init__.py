"""One module a system, each in the shape of `benchmarks.peers.interface.System`."""
