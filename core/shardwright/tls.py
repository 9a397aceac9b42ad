"""Mutual TLS on links. Both ends must hold a certificate from their InferenceCluster's own authority."""

import ssl
from dataclasses import dataclass
from pathlib import Path

AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"


@dataclass(frozen=True)
class Credentials:
    folder: Path

    def context(self, server: bool) -> ssl.SSLContext:
        """Read for each link, so that new files need no restart. Raises OSError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # addresses change; a Hello names the member that is meant
        context.verify_mode = ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0
        context.load_verify_locations(self.folder / AUTHORITY)
        context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY)
        return context
