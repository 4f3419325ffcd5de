"""A throw-away certificate authority for the TLS listeners."""

from dataclasses import dataclass
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from testbed.host import LOOPBACK


@dataclass(frozen=True)
class Certificates:
    """PEM files; the keys are PKCS#8, the one form that every server and client here reads."""

    ca: Path
    server_cert: Path
    server_key: Path
    client_cert: Path
    client_key: Path

    def server_bundle(self) -> Path:
        """The server's key and certificate in one file, as Java reads them."""
        bundle = self.ca.with_name("keystore.pem")
        bundle.write_text(self.server_key.read_text() + self.server_cert.read_text())
        return bundle

    def variables(self) -> dict[str, str]:
        return {
            "CA_FILE": str(self.ca),
            "CLIENT_CERT_FILE": str(self.client_cert),
            "CLIENT_KEY_FILE": str(self.client_key),
        }


def make_certificates(folder: Path) -> Certificates:
    """Make a new authority, and certificates for a client and for a server on loopback."""
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = _write(authority.issue_cert("localhost", LOOPBACK), folder / "server")
    client = _write(authority.issue_cert("client.test", common_name="forebay"), folder / "client")
    return Certificates(folder / "ca.pem", *server, *client)


def _write(leaf: trustme.LeafCert, stem: Path) -> tuple[Path, Path]:
    cert, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    leaf.cert_chain_pems[0].write_to_path(cert)
    key.write_bytes(
        serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    key.chmod(0o600)
    return cert, key
