"""Twins whose right answers can be worked out by hand, and a way to plan on them."""

from pathlib import Path

from tests.virtual import bare
from trilemma.twin.fitted import FittedTwin, HeldOut, HeldOutStage, SeenRange, write_twin

SAMPLES = Path(__file__).parent / "samples"
ONE_SLOT = bare(step_ms=1, max_sequences=1)  # a reply of 100 tokens takes 100 ms, so it serves 10 a second
STEADY = "--arrival constant --warmup 0 --input-tokens 200 --output-tokens 100"
_HELD_OUT_FIGURES = [
    f"{metric}.{statistic}" for metric in ("ttft", "tpot", "e2e") for statistic in ("mean", "p50", "p90", "p95", "p99")
]


def write_test_twin(engine, error=0.02, **fields):
    """Writes twin.json as if the engine had been fitted, with this held-out error in every figure."""
    stages = [
        HeldOutStage("made up", 200, 100, 4, dict.fromkeys(_HELD_OUT_FIGURES, error * sign)) for sign in (-1, 1) * 5
    ]
    seen = SeenRange(
        input_tokens=(50, 1000),
        output_tokens=(10, 300),
        sequences=64,
        kv_tokens=60_000,
        saturation=True,
        prefix_sharing=False,
    )
    held_out = HeldOut(speed=error, statistics={}, stages=stages)
    write_twin(Path("twin.json"), FittedTwin(engine=engine, seen=seen, held_out=held_out, **fields))


def write_unfitted_twin(engine):
    """Writes twin.json as a user would by hand, so that its error is unknown."""
    write_twin(Path("twin.json"), FittedTwin(engine=engine))


def write_trace(rows):
    """Writes trace.csv from rows of a time, input tokens and output tokens."""
    lines = [f"{time_s},{input_tokens},{output_tokens}\n" for time_s, input_tokens, output_tokens in rows]
    Path("trace.csv").write_text("time,input_tokens,output_tokens\n" + "".join(lines))


def run(cli, command, flags, config="", *words, engine=ONE_SLOT):
    """Runs a command on a twin of the engine, under a steady load. `words` are passed on without being split."""
    write_test_twin(engine)
    Path("trilemma.toml").write_text(config)
    return cli(f"{command} twin.json {STEADY} --json {flags}", *words)
