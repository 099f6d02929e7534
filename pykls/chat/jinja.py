"""Jinja, as forgiving as llama.cpp's own, for which published templates are written."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import ChainableUndefined, TemplateError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

MAX_SECONDS = 10
_DEADLINE = "pykls deadline"  # no template can spell this name

Render = Callable[[Mapping[str, Any]], str]


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Missing(ChainableUndefined):
    """Beside a string, it is an empty one."""

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


class _Sandbox(SandboxedEnvironment):
    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *args, **kwargs)


def _check_time(context: Context) -> None:
    if time.monotonic() > context[_DEADLINE]:
        raise TemplateError(f"it took more than {MAX_SECONDS} seconds")


@pass_context
def _looped(context: Context, items: Iterable[Any] | None) -> Iterable[Any]:
    _check_time(context)
    return () if items is None else items


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **how: Any) -> str:
    def plain(other: Any) -> Any:
        return None if isinstance(other, _Missing) else list(other)  # such as `map` gives

    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=plain, **how)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def compiled(source: str, origin: str) -> Render:
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=_Missing,
        extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
    )
    # Jinja's own `safe` would escape, as for HTML, whatever is added to its result.
    environment.filters |= {"tojson": _to_json, "safe": str, "looped": _looped}
    environment.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    try:
        tree = environment.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "looped", [], [], None, None, lineno=loop.lineno)
        template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise ValueError(f"the chat template {origin} is not valid: {error}") from None

    def render(variables: Mapping[str, Any]) -> str:
        try:
            return template.render({**variables, _DEADLINE: time.monotonic() + MAX_SECONDS})
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template failed: {error}") from None

    return render
