"""Counts the lines, constants and patterns of the guard and of the proxy's part in it.

    python -m tools.dev.guard_size [CHECKOUT]

A constant is a name in capitals that holds no pattern, or a field of the table of thresholds. A
pattern is a call of `re` or `regex` that takes one.
"""

import ast
import sys
from pathlib import Path

_PROXY_FILES = ("answer", "exchange", "retries", "watch")


def _constants(node: ast.AST) -> int:
    if isinstance(node, ast.ClassDef) and node.name == "GuardLimits":
        return sum(isinstance(each, ast.AnnAssign) for each in node.body)
    if not isinstance(node, ast.Module):
        return 0
    assignments = (each for each in node.body if isinstance(each, ast.Assign))
    plain = (each for each in assignments if not any(map(_is_pattern, ast.walk(each))))
    names = (name for each in plain for name in ast.walk(each.targets[0]))
    return sum(isinstance(name, ast.Name) and name.id.isupper() for name in names)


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
    print(f"constants: {sum(map(_constants, nodes))}; patterns: {sum(map(_is_pattern, nodes))}")


if __name__ == "__main__":
    main()
