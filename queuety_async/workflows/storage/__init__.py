"""Load runs, and commit their moves."""
