"""A proxy that ends a lost client's streams, as the service does and its emulator does not.

The emulator throws on every cancelled call, and goes on handing messages to a dead stream.
It does stop for a stream that the client has ended, so the proxy ends them on its behalf.
"""

import asyncio
from typing import cast

from testbed.proxy import Proxy

PREFACE_BYTES, HEADER_BYTES = 24, 9
DATA, HEADERS = 0, 1
END_STREAM = 1


class _Requests:
    """Reads whole HTTP/2 frames, and keeps track of the streams that are open."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self._greeted = False
        self._open: set[bytes] = set()

    async def read(self, _: int) -> bytes:
        try:
            if not self._greeted:
                self._greeted = True
                return await self._reader.readexactly(PREFACE_BYTES)
            header = await self._reader.readexactly(HEADER_BYTES)
            payload = await self._reader.readexactly(int.from_bytes(header[:3]))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None
        kind, flags, stream = header[3], header[4], header[5:]
        if kind in (DATA, HEADERS) and flags & END_STREAM:
            self._open.discard(stream)
        elif kind == HEADERS:
            self._open.add(stream)
        return header + payload

    def endings(self) -> bytes:
        return b"".join(bytes([0, 0, 0, DATA, END_STREAM]) + each for each in sorted(self._open))


class GrpcProxy(Proxy):
    def __init__(self, upstream: str) -> None:
        self._requests: dict[asyncio.StreamWriter, _Requests] = {}
        super().__init__(upstream)

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, upward: bool
    ) -> None:
        if upward:
            self._requests[writer] = _Requests(reader)
            reader = cast(asyncio.StreamReader, self._requests[writer])
        await super()._pump(reader, writer, upward=upward)

    def _reset(self, writer: asyncio.StreamWriter) -> None:
        requests = self._requests.pop(writer, None)
        if requests and not writer.is_closing():
            writer.write(requests.endings())
            writer.close()
        super()._reset(writer)
