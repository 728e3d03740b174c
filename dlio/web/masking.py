"""Shows a file to the page without its secrets, in such a way that an edited copy can be saved with them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from dlio.errors import UsageError
from dlio.redaction import MASK, is_named_secret, is_secret_name, remember, secret_spans

Span = tuple[int, int]

_TAG = re.compile(re.escape(MASK) + "[0-9a-f]{6}")
_LONGEST_REMEMBERED = 4096  # Searching all later text for a longer one would be slow.
# Patterns of a name and of the value after it. They find a secret in a comment too, and in a file that is broken.
_PAIRS = (
    (
        re.compile(r"""(?<![\w.-])([\w.-]+)["']?[ \t]*:[ \t]+"""),
        re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s|>{\[#][^\r\n]*"""),
    ),
    (re.compile(r"<([\w.-]+)(?:\s[^<>/]*)?>\s*"), re.compile(r"<!\[CDATA\[.*?\]\]>|[^<]*[^<\s]", re.DOTALL)),
)


def _is_secret(name: str, value: str) -> bool:
    """A secret that is found is also remembered, so that it is masked wherever else it turns up."""
    is_secret = is_named_secret(name, value)
    if is_secret and len(value) <= _LONGEST_REMEMBERED:
        remember({"password": value})
    return is_secret


def _spans_below(node: yaml.Node, name: str, text: str, seen: set[int]) -> Iterator[Span]:
    if isinstance(node, yaml.ScalarNode):
        if _is_secret(name, node.value):
            start = node.start_mark.index
            yield start, start + len(text[start : node.end_mark.index].rstrip())
    elif id(node) not in seen:  # An alias leads to a node that has been visited.
        seen.add(id(node))
        option = ""  # the word before, as in ["--token", "VALUE"]
        for item in node.value:
            if isinstance(item, tuple):
                key, value = item
                inner = name if key.value == "val" else f"{name}.{key.value}"  # DLBS's long form
                yield from _spans_below(value, inner, text, seen)
            else:
                yield from _spans_below(item, option if is_secret_name(option) else name, text, seen)
                option = item.value if re.fullmatch(r"--?[\w.-]+", str(item.value)[:100]) else ""


def _file_spans(text: str) -> list[Span]:
    parsed: list[Span] = []
    with suppress(yaml.YAMLError, RecursionError):
        if root := yaml.compose(text, yaml.SafeLoader):
            parsed = list(_spans_below(root, "", text, set()))
    named = list(_named_spans(text, {start for start, _ in parsed}))
    return [*parsed, *named, *secret_spans(text)]


def _named_spans(text: str, known_starts: set[int]) -> Iterator[Span]:
    for name_pattern, value_pattern in _PAIRS:
        done = 0
        for name in name_pattern.finditer(text):
            if name.start() < done or name.end() in known_starts or not is_secret_name(name[1]):
                continue
            value = value_pattern.match(text, name.end())
            if value and _is_secret(name[1], value[0].partition(" #")[0].strip().rstrip(",").strip("\"'")):
                done = value.end()
                yield value.span()


def has_secret(text: str) -> bool:
    """Return whether a YAML, JSON or XML file holds a secret."""
    return bool(_file_spans(text))


class Masks:
    """Puts a tag such as `***3fa9c1` in place of each secret. `secrets` has them by their tags, and gains new ones."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self._secrets = secrets

    def _tag(self, secret: str) -> str:
        tag = next((tag for tag, known in self._secrets.items() if known == secret), MASK + os.urandom(3).hex())
        self._secrets[tag] = secret
        return tag

    def _hidden(self, text: str, spans: list[Span]) -> str:
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        for start, end in reversed(merged):
            text = text[:start] + self._tag(text[start:end]) + text[end:]
        return text

    def in_file(self, text: str) -> str:
        return self._hidden(text, _file_spans(text))

    def in_value(self, name: str, text: str) -> str:
        """Mask the text of one field of a form."""
        if _is_secret(name, text):
            return self._tag(text)
        return self._hidden(text, _file_spans(text))

    def restore(self, text: str) -> str:
        """Put the secrets back in text that the page has sent."""

        def secret(tag: re.Match[str]) -> str:
            if tag[0] not in self._secrets:
                raise UsageError(f"{tag[0]} stands for no secret of this file. Type the secret in its place.")
            return self._secrets[tag[0]]

        return _TAG.sub(secret, text)
