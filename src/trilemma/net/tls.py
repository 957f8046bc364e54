"""TLS on bytes in memory, so that the socket below is still read with its receive stamps."""

import contextlib
import ssl
from pathlib import Path

from trilemma.errors import InputError
from trilemma.net.route import NetError
from trilemma.records.record import Failure

_HOSTNAME_MISMATCHES = (62, 64)


def client_context(ca: str | None) -> ssl.SSLContext:
    """Always verifies. `ca` takes the place of the system's authorities."""
    try:
        folder = ca is not None and Path(ca).is_dir()
        context = ssl.create_default_context(capath=ca) if folder else ssl.create_default_context(cafile=ca)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"--ca: cannot use {ca}: {cause}; name a PEM file of trusted certificates") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


class TlsSession:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.established = False
        self.ended = False

    def shake_hands(self, data: bytes) -> bytes:
        """Gives the bytes to send next."""
        self._incoming.write(data)
        try:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.established = True
        except ssl.SSLCertVerificationError as error:
            mismatch = error.verify_code in _HOSTNAME_MISMATCHES
            fix = "use a host name that it lists" if mismatch else "name its authority's certificate with --ca"
            raise NetError(Failure.TLS, f"the certificate was refused: {error.verify_message}; {fix}") from None
        except ssl.SSLError as error:
            fix = "if the server speaks plain HTTP, use http://"
            raise NetError(Failure.TLS, f"the TLS handshake failed: {_reason(error)}; {fix}") from None
        return self._outgoing.read()

    def encrypt(self, data: bytes) -> bytes:
        self._tls.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while not self.ended and (self._incoming.pending or self._tls.pending()):
                part = self._tls.read(2**15)
                plain, self.ended = plain + part, not part
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        except ssl.SSLError as error:
            raise NetError(Failure.TLS, f"the TLS session broke: {_reason(error)}") from None
        return plain


def _reason(error: ssl.SSLError) -> str:
    return (error.reason or "unknown cause").lower().replace("_", " ")
