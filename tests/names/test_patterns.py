"""Patterns capture what a regular expression would, in few steps."""

import random
import re

import numpy as np
import pytest

import tensorql as tql
from tensorql.core.errors import TensorQLError
from tensorql.names import wildcards
from tensorql.names.patterns import Pattern
from tensorql.names.placeholders import NamePattern

LETTERS = "aa12./\n"


def text_of(chance, longest):
    return "".join(chance.choices(LETTERS, k=chance.randint(0, longest)))


def names_near(chance, first, parts):
    """Names that are made to fit, though a wildcard may get text that it cannot take."""
    for _ in range(12):
        texts = {wildcard: text_of(chance, 3) for wildcard, _ in parts if wildcard != "*"}
        yield first + "".join(texts.get(wildcard, text_of(chance, 4)) + after for wildcard, after in parts)
        yield text_of(chance, 9)


def regex_of(first, parts):
    source = re.escape(first)
    spellings = [wildcard for wildcard, _ in parts]
    for at, (wildcard, after) in enumerate(parts):
        if wildcard == "*":
            body = ".*?"
        elif wildcard in spellings[:at]:
            body = f"(?P=w{spellings.index(wildcard)})"
        elif spellings[at + 1 : at + 2] == ["*"] and after and "." not in after:
            body = "[0-9]++|[^.]+"
        else:
            body = "[^.]+"
        source += f"(?P<w{at}>{body}){re.escape(after)}"
    return re.compile(source, re.DOTALL)


def test_a_pattern_captures_what_its_regular_expression_does():
    chance = random.Random(0)
    n_matched = 0
    for _ in range(1500):
        spellings = chance.choices(["*", "*", "{a}", "{b}", "{c}"], k=chance.randint(0, 6))
        first = text_of(chance, 1)
        parts = [(wildcard, text_of(chance, chance.choice([1, 1, 2]))) for wildcard in spellings]
        pattern = Pattern(first + "".join(map("".join, parts)))
        names = list(names_near(chance, first, parts))
        found = map(regex_of(first, parts).fullmatch, names)
        expected = {at: match.groups() for at, match in enumerate(found) if match}
        assert dict(pattern.matches(names)) == expected, pattern
        assert pattern.match(names[0]) == expected.get(0)
        n_matched += len(expected)
    assert n_matched > 5000


def test_a_series_finds_the_coordinates_that_its_regular_expression_does():
    chance = random.Random(1)
    bodies = {"{run}": "([^.].*?)", "{step}": "([0-9]{1,18})", "{rank}": "([0-9]{1,18})"}
    n_matched = 0
    for _ in range(1500):
        keys = chance.sample(list(bodies), chance.randint(1, 3))
        parts = [(key, chance.choice(LETTERS)) for key in keys]
        pattern = NamePattern("".join(map("".join, parts)))
        regex = re.compile("".join(bodies[key] + re.escape(after) for key, after in parts))
        for name in [*names_near(chance, "", parts), "1" * 21]:
            expected = None
            if match := regex.fullmatch(name):
                texts = zip(keys, match.groups())
                expected = {key[1:-1]: text if key == "{run}" else int(text) for key, text in texts}
                n_matched += 1
            assert pattern.match(name, {}) == expected
    assert n_matched > 1000


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (Pattern("*." * 12 + "{last}"), "a." * 200),
        (Pattern("".join(f"{{p{at}}}" for at in range(20))), "a" * 300 + "."),
        (Pattern("".join(f"*{{p{at}}}_" for at in range(10)) + "{last}"), "1_" * 200 + "."),
        (Pattern("{a}{b}{c}{d}{e}{f}" * 2), "a" * 300 + "."),
        (NamePattern("{run}-" * 12 + "{step}"), "a-" * 200),
    ],
    ids=["stars", "placeholders", "both", "repeats", "series"],
)
def test_a_near_miss_tries_each_wildcard_at_few_places(monkeypatch, pattern, name):
    tries = []
    ends = wildcards._Search._ends
    monkeypatch.setattr(wildcards._Search, "_ends", lambda *place: tries.append(place) or ends(*place))
    assert (pattern.match(name) if isinstance(pattern, Pattern) else pattern.match(name, {})) is None
    assert 0 < len(tries) <= 21 * len(name)


def test_a_pattern_may_have_very_many_wildcards():
    assert Pattern("*." * 2000).match("a." * 2000) == ("a",) * 2000


def test_repeats_that_fit_in_too_many_ways_are_an_error():
    with pytest.raises(TensorQLError, match="too many ways"):
        Pattern("{a}{b}{c}{d}{e}{f}{g}{h}" * 2).match("a" * 101)


def test_like_with_many_stars_ends():
    tensors = {"a." * 200: np.ones(1), "a." * 200 + "bias": np.ones(1)}
    result = tql.connect().query(f"list $w where name like '{'*.?' * 40}*bias' select name", w=tensors)
    assert result.rows == [{"name": "a." * 200 + "bias"}]
