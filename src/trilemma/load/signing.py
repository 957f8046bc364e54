"""Credentials that expire. They are added to a request just before its clock starts."""

from collections.abc import Callable

from trilemma.load.messages import Keys
from trilemma.net.url import Url


def signer(keys: Keys, server: Url) -> Callable[[bytes], bytes]:
    if keys.aws_key_id is None:
        return lambda request: _with_headers(request, keys.headers)
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    auth = SigV4Auth(Credentials(keys.aws_key_id, keys.aws_secret, keys.aws_token), "bedrock", keys.aws_region)

    def sign(request: bytes) -> bytes:
        head, _, body = request.partition(b"\r\n\r\n")
        target = head.split(b" ", 2)[1].decode().removeprefix(server.origin)  # a proxy is sent the whole URL
        signed = AWSRequest("POST", server.origin + target, data=body)
        auth.add_auth(signed)
        return _with_headers(request, dict(signed.headers.items()))

    return sign


def _with_headers(request: bytes, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return request.replace(b"\r\n", b"\r\n" + lines.encode(), 1)
