"""Replays each input that the fuzzer found a fault with, and checks the valid inputs that it starts from."""

from pathlib import Path

import pytest

from tests.fuzzing import TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*/*"))


@pytest.mark.parametrize("file", FINDINGS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_finding_is_read_or_refused(file):
    TARGETS[file.parent.name].run(file.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzer_starts_from_inputs_that_are_not_refused(name):
    for data in TARGETS[name].valid_inputs():
        TARGETS[name].check(data)
