"""Answers on disk, so that a study can be resumed and widened."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tools.studies.common.contenders import GUARDS, RIVALS, Contenders, Row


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


def answer(
    contenders: Contenders,
    saved: Saved,
    methods: list[str],
    question: str,
    settings: dict[str, Any],
) -> None:
    key = (question, settings["temperature"])
    missing = [method for method in methods if not saved.get(method, *key)]
    for method in filter(RIVALS.__contains__, missing):
        saved.put(contenders.rival(method, question, settings), method, *key)
    if set(missing) - set(RIVALS) and not saved.get("stock", *key):
        saved.put(contenders.stock(question, settings), "stock", *key)
    for method in filter(GUARDS.__contains__, missing):
        row = contenders.guarded(method, question, settings, saved.get("stock", *key))
        saved.put(row, method, *key)
