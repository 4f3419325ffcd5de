"""Requests as MC-MQSRM 3.1.7.2.4 assembles them."""

import itertools
import uuid
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

SOAP = "http://schemas.xmlsoap.org/soap/envelope/"
ROUTING = "http://schemas.xmlsoap.org/rp/"
SRMP = "http://schemas.xmlsoap.org/srmp/"
MSMQ = "msmq.namespace.xml"
BOUNDARY = "MSMQ - SOAP boundary, 40417"
MACHINE = str(uuid.uuid4())

_numbers = itertools.count(1)


def new_id() -> str:
    return f"uuid:{next(_numbers)}@{MACHINE}"


def new_stream() -> str:
    return f"uid:{MACHINE}\\{(1_700_000_000 << 32) + next(_numbers)}"


def tag(name: str, *content: object, understood: bool = False) -> str:
    marker = ' se:mustUnderstand="1"' if understood else ""
    return f"<{name}{marker}>{''.join(map(str, content))}</{name}>"


def in_stream(stream: str, current: int, previous: int = 0, receipts_to: str = "") -> str:
    return tag(
        "stream",
        tag("streamId", stream),
        tag("current", current),
        tag("previous", previous) if previous else "",
        tag("start", tag("sendReceiptsTo", escape(receipts_to))) if receipts_to else "",
        understood=True,
    )


@dataclass(frozen=True)
class Request:
    """`services`, `header`, `path` and `msmq` are more XML for the elements of those names."""

    to: str
    body: bytes | None = None
    extension: bytes | None = None
    label: str = ""
    id: str = field(default_factory=new_id)
    message_class: int = 0
    priority: int = 3
    path: str = ""
    services: str = "<durable/>"
    header: str = ""
    msmq: str = ""

    def envelope(self) -> str:
        routing = [tag("action", "MSMQ:", escape(self.label)), tag("to", escape(self.to))]
        times = [tag("expiresAt", "20380119T031407"), tag("sentAt", "20240229T235958")]
        own = [tag("Class", self.message_class), tag("Priority", self.priority), self.msmq]
        own += [tag("BodyType", 0), tag("SourceQmGuid", MACHINE), tag("TTrq", "20380119T031407")]
        header = tag(
            "se:Header",
            f'<path xmlns="{ROUTING}" se:mustUnderstand="1">',
            *routing,
            f"{tag('id', self.id)}{self.path}</path>",
            tag("properties", *times, understood=True),
            tag("services", self.services, understood=True) if self.services else "",
            self.header,
            f'<Msmq xmlns="{MSMQ}">{"".join(own)}</Msmq>',
        )
        root = f'<se:Envelope xmlns:se="{SOAP}" xmlns="{SRMP}">'
        return f"{root}{header}<se:Body></se:Body></se:Envelope>"

    def wire(self, envelope: str | None = None) -> tuple[str, bytes]:
        """The content type and the bytes, with its own envelope or this one."""
        xml = (envelope or self.envelope()).encode()
        if self.body is None:
            return "text/xml", xml
        parts = [_part(xml, "text/xml; charset=UTF-8"), _part(self.body, name="body")]
        parts += [_part(self.extension, name="extension")] if self.extension else []
        content_type = f'multipart/related; boundary="{BOUNDARY}"; type=text/xml'
        return content_type, b"".join(parts) + f"--{BOUNDARY}--\r\n".encode()


def _part(content: bytes, kind: str = "application/octet-stream", name: str = "") -> bytes:
    lines = [f"--{BOUNDARY}", f"Content-Type: {kind}", f"Content-Length: {len(content)}"]
    lines += [f"Content-Id: {name}@{MACHINE}"] if name else []
    return "\r\n".join([*lines, "", ""]).encode() + content
