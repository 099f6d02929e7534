"""A schema's grammar allows only valid values, and among them those that people would write."""

import itertools
import json
import random
import re
import time
from contextlib import closing

import pytest
from jsonschema import Draft7Validator, Draft202012Validator, validators

from pykls.backend.model import Model
from pykls.backend.schema_matcher import SchemaCompiler
from pykls.chat.json_schema import call_grammar, schema_grammar
from tests.helpers.tiny_models import END

B, S, N = {"type": "boolean"}, {"type": "string"}, {"type": "integer"}
ODD = {"type": "string", "pattern": r"^(a)\1$"}
EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
Validator = validators.extend(
    Draft202012Validator, {"dependencies": Draft7Validator.VALIDATORS["dependencies"]}
)


class Grammars:
    def __init__(self, vocab):
        self.host, self._compiler = vocab.grammars, SchemaCompiler(vocab)

    def allowed(self, source, values):
        matcher = self._compiler.matcher(source.text)
        ends = [matcher.among(list(json.dumps(each).encode()), []) for each in values]
        return [value for value, end in zip(values, ends, strict=True) if end and end[1]]

    def sampled(self, source, draw):
        """Up to four values, from random walks that like to end what they begin."""
        matcher = self._compiler.matcher(source.text)
        for _ in range(4):
            matcher.move(0, [])
            text = []
            while len(text) < 120:
                bits, may_end = matcher.allowed()
                found = [each for each in range(END) if bits[each // 8] >> each % 8 & 1]
                if may_end and (not found or draw.random() < 0.7):
                    yield json.loads(bytes(text))
                    break
                liked = [each for each in found if each in b'"{}[],:abcd1tfn.']
                text.append(draw.choice(liked if liked and draw.random() < 0.9 else found))
                matcher.move(len(text) - 1, text[-1:])


@pytest.fixture(scope="module")
def grammars(tiny_path):
    with closing(Model(tiny_path, vocab_only=True)) as model:
        yield Grammars(model.vocab)


def having(names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, B)} | more


def needing(*lists):
    return [{"required": list(each)} for each in lists]


def unique(values, **more):
    return {"type": "array", "items": {"enum": list(values)}, "uniqueItems": True} | more


def depending(inner):
    return {"properties": {"a": inner}, "dependencies": {name: ["z"] for name in "abcde"}}


def subsets(values):
    return [c for n in range(len(values) + 1) for c in itertools.combinations(values, n)]


OBJECTS = [dict.fromkeys(names, value) for names in subsets("abcd") for value in (True, False)]
LISTS = [list(each) for n in range(5) for each in itertools.product("abcd", repeat=n)]
WORDS = ["".join(each) for n in range(6) for each in itertools.product("ab.\n", repeat=n)]
A_IS_TRUE = {"properties": {"a": {"const": True}}}


@pytest.mark.parametrize(
    "schema",
    [
        having("abcd", oneOf=needing("a", "b", "c")),
        having("abcd", oneOf=needing("ab", "ac"), required=["d"]),
        having("abcd", oneOf=needing("a", "ab")),
        having(
            "abcd",
            oneOf=[{"required": ["a"]}, {"not": {"required": ["b"]}} | A_IS_TRUE | needing("a")[0]],
        ),
        having("abcd", oneOf=[A_IS_TRUE, {"anyOf": needing("b", "c")}]),
        having("abcd", dependencies={"a": ["b", "c"], "d": A_IS_TRUE}),
        having("abcd", dependentRequired={"a": ["b"], "b": ["a"], "d": []}),
        having("abcd", dependentSchemas={"a": {"oneOf": needing("b", "c")}, "d": False}),
        having("ab", dependentSchemas={"a": having("cd", required=["c"])}),
        having("abcd", **{"not": {"required": ["a", "b"]}}),
        having("abcd", **{"if": A_IS_TRUE, "then": needing("b")[0], "else": needing("c")[0]}),
        unique("abc"),
        unique("", items={"enum": ["a", "b", "cd", 1], "type": "string", "maxLength": 1}),
        unique("abcda", minItems=2, maxItems=3),
        unique("abcdefghijklmnopqrst", maxItems=3),
        unique("", items={"$ref": "#/$defs/e"}, **{"$defs": {"e": {"enum": ["a", "b"]}}}),
        unique("", items={"anyOf": [{"const": "a"}, {"const": "c"}]}, type=["array", "null"]),
        unique("", items=S, maxItems=1),
        {"enum": ["", "a", "ab", "a.", None], "not": {"enum": ["a", "a.", ""]}},
    ],
)
def test_exactly_the_valid_values_are_allowed(grammars, schema):
    values = [*OBJECTS, *LISTS, *WORDS[:30], None]
    valid = list(filter(Validator(schema).is_valid, values))
    assert grammars.allowed(schema_grammar(grammars.host, schema), values) == valid != []


def test_an_answer_does_not_mix_the_options_of_a_one_of(grammars):
    source = schema_grammar(grammars.host, having("abcd", oneOf=needing("a", "bc")))
    assert {"".join(each) for each in grammars.allowed(source, OBJECTS)} == {"a", "ad", "bc", "bcd"}


def test_a_one_of_may_have_many_options(grammars):
    names = [*"abcd", *map(str, range(36))]
    source = schema_grammar(grammars.host, having(names, oneOf=needing(*zip(names))))
    assert {"".join(each) for each in grammars.allowed(source, OBJECTS)} == set("abcd")


def test_many_unique_items_keep_the_order_of_their_enum(grammars):
    source = schema_grammar(grammars.host, unique("abcdefghij"))
    assert grammars.allowed(source, LISTS[:85]) == [list(each) for each in subsets("abcd")[:-1]]


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (EMAIL, "a.b@c.de", "a..b@c.de"),
        (r"^(?=.*[A-Z])(?=.*\d).{8,}$", "passW0rd", "passw0rd"),
        (r"^(?=.{1,3}$)[a-z]+$", "abc", "abcd"),
        (r"^(?!\s*$).+", " a", "  "),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.5", "-."),
        (r"^(?!(?:admin|root)$)\w+$", "admin2", "root"),
        (r"(?!aws:)[a-z:]+", "aws", "aws:a"),
        (r"(?=.{2})^[a-z]+$", "ab", "a"),
        (r'^(?!.*")', "a\\", 'a"'),
        (r"^(?![^^a])", "^", "b"),
    ],
)
def test_a_lookahead_at_the_start_is_enforced(grammars, pattern, right, wrong):
    source = schema_grammar(grammars.host, {"pattern": pattern})
    assert grammars.allowed(source, [right, wrong]) == [right]


@pytest.mark.parametrize("pattern", [r'^[^"\\]$', r"^\P{P}$"])
def test_a_class_can_rule_out_quotes_and_backslashes(grammars, pattern):
    source = schema_grammar(grammars.host, {"pattern": pattern})
    assert grammars.allowed(source, ["a", "\n", '"', "\\"]) == ["a", "\n"]


@pytest.mark.parametrize(
    "body", ["a", "ab$", "$", "a*$", r"\W*$", ".*a", ".*aab", r".*[ab]\.a", r"\W[^a]", "a|(b|aa)$"]
)
def test_a_negative_lookahead_lets_no_match_through(grammars, body):
    pattern = rf"^(?!{body})[\s\S]*$"
    allowed = grammars.allowed(schema_grammar(grammars.host, {"pattern": pattern}), WORDS)
    assert allowed
    assert all(re.search(pattern, each) for each in allowed)


@pytest.mark.parametrize(
    "odd", [ODD, {"$ref": "#/$defs/outer"}, {"items": ODD}, unique("", items=S)]
)
def test_a_tool_goes_without_an_optional_argument_that_cannot_be_enforced(grammars, odd):
    outer = {"properties": {"x": {"$ref": "#/$defs/odd"}}, "required": ["x"]}
    shape = {"properties": {"a": B, "b": odd}, "$defs": {"outer": outer, "odd": ODD}}
    given = [{"a": True}, *({"b": each} for each in ("aa", "b", [], {}, {"x": "aa"}))]
    calls = [{"name": "f", "arguments": each} for each in given]
    assert grammars.allowed(call_grammar(grammars.host, {"f": shape}), calls) == calls[:1]
    with pytest.raises(ValueError, match=r"tool f.*(pattern|uniqueItems)"):
        call_grammar(grammars.host, {"g": {}, "f": shape | {"required": ["b"]}})
    with pytest.raises(ValueError, match=r"pattern|uniqueItems"):
        schema_grammar(grammars.host, shape)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (unique(range(11)), "uniqueItems.*maxItems"),
        (unique(range(50_000), maxItems=2), "uniqueItems"),
        (unique("", items={"anyOf": [{"const": "a"}, S]}), "uniqueItems"),
        ({"dependencies": {str(n): ["a"] for n in range(40)}}, "dependencies"),
        (having("", properties={str(n): unique("abcdefghij") for n in range(999)}), "parts"),
        (depending(depending(depending(B))), "parts"),
        ({"pattern": "^" + "(?!.*ab)" * 9999}, "pattern"),
        ({"dependencies": {"a": 1}}, "not a JSON schema"),
        ({"oneOf": needing(*zip(map(str, range(65))))}, "oneOf"),
        ({"oneOf": [N, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"pattern": "^a"}, {"pattern": "b$"}, {"type": "null"}]}, "oneOf.*pattern"),
        ({"oneOf": [{"const": "aa"}, {"pattern": "^(?!.*ab)"}]}, "oneOf"),
        ({"if": {"minimum": 1}, "then": N}, "if.*minimum"),
        ({"not": {"properties": {"a": {"$ref": "#/not"}}}}, "not.*levels"),
        ({"pattern": "^a(?=b)"}, "pattern"),
        ({"pattern": "^(?!a){0}b"}, "pattern"),
        ({"pattern": "^(?!a+b)"}, "pattern"),
        ({"pattern": "^(?!a"}, "pattern"),
    ],
)
def test_the_rest_is_refused_quickly(grammars, schema, cause):
    schema_grammar(grammars.host, B)  # starts the child
    began = time.monotonic()
    with pytest.raises(ValueError, match=cause):
        schema_grammar(grammars.host, schema)
    assert time.monotonic() - began < 3


def random_schema(draw, depth):
    """Of few names and values, so that its parts often overlap."""

    def names():
        return draw.sample("abcd", draw.randint(1, 2))

    def inner():
        return random_schema(draw, depth - 1)

    def options():
        return [inner() for _ in range(draw.randint(2, 3))]

    values = draw.sample(["a", "b", "", True, False, None, 1, 1.0, [], {}], 3)
    ahead = draw.choice(["?=.*a", "?!a", "?!.*ab", "?!a$|b$", "?![ab]*$"])
    if not depth:
        leaves = [B, S, N, {"enum": values}, {"const": values[0]}, unique(values), A_IS_TRUE]
        return draw.choice([*leaves, {"pattern": f"^({ahead})[ab]+$"}, *needing(names()) * 5])
    extras = [
        lambda: {"oneOf": needing(names(), names(), names())},
        lambda: {draw.choice(["oneOf", "oneOf", "anyOf", "allOf"]): options()},
        lambda: {"dependencies": {name: draw.choice([names, inner])() for name in names()}},
        lambda: {"properties": {name: inner() for name in names()}},
        lambda: {"not": inner()},
        lambda: {"if": inner(), draw.choice(["then", "else"]): inner()},
        lambda: {"required": names()},
        lambda: {"additionalProperties": draw.choice([True, False, B])},
        lambda: {"patternProperties": {"^[ab]$": B}},
        lambda: {"$ref": "#/$defs/shared"},
    ]
    schema = draw.choice([{}, {"type": "object"}, having("abcd")])
    for extra in draw.sample(extras, draw.randint(1, 2)):
        schema |= extra()
    return schema


def test_what_random_schemas_allow_is_valid(grammars):
    n_served = 0
    for seed in range(300):
        draw = random.Random(seed)
        shared = draw.choice([random_schema(draw, 0), {"oneOf": needing("a", "bc")}, False])
        schema = random_schema(draw, draw.randint(1, 2)) | {"$defs": {"shared": shared}}
        try:
            source = schema_grammar(grammars.host, schema)
        except ValueError:
            continue
        n_served += 1
        others = [*OBJECTS, *LISTS[:9], *WORDS[:21], None, True, 1]
        for value in [*grammars.sampled(source, draw), *grammars.allowed(source, others)]:
            assert Validator(schema).is_valid(value), (seed, schema, value)
    assert n_served > 180
