"""Data on disk, and answers there, so that a study can be resumed and widened."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pykls._text import read_text

Row = dict[str, Any]


def read_lines(path: Path) -> list[Any]:
    """Of JSON Lines."""
    return [json.loads(line) for line in read_text(path).split("\n") if line.strip()]


class Saved:
    """Rows on disk, by all that they depend on. A line that a kill cut short is ignored."""

    def __init__(self, path: Path, *setup: object) -> None:
        self._path, self._setup = path, list(setup)
        lines = path.read_bytes().splitlines() if path.exists() else []
        self._rows: dict[str, Row] = {}
        for line in lines:
            with suppress(ValueError):
                key, row = json.loads(line)
                self._rows[json.dumps(key)] = row

    def get(self, *key: object) -> Row:
        return self._rows.get(json.dumps([*self._setup, *key]), {})

    def put(self, row: Row, *key: object) -> None:
        self._rows[json.dumps([*self._setup, *key])] = row
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([[*self._setup, *key], row]))
