"""Store and read checkpoints, progress and artifacts."""

from queuety_async.store.database import Session
from queuety_async.writes.batch import Attachment, Batch, BatchReply, FoundAttachment
from queuety_async.writes.writer import Request, Writer

READ_LARGE = "SELECT queuety.read_attachment($1, $2, $3)"


class _Store(Request[bool]):
    def __init__(self, attachment: Attachment) -> None:
        super().__init__()
        self._attachment = attachment

    def append_to(self, batch: Batch) -> tuple[int, int]:
        batch.attachments.append(self._attachment)
        return len(batch.attachments) - 1, len(self._attachment.value or "")

    def read(self, reply: BatchReply, position: int) -> bool:
        return reply.attached[position]


class _Lookup(Request[FoundAttachment]):
    def __init__(self, wanted: Attachment) -> None:
        super().__init__()
        self._wanted = wanted

    def append_to(self, batch: Batch) -> tuple[int, int]:
        batch.lookups.append(self._wanted)
        return len(batch.lookups) - 1, 0

    def read(self, reply: BatchReply, position: int) -> FoundAttachment:
        return reply.found[position]


async def store_attachment(session: Session, attachment: Attachment) -> bool:
    """False if its claim is gone, and nothing was stored."""
    session.part(Writer).submit(request := _Store(attachment))
    return await request.answer


async def read_attachment(session: Session, wanted: Attachment) -> str | None:
    session.part(Writer).submit(request := _Lookup(wanted))
    found = await request.answer
    if found.value is None and found.is_stored:
        for (value,) in await session.dedicated.fetch(READ_LARGE, wanted.owner_id, wanted.kind, wanted.name):
            return str(value)
    return found.value
