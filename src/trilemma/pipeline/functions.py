"""A function of the user's. A plain one runs on a thread, and an async one on the event loop."""

import inspect
from typing import Any

import msgspec

from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.threads import Guest
from trilemma.quality.functions import function_named


class Function:
    def __init__(self, name: str, place: str) -> None:
        self._function, self._guest = function_named(name, place, takes=1), Guest()

    async def __call__(self, request: dict[str, Any]) -> Any:
        request = msgspec.json.decode(msgspec.json.encode(request))  # its own, at a fraction of a deep copy's time
        try:
            if inspect.iscoroutinefunction(self._function):
                return await self._function(request)
            result = await self._guest.run(self._function, request)
            return await result if inspect.isawaitable(result) else result
        except SystemExit:
            raise StageError("it raised SystemExit") from None
