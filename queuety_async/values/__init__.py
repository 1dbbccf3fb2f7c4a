"""Check, encode and decode what users hand in: values, names, durations and sizes."""
