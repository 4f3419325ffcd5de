"""Reads a request, and holds it to every MUST of MC-MQSRM 2.2."""

import base64
import re
from dataclasses import dataclass
from email.message import Message as Headers
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from testbed.srmp.writing import MSMQ, ROUTING, SOAP, SRMP

GUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
TIME = r"(?:19[7-9]\d|20[0-3]\d)\d{4}T\d{6}"
URL = r"https?://[^/\s]+/(?i:msmq)/\S+"
NUMBER = r"\d{1,10}"
ID = rf"uuid:{NUMBER}@{GUID}"
STREAM = rf"uid:{GUID}\\\d{{1,20}}"
MAX_BYTES = 4 << 20

#: For each element, its children in order; `?` marks those that may be absent.
CHILDREN = {
    "Envelope": "Header Body",
    "Header": "path properties services? stream? deliveryReceipt? commitmentReceipt? "
    "streamReceipt? Msmq",
    "path": "action to id rev?",
    "rev": "via",
    "properties": "expiresAt sentAt?",
    "services": "durable? deliveryReceiptRequest?",
    "deliveryReceiptRequest": "sendTo",
    "stream": "streamId current previous? start?",
    "start": "sendReceiptsTo",
    "deliveryReceipt": "receivedAt id",
    "commitmentReceipt": "decidedAt decision id",
    "streamReceipt": "streamId lastOrdinal",
    "Msmq": "Class Priority Correlation? App? BodyType Eod? SourceQmGuid TTrq",
    "Eod": "First? Last?",
}
#: What each other element may hold. One that is in neither table is empty.
TEXTS = {
    **dict.fromkeys(["expiresAt", "sentAt", "receivedAt", "decidedAt", "TTrq"], TIME),
    **dict.fromkeys(["current", "previous", "lastOrdinal", "Class", "App", "BodyType"], NUMBER),
    **dict.fromkeys(["to", "sendTo", "sendReceiptsTo"], URL),
    "action": "MSMQ:.{0,249}",
    "id": ID,
    "via": f"{URL}|MSMQ:.+",
    "streamId": STREAM,
    "decision": "positive|negative",
    "Priority": "[0-7]",
    "Correlation": "[A-Za-z0-9+/]{27}=",
    "SourceQmGuid": GUID,
}
NAMESPACES = {"Header": SOAP, "Body": SOAP, "path": ROUTING, "Msmq": MSMQ}
MUST_UNDERSTAND = {"path", "properties", "services", "stream"}


class MalformedError(Exception):
    pass


@dataclass
class Received:
    header: Element
    attachments: dict[str, bytes]

    def has(self, path: str) -> bool:
        return self.header.find(path) is not None

    def __getitem__(self, path: str) -> str:
        """The text at a path below the header, such as `Msmq/Class`; empty if there is none."""
        return self.header.findtext(path) or ""

    @property
    def body(self) -> bytes:
        return self.attachments.get("body", b"")

    @property
    def correlation(self) -> bytes:
        return base64.b64decode(self["Msmq/Correlation"])


def must(holds: object, rule: str) -> None:
    if not holds:
        raise MalformedError(rule)


def read(headers: Headers, body: bytes) -> Received:
    must(headers["SOAPAction"] == '"MSMQMessage"', "SOAPAction is MSMQMessage")
    must(len(body) <= MAX_BYTES, "a message is at most 4 MB")
    is_bare = headers.get_content_type() == "text/xml"
    xml, attachments = (body, {}) if is_bare else _parts(headers, body)
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise MalformedError(str(error)) from None
    must(root.tag == f"{{{SOAP}}}Envelope", "the root is a SOAP envelope")
    _check(root, SOAP)
    message = Received(root[0], attachments)
    is_receipt = any(message.has(f"{kind}Receipt") for kind in ("delivery", "commitment", "stream"))
    must(is_bare == is_receipt, "receipts, and only they, have no attachments")
    number, _, guid = message["path/id"].removeprefix("uuid:").partition("@")
    must(int(number) < 1 << 32, "the number of an id has 32 bits")
    must(guid == message["Msmq/SourceQmGuid"], "the id names the sending machine")
    if message.has("stream"):
        must(message.has("services/durable"), "a stream is durable")
        is_first = message["stream/current"] == "1"
        must(message.has("stream/start") == is_first, "only the first message starts a stream")
    return message


def _check(element: Element, namespace: str) -> None:
    """Checks it and its children, and takes the namespaces off their names."""
    name = element.tag.rpartition("}")[2]
    namespace = NAMESPACES.get(name, namespace)
    must(element.tag == f"{{{namespace}}}{name}", f"<{name}> is in {namespace}")
    element.tag = name
    marked = element.get(f"{{{SOAP}}}mustUnderstand") == "1"
    must(marked == (name in MUST_UNDERSTAND), f"<{name}> has the right mustUnderstand")
    must(re.fullmatch(TEXTS.get(name, ""), element.text or ""), f"<{name}> has the right text")
    for child in element:
        _check(child, SRMP if name == "Header" else namespace)
    wanted = CHILDREN.get(name, "").split()
    pattern = "".join(f"(?:{each[:-1]} )?" if "?" in each else f"{each} " for each in wanted)
    found = "".join(f"{child.tag} " for child in element)
    must(re.fullmatch(pattern, found), f"<{name}> has the children {wanted}")


def _parts(headers: Headers, body: bytes) -> tuple[bytes, dict[str, bytes]]:
    must(headers.get_content_type() == "multipart/related", "the body is multipart/related")
    delimiter = f"--{headers.get_boundary()}".encode()
    parts = []
    while body.rstrip() != delimiter + b"--":
        must(body.startswith(delimiter + b"\r\n"), "a boundary follows each part at once")
        head, _, body = body.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().split("\r\n")[1:])
        must("Content-Length" in fields, "each part gives its length")
        length = int(fields["Content-Length"])
        parts.append((fields, body[:length]))
        body = body[length:]
    must(parts and parts[0][0]["Content-Type"].startswith("text/xml"), "the envelope is first")
    for fields, _ in parts[1:]:
        must(re.fullmatch(f"(body|extension)@{GUID}", fields["Content-Id"]), "a part is named")
    return parts[0][1], {fields["Content-Id"].split("@")[0]: data for fields, data in parts[1:]}
