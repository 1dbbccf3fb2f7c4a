"""What a worker knows of its memory, and so which jobs it has room for."""
