"""An HTTP/1.1 response as it is parsed, and its content encoding."""

import zlib

import httptools

from trilemma.net.route import NetError
from trilemma.records.record import Failure

LARGEST_HEAD = 256 * 1024
SERVER_TIMING = "server-timing"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Response:
    """Receives httptools' callbacks for one connection, response after response. The reader empties `parts`."""

    __slots__ = ("_head_size", "ended", "headers", "keep_alive", "on_body", "parser", "parts", "status")

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self.parser = httptools.HttpResponseParser(self)
        self.reset()

    def reset(self) -> None:
        self.parts.clear()
        self.headers: dict[str, str] = {}
        self.status = 0  # until the head is whole
        self.ended = self.keep_alive = False
        self._head_size = 0

    def on_message_begin(self) -> None:
        if self.ended:
            raise NetError(Failure.MALFORMED, "more bytes followed the reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Server-Timing may come in several lines, and of a stream it comes as a trailer."""
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
        if key == SERVER_TIMING:
            self.headers[key] = f"{self.headers[key]},{text}"[:LARGEST_HEAD] if key in self.headers else text
        elif not self.status:
            self.headers[key] = text

    def on_headers_complete(self) -> None:
        self.status, self.keep_alive = self.parser.get_status_code(), self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.ended = True
        else:  # an interim response, such as 103 Early Hints
            self.headers, self.status = {}, 0

    def release(self) -> None:
        """The parser and this object refer to each other, and the collector is kept from running."""
        del self.parser

    def count_overhead(self, size: int) -> None:
        """Bounds the bytes in a row that bring no body, be they headers or trailers."""
        self._head_size = 0 if self.parts else self._head_size + size
        if self._head_size > LARGEST_HEAD:
            raise NetError(Failure.TOO_LARGE, f"the reply's headers passed the limit of {LARGEST_HEAD // 1024} KiB")

    @property
    def is_chunked(self) -> bool:
        return "chunked" in self.headers.get("transfer-encoding", "").lower()

    @property
    def ends_by_closing(self) -> bool:
        return self.status > 0 and not self.is_chunked and "content-length" not in self.headers


class Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    @classmethod
    def for_response(cls, response: Response) -> "Inflater | None":
        encoding = response.headers.get("content-encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            return cls()
        if encoding in ("br", "zstd", "compress"):
            raise NetError(Failure.MALFORMED, f"the reply is encoded with {encoding}; only gzip and deflate are read")
        return None

    @property
    def finished(self) -> bool:
        return self._stream.eof

    def inflate(self, data: bytes, room: int) -> bytes:
        """Gives at most one byte more than `room`, so that a small body cannot fill the memory."""
        plain = b""
        try:
            while data and len(plain) <= room:
                if self._stream.eof:  # gzip allows several members in a row
                    self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                plain += self._stream.decompress(data, room + 1 - len(plain))
                data = self._stream.unused_data
        except zlib.error as error:
            raise NetError(Failure.MALFORMED, f"the reply's compression is damaged: {error}") from None
        return plain
