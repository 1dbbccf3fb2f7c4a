"""The beginning of a user's value. One may be 64 MiB, which no reading should fetch whole."""


def excerpt(column: str, longest: int = 20_000) -> str:
    """The SQL that selects the beginning of a column's text."""
    text = f"{column}::text"
    return (
        f"CASE WHEN octet_length({text}) > {longest} AND substr({text}, {longest + 1}, 1) <> '' "
        f"THEN substr({text}, 1, {longest}) || '… (cut short)' ELSE {text} END AS {column}"
    )
