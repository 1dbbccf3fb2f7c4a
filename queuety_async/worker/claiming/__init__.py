"""Ask for jobs: the part of an exchange that claims."""
