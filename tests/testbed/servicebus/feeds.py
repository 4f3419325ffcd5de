"""The Atom feeds by which a namespace lists its entities."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

from testbed.host import LOOPBACK
from testbed.servicebus import tokens
from testbed.servicebus.namespace import Namespace
from testbed.servicebus.refusal import Refusal


@contextmanager
def serving(namespace: Namespace, names: Mapping[str, list[str]]) -> Iterator[str]:
    """Gives the URL. `names` has those under each path, such as `/$Resources/queues`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                tokens.verify(
                    self.headers["Authorization"], f"sb://{LOOPBACK}/", namespace.policies
                )
            except Refusal:
                self.send_error(401)
                return
            listed = names[unquote(urlsplit(self.path).path)]
            entries = "".join(f'<entry><title type="text">{it}</title></entry>' for it in listed)
            feed = f'<feed xmlns="http://www.w3.org/2005/Atom"><title>All</title>{entries}</feed>'
            self.send_response(200)
            self.end_headers()
            self.wfile.write(feed.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()
