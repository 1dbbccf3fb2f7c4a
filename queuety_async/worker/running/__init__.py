"""Run claimed jobs."""
