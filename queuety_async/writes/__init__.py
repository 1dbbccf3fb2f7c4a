"""The one statement, and one commit, that the writes of a process's handlers share."""
