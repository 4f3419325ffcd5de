"""Servers that speak just enough of Kafka, AMQP and Postgres to note a login, and refuse it."""

import ssl
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread

from testbed.certificates import Certificates
from testbed.host import LOOPBACK

Protocol = Callable[[BufferedIOBase, BufferedIOBase], str]
METADATA, SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 3, 17, 18, 36
UNSUPPORTED_VERSION, SASL_AUTHENTICATION_FAILED = 35, 58


def _text(text: bytes) -> bytes:
    return struct.pack("!h", len(text)) + text


def kafka(reader: BufferedIOBase, writer: BufferedIOBase) -> str:
    """Gives the client's first message of OAUTHBEARER."""
    while True:
        request = reader.read(*struct.unpack("!i", reader.read(4)))
        key, version, number, name_bytes = struct.unpack_from("!hhih", request)
        if key == API_VERSIONS:
            newest = {METADATA: 1, SASL_HANDSHAKE: 1, API_VERSIONS: 0, SASL_AUTHENTICATE: 0}
            reply = struct.pack("!hi", UNSUPPORTED_VERSION if version else 0, len(newest))
            reply += b"".join(struct.pack("!hhh", api, 0, it) for api, it in newest.items())
        elif key == SASL_HANDSHAKE:
            reply = struct.pack("!hi", 0, 1) + _text(b"OAUTHBEARER")
        else:
            reply = struct.pack("!h", SASL_AUTHENTICATION_FAILED) + _text(b"denied") + bytes(4)
        writer.write(struct.pack("!ii", len(reply) + 4, number) + reply)
        if key == SASL_AUTHENTICATE:
            return request[10 + name_bytes + 4 :].decode()


def amqp(reader: BufferedIOBase, writer: BufferedIOBase) -> str:
    """Offers two mechanisms of SASL, and gives the client's answer."""
    names = b"\x02\xa3\x09ANONYMOUS\x08EXTERNAL"
    offer = b"\x00\x53\x40\xc0" + bytes([len(names) + 3, 1, 0xE0, len(names)]) + names
    writer.write(reader.read(8) + struct.pack("!ibbh", len(offer) + 8, 2, 1, 0) + offer)
    return reader.read(struct.unpack("!i", reader.read(4))[0] - 4).decode("latin-1")


def postgres(reader: BufferedIOBase, writer: BufferedIOBase) -> str:
    """Gives the password, which it asks for in clear text as RDS does."""
    reader.read(struct.unpack("!i", reader.read(4))[0] - 4)
    writer.write(struct.pack("!cii", b"R", 8, 3))
    password = reader.read(struct.unpack("!ci", reader.read(5))[1] - 4)
    error = b"SFATAL\0C28P01\0MPAM authentication failed\0\0"
    writer.write(struct.pack("!ci", b"E", len(error) + 4) + error)
    return password.rstrip(b"\0").decode()


@contextmanager
def noting(protocol: Protocol, tls: Certificates | None = None) -> Iterator[tuple[int, list[str]]]:
    """Gives the port, and the list that each login goes to."""
    logins: list[str] = []

    class Handler(StreamRequestHandler):
        def handle(self) -> None:
            with suppress(OSError, struct.error):
                logins.append(protocol(self.rfile, self.wfile))

    with ThreadingTCPServer((LOOPBACK, 0), Handler) as server:
        server.daemon_threads = True
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.server_bundle())
            server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1], logins
        finally:
            server.shutdown()
