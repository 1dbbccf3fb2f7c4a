"""What users call to define a workflow."""
