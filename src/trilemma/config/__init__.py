"""Turns flags, TOML files and Python keywords into typed settings.

Each package declares its settings as frozen structs in its own `settings.py`. This package knows none of them.
`schema.py` shows how a setting is declared, `values.py` has the kinds of value, and `loading.py` reads files and
keywords. Flags and `--help` are made in `cli/command.py`.
"""
