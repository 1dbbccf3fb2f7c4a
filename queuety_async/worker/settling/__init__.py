"""Store how attempts ended: the part of an exchange that settles."""
