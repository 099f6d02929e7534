"""The form of a receipt of any version. docs/receipts.md defines each field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import pydantic
from pydantic import BaseModel, Field, Strict

from pykls._checks import INT32_MAX
from pykls.backend.grammar_host import GrammarSource
from pykls.backend.limits import MAX_CONTEXT
from pykls.receipts.record import (
    SETTINGS,
    V1_PICKING,
    V1_SETTINGS,
    VERSION,
    Record,
    normalized,
    read_record,
)
from pykls.sampling.params import SamplingParams


def _or_infinite(value: Any, finite: pydantic.ValidatorFunctionWrapHandler) -> Any:
    return float(value) if value in ("inf", "-inf") else finite(value)


def _each_once(rows: list[Any]) -> list[Any]:
    if len({row[:-1] for row in rows}) < len(rows):
        raise ValueError("it names a token twice")
    return rows


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(max_length=MAX_CONTEXT, fail_fast=True)]
_Rows = Annotated[_List[Annotated[_Item, Strict(False)]], pydantic.AfterValidator(_each_once)]
_Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
_Positive = Annotated[_Count, Field(gt=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**32)]
_Number = Annotated[pydantic.FiniteFloat, pydantic.WrapValidator(_or_infinite)]
_Text = Annotated[str, Field(max_length=INT32_MAX)]  # with a limit, half a character is refused too
_Texts = Annotated[list[_Text], Field(max_length=1024, fail_fast=True)]
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_TYPES: dict[Any, Any] = {
    float: _Number,
    int: Annotated[int, Field(ge=-INT32_MAX, le=INT32_MAX)],
    Sequence[str]: Annotated[_Texts, pydantic.AfterValidator(tuple)],
}


class _Form(BaseModel, strict=True, extra="forbid"):
    """An unknown field is refused, since a reader would take it for checked."""


def _settings(required: Sequence[str]) -> Any:
    """All of `SamplingParams`. One that is newer than the receipt is missing there, and off."""
    hints, usual = get_type_hints(SamplingParams), vars(SamplingParams())
    settings: dict[str, Any] = {
        name: (_TYPES.get(hints[name], hints[name]), ... if name in required else usual[name])
        for name in SETTINGS
    }
    return pydantic.create_model("Settings", __base__=_Form, **settings)


class _Sampling(_settings(V1_SETTINGS)):  # type: ignore[misc]
    logit_bias: _Rows[tuple[_Count, _Number]]


class _Resampling(_settings(V1_PICKING)):  # type: ignore[misc]
    tokens: _Count
    seed: _Seed
    penalties: _Rows[tuple[_Count, _Count, Annotated[float, Field(gt=0, le=10_000)]]]


class _Grammar(_Form):
    text: _Text
    root: _Text


class Action(_Form):
    remedy: Annotated[str, Field(pattern="^[a-z_]{1,32}$")]
    keep: _Count
    erased: _List[_Count]
    inserted: _Count
    resampling: _Resampling | None


class Receipt(_Form):
    pykls_receipt: _Positive
    text: _Text
    ended_by: Literal["eos", "stop", "length", "guard", "caller"]
    prompt: _Text
    model: Annotated[str, Field(pattern="^[^\n]{0,255}$")]
    model_sha256: _Sha256
    arithmetic: _Positive
    n_ctx: _Positive
    filter_table: _Count | None
    seed: _Seed
    sampling: _Sampling
    grammar: _Grammar | None
    max_tokens: _Positive
    min_tokens: _Count
    stop: _Texts
    prompt_tokens: _List[_Count]
    tokens: _List[_Count]
    guard: Annotated[list[Action], Field(max_length=4096, fail_fast=True)]
    logits_sha256: _Sha256
    checksum: _Sha256

    @property
    def params(self) -> SamplingParams:
        settings: Record = dict(self.sampling) | {"logit_bias": dict(self.sampling.logit_bias)}
        grammar = GrammarSource(self.grammar.text, self.grammar.root) if self.grammar else None
        return SamplingParams(**settings, seed=self.seed, grammar=grammar).within(self.n_ctx)


def from_record(record: Record) -> Receipt:
    """Checks its form, and nothing that it claims."""
    if isinstance(version := record.get("pykls_receipt"), int | float) and version > VERSION:
        raise ValueError("it is from a newer pykls; upgrade to check it")
    try:
        return Receipt.model_validate(normalized(record))
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        cause = "this pykls knows no such field" if first["type"] == "extra_forbidden" else cause
        raise ValueError(f"{place!a:.60}: {cause}") from None


def load_receipt(path: Path) -> Record:
    """One whose form is right."""
    try:
        from_record(record := read_record(path))
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a receipt: {error}") from None
    return record
