"""Rules of the source's design that the linters do not check."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"


def module_name(file):
    return ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(file): ast.parse(file.read_text(encoding="utf-8")) for file in SOURCE.rglob("*.py")}


def imported_modules(tree):
    """Yields the modules that a module imports, also inside functions and for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_no_modules_import_each_other_in_a_cycle():
    imports = {name: set(imported_modules(tree)) for name, tree in MODULES.items()}
    imports["trilemma"].remove("trilemma.api")  # the package holds the version, and loads its API on first use
    order = list(graphlib.TopologicalSorter(imports).static_order())  # it raises an error that names any cycle
    assert order.index("trilemma.errors") < order.index("trilemma.cli.main")


def test_each_class_has_a_name_of_its_own():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_module_class_and_public_function_has_a_docstring():
    missing = []
    for name, tree in MODULES.items():
        if not ast.get_docstring(tree):
            missing.append(name)
        for node in tree.body:
            is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if is_definition and not node.name.startswith("_") and not ast.get_docstring(node):
                missing.append(f"{name}.{node.name}")
    assert missing == []


def string_lookups(tree):
    """Yields the mapping and the key wherever a value is read, or looked for, by a string literal."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(value=mapping, slice=ast.Constant(str(key)), ctx=ast.Load())
                | ast.Call(func=ast.Attribute(value=mapping, attr="get" | "pop"), args=[ast.Constant(str(key)), *_])
                | ast.Compare(left=ast.Constant(str(key)), ops=[ast.In() | ast.NotIn()], comparators=[mapping])
            ):
                yield ast.unparse(mapping), key


def test_no_setting_is_looked_up_by_string():
    example = ast.parse("a['x'], b.c.get('y', 0), 'z' in d, e[name]; f['written'] = 1")
    assert list(string_lookups(example)) == [("a", "x"), ("b.c", "y"), ("d", "z")]
    lookups = [(name, mapping, key) for name, tree in MODULES.items() for mapping, key in string_lookups(tree)]
    assert [(name, mapping, key) for name, mapping, key in lookups if mapping.endswith("settings")] == []
