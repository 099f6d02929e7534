"""A checkpoint's config.json, with errors that name the setting."""

from dataclasses import dataclass
from typing import Any

USE_UPSTREAM = "use llama.cpp's convert_hf_to_gguf.py"
FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class ModelConfig:
    values: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        """A null counts as absent."""
        value = self.values.get(name)
        return default if value is None else value

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise _invalid(name, "an object", value)
        return value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name) or default
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise _invalid(name, "a positive integer", value)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        return _positive(name, self.get(name, default))

    def numbers(self, name: str, count: int) -> list[float]:
        return [_positive(f"each of {name}", value) for value in self.listed(name, count)]

    def listed(self, name: str, count: int) -> list[Any]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count:
            raise _invalid(name, f"a list of {count} values", values)
        return values

    def require(self, usual: dict[str, Any]) -> None:
        """Refuse settings that llama.cpp would ignore, and so run another model than this one."""
        for name, value in usual.items():
            if self.get(name, value) != value:
                raise ValueError(f"config.json: llama.cpp cannot run {name} = {self.get(name)!r}")


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < FLOAT32_MAX:
        raise _invalid(name, "a positive number", value)
    return float(value)


def _invalid(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"config.json: {name} must be {expected}, got {value!r:.100}")
