"""What every benchmark needs. Only `server` imports Queuety, so the rest also runs beside the peers."""
