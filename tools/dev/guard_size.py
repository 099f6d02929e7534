"""Counts the lines, constants and patterns of the guard and of the proxy's part in it.

    python -m tools.dev.guard_size [CHECKOUT]

A constant is a number other than 0, 1 and 2, wherever it stands. A pattern is a call of `re` or
`regex` that takes one.
"""

import ast
import sys
from pathlib import Path

_PROXY_FILES = ("answer", "exchange", "retries", "watch")


def _is_constant(node: ast.AST) -> bool:
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    return is_number and ast.unparse(node) not in ("0", "1", "2", "0.0", "1.0", "True", "False")


def _is_pattern(node: ast.AST) -> bool:
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return name.startswith(("re.", "regex.")) and name.count(".") == 1 and "escape" not in name


def main() -> None:
    package = Path(sys.argv[1] if sys.argv[1:] else ".") / "pykls"
    paths = [*package.glob("guard/*.py")]
    paths += [path for path in package.glob("server/proxy/*.py") if path.stem in _PROXY_FILES]
    sources = [path.read_text("utf-8") for path in paths]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    print(f"lines: {sum(len(source.splitlines()) for source in sources):,}")
    print(f"constants: {sum(map(_is_constant, nodes))}; patterns: {sum(map(_is_pattern, nodes))}")


if __name__ == "__main__":
    main()
