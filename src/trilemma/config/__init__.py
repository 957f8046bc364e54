"""Turns flags, TOML files and Python keywords into typed settings.

Each package declares its settings as frozen structs in its own `settings.py`. This package knows none of them.
`schema.py` shows how a setting is declared, `values.py` has the kinds of value, `loading.py` reads files and
keywords, and `template.py` writes a commented file. Flags and `--help` are made in `cli/parser.py`.
"""
