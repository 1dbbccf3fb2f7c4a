"""A model provider on loopback that enforces its own limits and keeps its own bill."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, suppress

AT_ONCE = 20
WINDOW = 5.0
REQUESTS = 400
TOKENS = 25_000
PRICES = {"small": 1, "large": 3}


class Provider:
    def __init__(self):
        self.port = None
        self.served = []
        self.refused = []
        self.open_calls = []

    def find_refusal(self, call):
        in_window = [earlier for earlier in self.served if earlier["at"] > call["at"] - WINDOW]
        others_of_tenant = sum(other["tenant"] == call["tenant"] for other in self.open_calls)
        limits = {
            "calls at once": len(self.open_calls) >= AT_ONCE,
            "the tenant's calls at once": others_of_tenant >= 3,
            "requests": len(in_window) >= REQUESTS,
            "tokens": sum(earlier["tokens"] for earlier in in_window) + call["tokens"] > TOKENS,
        }
        return next((name for name, is_passed in limits.items() if is_passed), None)

    async def serve(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            call = json.loads(await reader.readuntil(b"\n")) | {"at": time.monotonic()}
            if (refusal := self.find_refusal(call)) is not None:
                self.refused.append((refusal, call))
            else:
                call["price"] = call["tokens"] * PRICES[call["model"]]
                self.served.append(call)
                self.open_calls.append(call)
                await asyncio.sleep(call["tokens"] / 1000)
                self.open_calls.remove(call)
                writer.write(b"%d\n" % call["tokens"])
        writer.close()


@asynccontextmanager
async def provider():
    running = Provider()
    async with await asyncio.start_server(running.serve, "127.0.0.1", 0) as server:
        running.port = server.sockets[0].getsockname()[1]
        yield running
