"""The `trilemma` command line. Each command is a `Command`: its flags, its help, and one thin function that runs it.

Start at `main.py`, which lists the commands. They are defined in `starting.py`, `measuring.py`, `results.py`,
`capacity.py` and `serving.py`. `command.py` turns words into typed values, `approval.py` decides whether a
trilemma.toml may be used, and `output.py` prints a result and writes its files.
"""
