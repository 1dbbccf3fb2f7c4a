"""Print a stream's chunks as they come."""

import json
from collections.abc import AsyncIterator
from typing import NoReturn

import msgspec
import typer

from queuety_async.cli.mistakes import printable
from queuety_async.jobs.streams import Chunk


async def follow(chunks: AsyncIterator[Chunk], *, as_json: bool) -> NoReturn:
    """Print a line for each chunk, and end the command with the stream."""
    async for chunk in chunks:
        if as_json:
            line = json.dumps(msgspec.to_builtins(chunk))
        else:
            line = chunk.data if isinstance(chunk.data, str) else json.dumps(chunk.data, ensure_ascii=False)
        print(printable(line), flush=True)
    raise typer.Exit
