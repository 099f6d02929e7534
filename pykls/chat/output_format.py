"""All that a template tells of its model's answers: reasoning, calls, and the markup around."""

from dataclasses import dataclass
from functools import partial

import regex
from regex import Pattern

from pykls.chat import probes
from pykls.chat.call_syntax import CallSyntax, learn_syntax, pattern_of
from pykls.chat.common_syntaxes import HARMONY, HARMONY_MARKUP, common_syntaxes
from pykls.chat.formatter import Formatter
from pykls.chat.literals import SPACE
from pykls.chat.probes import CONTENT, KEY, REASONING, VALUE, Json, assistant, atoms
from pykls.guard.reasoning import Delimiters

_MOST_TRAILER_ATOMS = 12


@dataclass(frozen=True)
class OutputFormat:
    delimiters: tuple[Delimiters, ...]
    own_syntax: CallSyntax | None
    syntaxes: tuple[CallSyntax, ...]  # that first, and the common ones
    header: str  # before the content of an answer that does not reason
    leads: tuple[Pattern[str], ...]  # markup at the start of the content
    markup: tuple[Pattern[str], ...]  # and anywhere in it


def learn_format(formatter: Formatter, delimiters: tuple[Delimiters, ...]) -> OutputFormat:
    write = partial(_past_reasoning, formatter, delimiters)
    syntax = learn_syntax(write) if formatter.caps.tool_calls else None
    header, has_content, trailer = write(assistant(CONTENT)).partition(CONTENT)
    answers = [assistant(CONTENT, REASONING)]
    answers += [assistant(CONTENT, REASONING, [{KEY: VALUE}])] if syntax else []
    headers = [header] if has_content else []
    headers += [text.partition(CONTENT)[0] for text in map(write, answers) if CONTENT in text]
    headers += [each.way_out.partition(each.closing)[2].decode() for each in delimiters]
    is_harmony = "<|channel|>" in formatter.source
    headers = [each for each in dict.fromkeys(headers) if each.strip() and KEY not in each]
    headers.sort(key=len, reverse=True)

    leads = [
        SPACE + pattern_of(each) if probes.has_tag(each) else regex.escape(each) for each in headers
    ]
    # Some close a block that they never opened, to say that they will not reason.
    leads += [SPACE + regex.escape(each.closing.decode()) for each in delimiters]
    markup = [pattern_of(each) for each in headers if probes.is_tag(atoms(each.strip())[0])]
    markup += HARMONY_MARKUP if is_harmony else []
    if ending := _optional_steps(trailer):
        markup.append(rf"{ending}{SPACE}\Z")
    own = [syntax] if syntax else []
    return OutputFormat(
        delimiters,
        syntax,
        (*own, *[HARMONY] * is_harmony, *common_syntaxes()),
        header if has_content and header.strip() else "",
        tuple(map(regex.compile, leads)),
        tuple(map(regex.compile, markup)),
    )


def written(formatter: Formatter, answer: Json, tools: list[Json] | None = None) -> str:
    """What the template has for an answer, beyond its generation prompt."""
    options = {"tools": tools or "tool_calls" in answer}
    return probes.beyond(
        formatter.after_question(answer, **options), formatter.after_question(**options)
    )


def _past_reasoning(formatter: Formatter, delimiters: tuple[Delimiters, ...], answer: Json) -> str:
    text = written(formatter, answer)
    for each in delimiters:
        inside, found, rest = text.partition(each.closing.decode())
        if found and not inside.replace(each.opening.decode(), "").replace(REASONING, "").strip():
            return rest
    return "" if REASONING in text else text


def _optional_steps(trailer: str) -> str:
    """For any start of it, since the token that ends the answer may be anywhere within."""
    steps = [atom for atom in atoms(trailer) if not atom.isspace()][:_MOST_TRAILER_ATOMS]
    if not steps or not probes.is_tag(steps[0]):
        return ""
    first, *others = map(regex.escape, steps)
    return first + "".join(f"(?:{SPACE}{each}" for each in others) + ")?" * len(others)
