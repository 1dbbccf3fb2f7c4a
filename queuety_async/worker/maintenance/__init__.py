"""What every worker does for the whole schema, such as taking back the jobs of dead workers."""
