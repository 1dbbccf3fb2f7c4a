"""`app.permit`: the shared limits, for a single call in any process."""
