"""Credentials for Vertex AI and Bedrock, from their providers' own libraries.

Both libraries would by default ask a cloud's metadata address for credentials. That is a host which the user did not
name, so here they read only the environment and the user's files, unless those name it as their source.
"""

import contextlib
import json
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from trilemma.errors import InputError, TrilemmaError, UnreachableError, needs_extra
from trilemma.load.messages import Keys
from trilemma.net.url import Url
from trilemma.text import quote

_RENEW_EVERY_S = 20.0
_TOKEN_TIMEOUT_S = 20
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_METADATA_PROVIDERS = ("iam-role", "container-role")


class RenewedKeys:
    """Gives the keys as they stand, and never waits: they are renewed on a thread, well before they expire."""

    def __init__(self, get: Callable[[], Keys], clock: Callable[[], float] = monotonic) -> None:
        self._get, self._clock = get, clock
        self._keys, self._asked_at = get(), clock()
        self.renewal = threading.Thread()

    def __call__(self) -> Keys:
        if self._clock() - self._asked_at > _RENEW_EVERY_S and not self.renewal.is_alive():
            self._asked_at, self.renewal = self._clock(), threading.Thread(target=self._renew, daemon=True)
            self.renewal.start()
        return self._keys

    def _renew(self) -> None:
        with contextlib.suppress(TrilemmaError):  # the old ones stand; once they expire, requests fail as `auth`
            self._keys = self._get()


def google_project() -> str | None:
    if project := os.environ.get("GOOGLE_CLOUD_PROJECT"):
        return project
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stored = json.loads(_google_file().read_bytes())
        return str(stored.get("project_id") or stored.get("quota_project_id") or "") or None
    return None


def _google_file() -> Path:
    usual = Path(os.environ["APPDATA"], "gcloud") if "APPDATA" in os.environ else Path.home() / ".config/gcloud"
    of_gcloud = Path(os.environ.get("CLOUDSDK_CONFIG", usual), "application_default_credentials.json")
    return Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or of_gcloud)


def google_keys() -> Callable[[], Keys]:
    with needs_extra("vertex", "Vertex AI"):
        import google.auth
        from google.auth.transport.requests import Request
    if not _google_file().is_file():  # with a file, the library looks no further
        raise InputError(
            f"Vertex AI needs credentials, and {_google_file()} is not a file. Run `gcloud auth application-default "
            "login`, set GOOGLE_APPLICATION_CREDENTIALS, or put an access token in TRILEMMA_API_KEY"
        )
    try:
        credentials: Any = google.auth.default(_SCOPES)[0]
    except Exception as error:  # a damaged file raises several kinds
        raise InputError(f"cannot use the credentials in {_google_file()}: {quote(str(error))}") from None
    send: Any = Request()

    def get() -> Keys:
        try:
            if not credentials.valid:
                credentials.refresh(lambda *args, **more: send(*args, **more | {"timeout": _TOKEN_TIMEOUT_S}))
        except google.auth.exceptions.GoogleAuthError as error:
            raise UnreachableError(f"Google gave no access token: {quote(str(error))}") from None
        project = credentials.quota_project_id
        return Keys(
            headers={"authorization": f"Bearer {credentials.token}"}
            | ({"x-goog-user-project": project} if project else {})
        )

    return get


def aws_keys(url: Url) -> Callable[[], Keys]:
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session()
        resolver = session.get_component("credential_provider")
        for name in _METADATA_PROVIDERS:
            resolver.remove(name)
        in_host = re.search(r"bedrock-runtime(?:-fips)?\.([\w-]+)\.", url.host)
        region = in_host[1] if in_host else os.environ.get("AWS_REGION") or session.get_config_variable("region")
        credentials = session.get_credentials()
    except BotoCoreError as error:
        raise InputError(f"cannot read the AWS credentials: {quote(str(error))}") from None
    if credentials is None:
        raise InputError(
            "Bedrock needs credentials: set AWS_PROFILE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_BEARER_TOKEN_BEDROCK. A machine's own role is not looked up; `aws configure export-credentials` "
            "prints it"
        )
    if not region:
        raise InputError("Bedrock needs a region to sign for, and the URL names none; set AWS_REGION")

    def get() -> Keys:
        try:
            now = credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise UnreachableError(f"AWS gave no credentials: {quote(str(error))}") from None
        return Keys(aws_key_id=now.access_key, aws_secret=now.secret_key, aws_token=now.token, aws_region=region)

    return get
