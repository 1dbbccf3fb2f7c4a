"""A mixed load on several workers, under kills, freezes, crashes and cuts, judged by its own journal."""
