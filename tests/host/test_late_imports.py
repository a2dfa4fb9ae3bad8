"""A child that is forked during another thread's import can never finish it, so a fork must be able to wait for it."""

import ast
from pathlib import Path

import foxfire


def unguarded_imports(node, in_function=False):
    if isinstance(node, ast.With) and any(ast.unparse(item) == "importing()" for item in node.items):
        return
    if in_function and isinstance(node, ast.Import | ast.ImportFrom):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from unguarded_imports(child, in_function or isinstance(node, ast.FunctionDef))


def test_every_import_inside_a_function_makes_a_fork_wait():
    texts = {path: path.read_text(encoding="utf-8") for path in Path(foxfire.__file__).parent.rglob("*.py")}
    suspects = {path: text for path, text in texts.items() if "    import " in text or "    from " in text}
    assert suspects
    assert not [f"{path}:{line}" for path, text in suspects.items() for line in unguarded_imports(ast.parse(text))]
