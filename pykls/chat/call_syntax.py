"""How a model writes tool calls, learned from the calls that its template writes for us."""

from collections.abc import Callable
from dataclasses import dataclass

import regex
from regex import Pattern

from pykls.chat import probes
from pykls.chat.literals import SPACE
from pykls.chat.probes import (
    CONTENT,
    KEY,
    NAME,
    NUMBER,
    OTHER_KEY,
    OTHER_NAME,
    REASONING,
    VALUE,
    Json,
    assistant,
    atoms,
    between,
    shared_start,
)

NAME_PATTERN = r"(?P<name>[\w.:/-]{1,256}?)"
_KEY_PATTERN = r"[^\s<>/\"][^\n<>\"]{0,255}?"
_MOST_ATOMS = 24  # of what follows the calls
_LITERAL_START = regex.compile(r"""[{(]\s*["']?\Z""")
_ASSIGNMENT = regex.compile(r"""["']?\s*[:=]\s*(\S+)""")
_ID_MEMBER = regex.compile(rf',\s*"\w+"\s*:\s*"(?:{probes.ID}|{probes.OTHER_ID})"')

# Gives what the model itself would write of an answer.
Writer = Callable[[Json], str]


@dataclass(frozen=True)
class TaggedArguments:
    """Values that stand as they are between tags. Each pattern ends a value."""

    following: Pattern[str]  # with the next key
    last: Pattern[str]
    unclosed: Pattern[str]  # the next key on a line of its own, where the model forgot a tag
    string_hint: str | None  # the word by which the tags mark a string
    starts_on_a_line: bool
    has_cdata: bool


@dataclass(frozen=True)
class CallSyntax:
    """A head gives the name, and ends before a literal or after the first key."""

    first: tuple[Pattern[str], ...]  # heads at the start of an answer
    anywhere: tuple[Pattern[str], ...]
    following: Pattern[str] | None  # a head after the closers
    closers: tuple[str, ...]  # of a call
    tail: tuple[str, ...]  # after the last call's
    quote: str = ""
    tagged: TaggedArguments | None = None


def pattern_of(text: str) -> str:
    """For text of this shape, with any space, numbers, name and call id."""
    parts: list[str] = []
    for atom in atoms(text):
        if atom in (probes.ID, probes.OTHER_ID):  # models leave it out, with its tag
            parts[-1:] = [rf"(?:{''.join(parts[-1:])}{SPACE}[\w.:-]{{1,64}}+)?"]
        elif atom in (NAME, OTHER_NAME):
            parts.append(NAME_PATTERN)
        elif atom in (KEY, OTHER_KEY):
            parts.append(f"(?P<closed>{_KEY_PATTERN})")
        elif not atom.isspace():
            parts.append(r"\d{1,9}+" if atom.isdecimal() else regex.escape(atom))
    return SPACE.join(parts)


def learn_syntax(write: Writer) -> CallSyntax | None:
    arguments = {KEY: VALUE, OTHER_KEY: NUMBER}
    one, two = (_ID_MEMBER.sub("", write(assistant(calls=[arguments] * n))) for n in (1, 2))
    before, has_key, after_key = one.partition(KEY)
    to_value, has_value, after_value = after_key.partition(VALUE)
    if NAME not in before or not (has_key and has_value and str(NUMBER) in after_value):
        return None
    to_name, _, to_key = before.rpartition(NAME)
    tail = after_value.partition(str(NUMBER))[2]
    gap = two.partition(str(NUMBER))[2].partition(KEY)[0].rpartition(OTHER_NAME)[0]
    closers = shared_start(gap, two.rpartition(str(NUMBER))[2]) if gap else tail

    start, assignment = _LITERAL_START.search(to_key), _ASSIGNMENT.fullmatch(to_value)
    quote, tagged = "", None
    if start and assignment and after_value.startswith(assignment[1]):
        opening = rf"{pattern_of(to_key[: start.start()])}{SPACE}(?=\{start[0][0]})"
        quote = "" if assignment[1] in "\"'" else assignment[1]
        used = closers[: len(closers) - len(closers.lstrip()) + 1]  # the closing bracket
    else:
        opening, used, tagged = _tagged(write, to_key, to_value, after_value, closers)

    def head(text: str, lead: str = "") -> Pattern[str]:
        return regex.compile(f"{lead}{pattern_of(text + NAME)}{SPACE}{opening}")

    def up_to_name(message: Json, word: str = "") -> str | None:
        text = write(message)
        found = between(text, word, KEY) if word else text.partition(KEY)[0]
        return found.rpartition(NAME)[0] if found and NAME in found else None

    after_content = up_to_name(assistant(CONTENT, calls=[arguments]), CONTENT)
    firsts = [to_name, up_to_name(assistant("", REASONING, [arguments]))]
    starts = [each for each in dict.fromkeys(firsts) if each is not None]
    marked = [each for each in starts if probes.has_tag(each)]
    marked += [after_content] if after_content and after_content.strip() else []
    rest = two.rpartition(str(NUMBER))[2][len(closers) :] if gap else ""
    return CallSyntax(
        first=tuple(head(each, SPACE) for each in starts),
        anywhere=tuple(map(head, dict.fromkeys(each.strip() for each in marked))),
        following=head(gap[len(closers) :], SPACE) if gap else None,
        closers=_solid(closers[len(used) :]),
        tail=_solid(rest),
        quote=quote,
        tagged=tagged,
    )


def _solid(text: str) -> tuple[str, ...]:
    return tuple(atom for atom in atoms(text) if not atom.isspace())[:_MOST_ATOMS]


def _tagged(
    write: Writer, to_key: str, to_value: str, after_value: str, closers: str
) -> tuple[str, str, TaggedArguments]:
    """With the pattern from the name on, and the part of the closers that ends the last value."""
    separator, _, to_number = after_value.partition(str(NUMBER))[0].partition(OTHER_KEY)
    middle, hint = "", None
    for atom, other in zip(atoms(to_value), atoms(to_number), strict=False):
        hint = hint if atom == other else atom
        part = pattern_of(atom) if atom == other else r"(?P<hint>\w{1,16}+)"
        middle += part and SPACE + part
    key = f"(?P<key>{_KEY_PATTERN}){middle}"

    # The last value ends at the first tag that tells it from one with a key to follow.
    same = shared_start(closers.replace(OTHER_KEY, KEY), separator)
    same = closers[: len(same) + (len(OTHER_KEY) - len(KEY)) * same.count(KEY)]
    end = probes.through_first_tag(closers[len(same) :])
    after_name = write(assistant(calls=[{}])).rpartition(NAME)[2]
    no_key, found, _ = after_name.partition(end.strip() or closers.strip())
    empty = f"|{pattern_of(no_key + found)}" if found else ""
    line = r"\n?" if separator.startswith("\n") else ""
    # Models forget the value's closing tag, or the one after it.
    ends = [line + pattern_of(same + end)]
    if after := pattern_of("".join(_solid(closers[len(same + end) :])[:1])):
        ends += [
            f"{start}(?={SPACE}{after})"
            for start in (line + pattern_of(same), rf"\n{pattern_of(end)}")
        ]
    tagged = TaggedArguments(
        following=regex.compile(f"{line}{pattern_of(separator)}{SPACE}{key}"),
        last=regex.compile("|".join(ends)),
        unclosed=regex.compile(rf"\n{pattern_of(probes.beyond(separator, same))}{SPACE}{key}"),
        string_hint=hint,
        starts_on_a_line=to_value.endswith("\n"),
        has_cdata="<![CDATA[" in write(assistant(calls=[{KEY: "<\n&"}])),
    )
    return f"(?:{pattern_of(to_key)}{SPACE}{key}{empty})", same + end, tagged
