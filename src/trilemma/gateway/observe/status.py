"""Has the status page made by a process of its own, so that its statistics never hold up a token.

The two talk in frames, each after its length. A thread starts the process and moves the frames, which needs the
interpreter's lock only for moments, however large they are.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import msgspec

from trilemma.gateway.observe.live import Live, TenantNow
from trilemma.gateway.observe.pacing import in_slices
from trilemma.records.manifest import Manifest

_PATIENCE_S = 60.0
_NICENESS = 10
_LENGTH_BYTES = 8
_PART_BYTES = 2**18


class Snapshot(NamedTuple):
    """Each block of records comes with the time from which its `start_s` counts. `open_unix` are arrival times."""

    live: Live
    manifest: Manifest
    blocks: list[tuple[float, bytes]]
    open_unix: list[float]


class Pages(NamedTuple):
    """Each page is in parts, since a copy of the whole would take too long."""

    html: list[bytes]
    json: list[bytes]


class _Header(msgspec.Struct):
    """The first frame. One for each block follows it, and then the tenants in batches."""

    live: Live
    manifest: Manifest
    origins_unix: list[float]
    open_unix: list[float]


async def pages_of(snapshot: Snapshot, tenants: Iterable[tuple[str, TenantNow]]) -> Pages | None:
    """Makes the pages, with these tenants in the snapshot's state. None if the process fails or takes too long."""
    header = _Header(snapshot.live, snapshot.manifest, [origin for origin, _ in snapshot.blocks], snapshot.open_unix)
    frames = [msgspec.msgpack.encode(header), *(lines for _, lines in snapshot.blocks)]
    frames += [msgspec.msgpack.encode(dict(batch)) async for batch in in_slices(tenants)]
    process = await asyncio.to_thread(_start)
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return await asyncio.to_thread(_exchange, process, frames)
    except (TimeoutError, OSError):
        return None
    finally:
        process.kill()


def read_snapshot(source: IO[bytes]) -> Snapshot:
    frames = _frames_in(source)
    header = msgspec.msgpack.decode(next(frames), type=_Header)
    blocks = [(origin_unix, next(frames)) for origin_unix in header.origins_unix]
    for frame in frames:
        header.live.tenants |= msgspec.msgpack.decode(frame, type=dict[str, TenantNow])
    return Snapshot(header.live, header.manifest, blocks, header.open_unix)


def write_pages(target: IO[bytes], html: bytes, json: bytes) -> None:
    """Writes each page's parts, and an empty frame after them."""
    for page in (html, json):
        parts = [page[start : start + _PART_BYTES] for start in range(0, len(page), _PART_BYTES)]
        _write_frames(target, [*parts, b""])


def _start() -> "subprocess.Popen[bytes]":
    """Unlike the event loop's own way, this does not copy the gateway's memory map."""
    command = (sys.executable, "-P", "-m", "trilemma.gateway.observe.scoreboard")
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    return process


def _exchange(process: "subprocess.Popen[bytes]", frames: Sequence[bytes]) -> Pages | None:
    assert process.stdin is not None
    assert process.stdout is not None
    with process:
        _write_frames(process.stdin, frames)
        process.stdin.close()
        parts = list(_frames_in(process.stdout))
    if process.returncode != 0:
        return None
    divide = parts.index(b"")
    return Pages(parts[:divide], parts[divide + 1 : -1])


def _write_frames(target: IO[bytes], frames: Iterable[bytes]) -> None:
    for frame in frames:
        target.write(len(frame).to_bytes(_LENGTH_BYTES))
        target.write(frame)


def _frames_in(source: IO[bytes]) -> Iterator[bytes]:
    while length := source.read(_LENGTH_BYTES):
        yield source.read(int.from_bytes(length))
