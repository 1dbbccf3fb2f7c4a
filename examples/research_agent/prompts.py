"""What the model is told, and how its plan is read."""

import re


def plan(question: str, count: int) -> str:
    # A small model answers whatever question comes last, so the instruction does.
    return (
        f'Topic: "{question}"\n\n'
        f"Write a numbered list of {count} short questions about this topic. Do not answer them."
    )


def answer(question: str, notes: list[str]) -> str:
    listed = "\n\n".join(notes)
    return f"Notes:\n\n{listed}\n\nUsing only these notes, answer in a few sentences: {question}"


def questions_in(reply: str, *, first: str) -> list[str]:
    """Models number, quote, repeat and chat, and get cut off. Keep each whole question once."""
    found = {first.casefold(): first}
    for question in re.findall(r"[^\W\d_][^\n?]{8,200}\?", reply):
        found.setdefault(question.casefold(), question)
    return list(found.values())
