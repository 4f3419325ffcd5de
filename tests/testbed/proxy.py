"""A TCP proxy on loopback that breaks connections in the ways a network does.

Only the proxy's own thread touches its sockets, and each control returns once it is in force.
"""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable
from typing import Self
from urllib.parse import urlsplit

from testbed.host import LOOPBACK, free_port


class Proxy:
    def __init__(self, upstream: int | str, port: int | None = None) -> None:
        """Forward to `upstream`, a loopback port or a URL that names one."""
        self.upstream = upstream if isinstance(upstream, int) else urlsplit(upstream).port
        self.port = port or free_port()
        #: Totals since the start: connections accepted, and bytes passed on in each direction.
        self.connections = self.bytes_up = self.bytes_down = 0
        #: Sees what a client sends. If it says so, the connection is reset in place of the reply.
        self.loses_reply: Callable[[bytes], bool] = lambda _: False
        self._client_of: dict[asyncio.StreamWriter, asyncio.StreamWriter] = {}
        self._unanswered: set[asyncio.StreamWriter] = set()
        self._refusing = False
        self._writers: set[asyncio.StreamWriter] = set()
        self._requests_flow, self._replies_flow = asyncio.Event(), asyncio.Event()
        self._closing = asyncio.Event()
        listener = socket.create_server((LOOPBACK, self.port))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self._thread.start()
        self.thaw()

    def url(self, direct: str) -> str:
        """The URL `direct`, leading through this proxy."""
        return direct.replace(f":{self.upstream}", f":{self.port}", 1)

    def cut(self) -> None:
        """Reset every open connection. New ones are served."""
        self._call(self._reset_all)

    def refuse(self) -> None:
        """An outage: reset every connection, open or new, until `thaw`."""
        self._refusing = True
        self.cut()

    def freeze(self, *, requests: bool = True) -> None:
        """Pass nothing on but keep the sockets open; `requests=False` holds only the replies."""
        self._call(self._replies_flow.clear)
        if requests:
            self._call(self._requests_flow.clear)

    def thaw(self) -> None:
        """End a `freeze` or a `refuse`."""
        self._refusing = False
        self._call(self._requests_flow.set)
        self._call(self._replies_flow.set)

    def close(self) -> None:
        if self._thread.is_alive():
            self.refuse()
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, action: Callable[[], None]) -> None:
        async def call() -> None:
            action()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._connect, sock=listener)
            await self._closing.wait()
            server.close()
            self._reset_all()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    def _reset_all(self) -> None:
        for writer in list(self._writers):
            self._reset(writer)

    def _reset(self, writer: asyncio.StreamWriter) -> None:
        self._writers.discard(writer)
        if not writer.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            writer.transport.abort()

    async def _connect(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self.connections += 1
        ends = [client]
        self._writers.add(client)
        try:
            if self._refusing:
                raise ConnectionRefusedError
            replies, server = await asyncio.open_connection(LOOPBACK, self.upstream)
            ends.append(server)
            self._writers.add(server)
            self._client_of[server] = client
            await asyncio.gather(
                self._pump(requests, server, upward=True),
                self._pump(replies, client, upward=False),
            )
        except (OSError, asyncio.CancelledError):
            for end in ends:
                self._reset(end)
        for end in ends:
            self._writers.discard(end)
            self._client_of.pop(end, None)
            end.close()

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, upward: bool
    ) -> None:
        flow = self._requests_flow if upward else self._replies_flow
        while True:
            data = await reader.read(65536)
            await flow.wait()
            if writer.is_closing() or writer in self._unanswered:
                raise ConnectionResetError
            if upward and self.loses_reply(data):
                self._unanswered.add(self._client_of[writer])
            if not data:
                writer.write_eof()
                return
            writer.write(data)
            if upward:
                self.bytes_up += len(data)
            else:
                self.bytes_down += len(data)
            await writer.drain()
