"""The plugins stage: those that routing picked run side by side, each with its own deadline."""

from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from trilemma.pipeline.context import Screen
from trilemma.pipeline.functions import Function
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.plugins.results import bounded, findings_in
from trilemma.pipeline.settings import Plugin, Settings
from trilemma.pipeline.steps import Step, in_turn, spanned, together
from trilemma.pipeline.turn import Finding, Turn
from trilemma.policy.ladder import Relief

if TYPE_CHECKING:
    from trilemma.pipeline.retrieval.stage import Retrieval

_NEAR_THE_CUT = 1000  # characters: the rules must see all of a number that the limit would cut in two


class Source(Protocol):
    async def consult(self, turn: Turn) -> list[Finding]: ...

    async def run(self) -> None:
        """What it must do for as long as the assistant serves. It cleans up when it is cancelled."""


class Plugins:
    def __init__(self, settings: Settings, screen: Screen) -> None:
        self._plugins, self._screen, self._is_serial = settings.plugins, screen, settings.is_serial
        self.indexes: list[Retrieval] = []
        self.sources = {own.name: self._source_of(own) for own in settings.plugins}

    async def run(self, turn: Turn) -> None:
        picked = [own for own in self._plugins if own.name in turn.plugins]
        if Relief.NO_TOOLS in turn.reliefs and (dropped := [o for o in picked if not (o.retrieval or o.is_needed)]):
            turn.degrade(Relief.NO_TOOLS)
            picked = [own for own in picked if own not in dropped]
        if picked:
            with spanned(turn, "plugins"):
                steps = (Step(own.name, partial(self._consult, own), own) for own in picked)
                await (in_turn if self._is_serial else together)(step.run(turn) for step in steps)
        turn.findings = {own.name: turn.findings[own.name] for own in picked if own.name in turn.findings}
        turn.missing = sorted(turn.plugins - turn.findings.keys())

    def live_findings(self, turn: Turn) -> dict[str, list[Finding]]:
        """Of the plugins whose results may differ from one call to the next."""
        names = (own.name for own in self._plugins if own.name in turn.plugins and not own.is_cacheable)
        return {name: turn.findings.get(name, []) for name in names}

    async def _consult(self, plugin: Plugin, turn: Turn) -> None:
        if turn.is_sensitive and not plugin.is_trusted:
            raise StageError("the request is sensitive, and this plugin is not trusted")
        found = bounded(await self.sources[plugin.name].consult(turn), plugin.max_tokens + _NEAR_THE_CUT // 4)
        given = [text or "" for own in found for text in (own.text, own.title, own.url, own.source)]
        texts = await self._screen(turn, given)
        clean = [_cleaned(own, *texts[4 * at : 4 * at + 4]) for at, own in enumerate(found)]
        turn.findings[plugin.name] = bounded(clean if plugin.is_redacted else found, plugin.max_tokens)

    def _source_of(self, plugin: Plugin) -> Source:
        if plugin.retrieval:
            from trilemma.pipeline.retrieval.stage import Retrieval

            self.indexes.append(Retrieval(plugin.name, plugin.retrieval))
            return self.indexes[-1]
        if plugin.mcp:
            from trilemma.pipeline.plugins.mcp import Tool

            return Tool(plugin, plugin.mcp)
        return _Called(plugin)


def _cleaned(finding: Finding, text: str, title: str, url: str, source: str) -> Finding:
    """An address with something redacted leads nowhere."""
    return Finding(finding.plugin, text, title, url if url == finding.url else None, source or None)


class _Called:
    """A function or an HTTP service. Both get the same description of the request."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._service = plugin, None
        if plugin.service:
            from trilemma.pipeline.services import Service

            self._service = Service(plugin.service)
        self._call: Any = (
            self._service.post if self._service else Function(plugin.function or "", f"plugins.{plugin.name}.function")
        )

    async def consult(self, turn: Turn) -> list[Finding]:
        return findings_in(await self._call(turn.described(trusted=self._plugin.is_trusted)), self._plugin.name)

    async def run(self) -> None:
        if self._service:
            await self._service.stay_open()
