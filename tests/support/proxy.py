"""A loopback proxy that breaks connections to PostgreSQL at chosen moments."""

import asyncio
import secrets
import struct
from contextlib import asynccontextmanager, suppress

ENCRYPTION_REQUESTS = (struct.pack("!ii", 8, 80877103), struct.pack("!ii", 8, 80877104))
CANCEL_CODE = struct.pack("!i", 80877102)
ASK_FOR_PASSWORD = b"R" + struct.pack("!ii", 8, 3)
QUERY, PARSE, BIND, READY = b"Q", b"P", b"B", b"Z"
RESULTS = (b"D", b"C", b"s")  # a row, a command's completion, a suspended portal


@asynccontextmanager
async def proxy(socket_path, database="postgres"):
    """A `Proxy` in front of a local server's socket. It runs on the caller's loop, so don't block that."""
    running = Proxy(socket_path)
    async with await asyncio.start_server(running.serve, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        running.dsn = f"postgresql://postgres:{running.password}@127.0.0.1:{port}/{database}?sslmode=disable"
        try:
            yield running
        finally:
            listener.close()
            await running.cut()


class Proxy:
    """Connect to `dsn`. Set `delay` to the seconds that each message takes, in each direction."""

    def __init__(self, socket_path):
        self.socket_path = socket_path
        # The socket trusts whoever reaches it, and any user of the machine can reach a port.
        self.password = secrets.token_hex(16)
        self.dsn = None
        self.delay = 0.0
        self.traps = []
        self._links = {}
        self._silent = False

    async def cut(self):
        """Close every connection, at both ends. New ones are taken as before."""
        tasks = list(self._links.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)

    def silence(self, marker=None):
        """Hold back all that connections carry, even their closing, and return how many they are.

        With a marker, such as b"LISTEN", only those that have already sent it; without, new ones too.
        """
        self._silent |= marker is None
        links = [link for link in self._links if marker is None or marker in link.sent]
        for link in links:
            link.audible.clear()
        return len(links)

    def resume(self):
        """End the silence, and deliver what was held back, as a mended network would."""
        self._silent = False
        for link in self._links:
            link.audible.set()

    def drop_reply(self, marker):
        """Let the next statement with `marker` in its text or arguments commit, and drop its connection.

        The client never sees the reply: the statement's own or, in a transaction, that of its COMMIT.
        Returns an event that is set at the drop.
        """
        dropped = asyncio.Event()
        self.traps.append((marker, dropped))
        return dropped

    async def serve(self, reader, writer):
        link = Link(self, reader, writer)
        if not self._silent:
            link.audible.set()
        self._links[link] = asyncio.current_task()
        try:
            with suppress(asyncio.CancelledError, asyncio.IncompleteReadError, OSError):
                await link.run()
        finally:
            del self._links[link]
            writer.transport.abort()


class Link:
    """One client's connection, read message by message."""

    def __init__(self, proxy, reader, writer):
        self.sent = bytearray()
        self.audible = asyncio.Event()
        self._proxy = proxy
        self._client_reader = reader
        self._client_writer = writer
        self._statements = {}
        self._dropped = None

    async def run(self):
        startup = await self._greet()
        if startup is None:
            return
        reader, writer = await asyncio.open_unix_connection(self._proxy.socket_path)
        try:
            writer.write(startup)
            async with asyncio.TaskGroup() as group:
                directions = [
                    group.create_task(self._carry(self._requests(), writer)),
                    group.create_task(self._carry(self._replies(reader), self._client_writer)),
                ]
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
                for direction in directions:
                    direction.cancel()
        finally:
            writer.transport.abort()

    async def _greet(self):
        """The client's first message for the server, or None if it doesn't know the password."""
        while True:
            startup = await read_message(self._client_reader, typed=False)
            await self.audible.wait()
            if startup not in ENCRYPTION_REQUESTS:
                break
            self._client_writer.write(b"N")
        if startup[4:8] == CANCEL_CODE:
            return startup
        self._client_writer.write(ASK_FOR_PASSWORD)
        answer = await read_message(self._client_reader)
        return startup if secrets.compare_digest(answer[5:-1], self._proxy.password.encode()) else None

    async def _requests(self):
        while True:
            message = await read_message(self._client_reader)
            self.sent += message
            kind, body = message[:1], message[5:]
            # A prepared statement's text is sent once, and it is run by name.
            if kind == PARSE:
                name, text, _ = body.split(b"\0", 2)
                self._statements[name] = text
            elif kind == BIND:
                _, name, arguments = body.split(b"\0", 2)
                self._spring_trap(self._statements.get(name, b"") + arguments)
            elif kind == QUERY:
                self._spring_trap(body)
            yield message

    def _spring_trap(self, statement):
        for trap in self._proxy.traps:
            if self._dropped is None and trap[0] in statement:
                self._proxy.traps.remove(trap)
                self._dropped = trap[1]

    async def _replies(self, reader):
        held = bytearray()
        while True:
            message = await read_message(reader)
            kind = message[:1]
            if self._dropped and kind == READY and message[5:] == b"I":  # idle, so it has committed
                self._dropped.set()
                return
            if self._dropped and kind != READY and (held or kind in RESULTS):
                held += message
            else:
                yield bytes(held) + message
                held.clear()

    async def _carry(self, messages, writer):
        """Deliver `messages` in order, each one `delay` after it came, until their sender closes."""
        clock = asyncio.get_running_loop().time
        under_way = asyncio.Queue()

        async def receive():
            with suppress(asyncio.IncompleteReadError, OSError):
                async for message in messages:
                    under_way.put_nowait((clock() + self._proxy.delay, message))
            under_way.put_nowait((clock() + self._proxy.delay, None))

        async with asyncio.TaskGroup() as group:
            group.create_task(receive())
            while True:
                due, message = await under_way.get()
                if due > clock():
                    await asyncio.sleep(due - clock())
                await self.audible.wait()
                if message is None:
                    break
                if not writer.is_closing():
                    writer.write(message)
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()


async def read_message(reader, *, typed=True):
    head = await reader.readexactly(5 if typed else 4)
    return head + await reader.readexactly(int.from_bytes(head[-4:]) - 4)
