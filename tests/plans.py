"""Deployments of a twin whose right answers can be worked out by hand."""

from pathlib import Path

from tests.test_predict import ONE_SLOT, twin

STEADY = "--arrival constant --warmup 0 --input-tokens 200 --output-tokens 100"


def run(cli, command, flags, config="", *more, engine=ONE_SLOT):
    """A replica serves 10 requests a second, one at a time."""
    twin(engine)
    Path("trilemma.toml").write_text(config)
    return cli(f"{command} twin.json {STEADY} --json {flags}", *more)
