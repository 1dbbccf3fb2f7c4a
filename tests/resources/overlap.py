from itertools import accumulate


def peak(entries, weight=lambda _: 1):
    """The most weight that ran at once, among entries with `began` and `ended`."""
    changes = sorted(
        change
        for entry in entries
        for change in ((entry.began, weight(entry)), (entry.ended, -weight(entry)))
    )
    return max(accumulate(change for _, change in changes), default=0)
