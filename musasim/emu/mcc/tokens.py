"""Just enough lexing of preprocessed C++ to find the ends and the names of declarations."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# What the rewriter must never look inside: directives, literals, and numbers (for 1'000).
OPAQUE = (
    r"^\#[^\n]*"
    r'|R"(?P<fence>[^ ()\\\n]{0,16})\((?s:.*?)\)(?P=fence)"'
    r'|"(?:[^"\\\n]|\\.)*"'
    r"|(?<![\w'])\d\w*(?:'\w+)+"
    r"|'(?:[^'\\\n]|\\.)+'"
)
_TOKEN = re.compile(OPAQUE + r"|\w+|::|->|\.\.\.|[<>=!]=|<<|\S", re.MULTILINE)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

# Words that take an argument in parentheses without being a declarator.
ATTRIBUTES = {"__attribute__", "__launch_bounds__", "alignas", "decltype", "__typeof__", "noexcept"}
QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "struct", "enum", "typename"}
BUILT_IN_TYPES = {"void", "bool", "char", "short", "int", "long", "float", "double", "unsigned"}


class Unbalanced(Exception):
    """The source has a syntax error, which the C++ compiler will describe better."""


class Token(NamedTuple):
    """A word, a sign, or a whole bracketed group, whose `text` is then its opening bracket."""

    text: str
    start: int
    end: int

    @property
    def is_word(self) -> bool:
        return self.text.isidentifier()


def scan(source: str, start: int, end: int | None = None) -> Iterator[Token]:
    for match in _TOKEN.finditer(source, start, len(source) if end is None else end):
        if not match[0].startswith("#"):
            yield Token(match[0], match.start(), match.end())


def grouped(tokens: Iterable[Token], *, braces: bool = True) -> Iterator[Token]:
    """Folds each bracketed group into one token."""
    remaining = iter(tokens)
    for token in remaining:
        if token.text not in _CLOSERS or (token.text == "{" and not braces):
            yield token
            continue
        depth = 1
        for inner in remaining:
            depth += (inner.text == token.text) - (inner.text == _CLOSERS[token.text])
            if depth == 0:
                yield Token(token.text, token.start, inner.end)
                break
        else:
            raise Unbalanced


def inside(source: str, group: Token) -> list[Token]:
    return list(grouped(scan(source, group.start + 1, group.end - 1)))


def one_line(source: str, group: Token) -> str:
    """The group's text without line breaks, so that a copy of it moves no line numbers."""
    return re.sub(r"\n(#.*)?", " ", source[group.start : group.end])


def outside_templates(tokens: Iterable[Token]) -> Iterator[Token]:
    """Drops attributes and what lies between angle brackets. A list's final `>` stays."""
    depth = 0
    previous = Token("", 0, 0)
    for token in tokens:
        if token.text == "<" and previous.is_word and previous.text != "operator":
            depth += 1
        elif token.text == ">" and depth:
            depth -= 1
        is_argument = token.text == "(" and previous.text in ATTRIBUTES
        if not depth and not is_argument:
            yield token
        previous = token


def split_declarators(tokens: Iterable[Token]) -> list[list[Token]]:
    """The parts between top-level commas, each without its initialiser."""
    parts: list[list[Token]] = [[]]
    in_initialiser = False
    for token in outside_templates(tokens):
        if token.text == ",":
            parts.append([])
        elif token.text != "=" and not in_initialiser:
            parts[-1].append(token)
        in_initialiser = token.text != "," and (in_initialiser or token.text == "=")
    return [part for part in parts if part]


def declared_name(source: str, declarator: list[Token], *, has_type: bool) -> Token:
    """The name that is declared; if there is none, an empty token where it would stand."""
    for index, token in enumerate(declarator):
        if token.text == "(":
            inner = inside(source, token)
            if inner and inner[0].text in ("*", "&"):
                return declared_name(source, inner, has_type=False)
        if token.text in ("(", "[") and index:
            declarator = declarator[:index]
            break
    missing = Token("", declarator[-1].end, declarator[-1].end)
    core = [token for token in declarator if token.text not in QUALIFIERS | {"__attribute__"}]
    if not core or not core[-1].is_word or core[-1].text in BUILT_IN_TYPES:
        return missing
    if has_type and (len(core) == 1 or core[-2].text == "::"):
        return missing
    return core[-1]
