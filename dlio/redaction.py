"""Keeps secrets out of all that dlio prints or writes. Every writer passes its text or its document through here.

A secret is recognised in three ways: by the name that it is stored under, by the text around it, as in a URL, and by
being a value that was recognised before or that the environment holds under a secret's name.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_MASKED = re.compile(r"\*\*\*([0-9a-f]{6})?")
# A switch, a reference to a value that is kept elsewhere, or the placeholder in a message.
_HARMLESS = re.compile(r"(?i:[01]?|true|false|yes|no|on|off|null|none)|\$\{[\w.:]+\}|(USER:)?PASSWORD")

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|webhook|token(_|$)"
    r"|(api|access|account|private|license|encryption|signing|master)_?key|(db|user|admin)_?(pass|pwd?)(_|$)"
)
# These words have other meanings among dlio's own keys, so they count only in a variable of the environment.
_SECRET_VARIABLE = re.compile(
    r"((^|_)(keys?|tokens?|passcode|pw|pat|auth|creds?|sas|sig|signature|jwt|bearer)|(?<!by)pass|_pwd)"
    r"(_id|_?\d+|_b(ase)?64|_hex|_json|_value)?$"
)
_NAME_OF_A_SETTING = re.compile(
    r"_(file|path|dir|directory|sock|timeout|type|mode|method|size|length|endpoint|(?<!webhook_)uri)$"
)
_COUNT_OF_TOKENS = re.compile(
    r"(^|_)(max|min|num|n|new|total|batch|block|context|prompt|input|output)_(\w+_)?tokens$"
    r"|(^|_)(bytes_per_token|first_token_(p\d+_)?(seconds|target|histogram))$"
)

_NAMED = re.compile(
    r"""(?<![\w.-])(?:-g?env[ ](?P<variable>\w+)[ ] | (?P<flag>--[\w.-]+)[ ](?!-)
    | (?P<name>[\w.-]+)(?:=|:(?=[^\s/])|["']:[ ]?(?=["'])|:[ ](?=["'])))""",
    re.VERBOSE,
)
_VALUE = re.compile(r""""((?:[^"\\\n]|\\.)*)"|'([^'\n]*)'|["']?([^\s"']+)""")
_VALUE_IN_A_LIST = re.compile(r"""([^\s"'&;]+)""")
_SHAPES = re.compile(
    r"""ftp://[^\s/:@]*:(?!\d+/)(\S{1,512})@
    | ://(?![^\s/:@]*:\d+/)([^\s/:@]*:\S{0,512}|[^\s/@]+)@(?!sha256:)       # a URL's user and password
    | (?<![^\s="'])[\w.-]+:(?![/:]|\d+@)([^\s@]{1,512})@(?!sha256:)(?=[\w.-]+:\d)   # a proxy without a scheme
    | (?i:\bauthorization:[ ]*(?:basic|token)|\bbearer)[ ]([\w.~+/=-]{8,})
    | \b((?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30,}|hf_[A-Za-z0-9]{30,}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)
    """,
    re.VERBOSE,
)
# A password such as `minio` or `1234` is also a host's name or a count, which a result must keep. So is a path.
_ORDINARY = re.compile(r".{0,5}|[a-z]{0,11}|[\d.]{0,7}|/[a-z0-9_./-]*")
_SHORTEST = 3

# Each known secret, and whether it is searched for in all text or only in the output of other programs.
_known: dict[str, bool] = {}


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Return whether a key, an option or a variable is named as passwords, keys and tokens usually are."""
    last = name.rpartition(".")[2]
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", last).strip("_").lower()
    if _NAME_OF_A_SETTING.search(words) or _COUNT_OF_TOKENS.search(words):
        return False
    is_variable = (last.isupper() and words != "key") or bool(re.search(r"runtime[._ ]env[._ ]", name, re.IGNORECASE))
    return bool(_SECRET_NAME.search(words) or (is_variable and _SECRET_VARIABLE.search(words)))


def _is_open(text: str) -> bool:
    bare = text.rstrip(".,:;)")  # the end of a sentence
    return not _HARMLESS.fullmatch(bare) and not _MASKED.fullmatch(bare)


def is_named_secret(name: str, value: Any) -> bool:
    """Return whether a value has a secret's name, and is no switch, reference or mask."""
    return type(value) in (str, int, float) and is_secret_name(name) and _is_open(str(value))


def _spans(text: str) -> list[tuple[int, int]]:
    """Return where the text itself shows that it holds a secret."""
    if text.isidentifier() and len(text) < 20:  # most of a result's strings
        return []
    spans = [match.span(match.lastindex or 0) for match in _SHAPES.finditer(text)]
    for match in _NAMED.finditer(text):
        name = match["variable"] or match["flag"] or match["name"]
        in_a_list = text.endswith(("?", "&", ";"), 0, match.start())  # a URL's query, or a connection string
        if is_secret_name(f"runtime.env.{name}" if in_a_list else name):
            value = (_VALUE_IN_A_LIST if in_a_list else _VALUE).match(text, match.end())
            spans += [value.span(value.lastindex or 0)] if value else []
    return sorted((start, end) for start, end in spans if _is_open(text[start:end]))


def _leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, str(key))
    elif isinstance(tree, list | tuple):
        for place, value in enumerate(tree):
            yield from _leaves(value, _name_of_word(tree, place) or name)
    else:
        yield name, tree


def _name_of_word(words: list[Any] | tuple[Any, ...], place: int) -> str | None:
    """Return the secret's name that comes before a word of a command line, as in `--token VALUE`."""
    before = words[place - 1] if place else None
    if not isinstance(before, str) or "=" in before or not is_secret_name(before):
        return None
    return before if before.startswith("-") or words[max(place - 2, 0)] in ("-env", "-genv") else None


def _secrets_in(tree: Any) -> Iterator[str]:
    for name, value in _leaves(tree, ""):
        if is_named_secret(name, value):
            yield str(value)
        if isinstance(value, str):
            for start, end in _spans(value):
                yield value[start:end]
                if value[end : end + 1] == "@":
                    password = value[start:end].split(":", 1)[-1]
                    yield from (password, unquote(password))


def remember(tree: Any, *, everywhere: bool = False) -> None:
    """Note the secrets among nested names and values, so that they are masked wherever they turn up later.

    With `everywhere`, that also holds for one that looks like an ordinary word.
    """
    for secret in _secrets_in(tree):
        for line in (secret, *map(str.strip, secret.splitlines())):  # output is redacted a line at a time
            searched = everywhere or not _ORDINARY.fullmatch(line)
            if len(line) >= _SHORTEST and _is_open(line):
                escaped = (quote(line, safe="", errors="replace"), json.dumps(line)[1:-1], repr(line)[1:-1])
                for spelling in (line, *escaped, line.replace("'", "'\"'\"'")):
                    _known[spelling] = searched or _known.get(spelling, False)


@lru_cache(1)
def _remember_environment(variables: tuple[tuple[str, str], ...]) -> None:
    remember(dict(variables))


@lru_cache(4)
def _pattern_of(secrets: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(secrets, key=len, reverse=True)
    choices = (rf"\b{re.escape(one)}\b" if one.isalnum() and len(one) < 8 else re.escape(one) for one in longest_first)
    return re.compile("|".join(choices) or "(?!)")


def _known_secrets(*, foreign: bool) -> re.Pattern[str]:
    _remember_environment(tuple(os.environ.items()))
    return _pattern_of(tuple(secret for secret, searched in list(_known.items()) if searched or foreign))


def _masked_text(text: str, known: re.Pattern[str]) -> str:
    text = known.sub(MASK, text)
    pieces = []
    done = 0
    for start, end in _spans(text):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _masked(tree: Any, name: str, known: re.Pattern[str]) -> Any:
    if isinstance(tree, dict):
        return {key: _masked(value, str(key), known) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_masked(one, _name_of_word(tree, place) or name, known) for place, one in enumerate(tree))
    if is_named_secret(name, tree):
        return MASK
    return _masked_text(tree, known) if isinstance(tree, str) else tree


def redact(tree: Any) -> Any:
    """Return a copy of a document in which each secret is masked."""
    return _masked(tree, "", _known_secrets(foreign=False))


def redact_text(text: str, *, foreign: bool = False) -> str:
    """Mask the secrets in text. `foreign` text is another program's output, where any known value counts."""
    return _masked_text(text, _known_secrets(foreign=foreign))


def secret_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and the end of all that `redact_text` would mask. They may overlap."""
    return [*(match.span() for match in _known_secrets(foreign=False).finditer(text)), *_spans(text)]


def holds_secret(tree: Any) -> bool:
    """Return whether `redact` would change a document."""
    return bool(redact(tree) != tree)


@lru_cache(4096)
def _tag(value: str) -> str:
    import hashlib

    return hashlib.pbkdf2_hmac("sha256", value.encode(errors="replace"), b"dlio secret", 20_000).hex()[:6]


def is_tagged(value: Any) -> bool:
    return isinstance(value, str) and any(_MASKED.findall(value))


def tagged(masked: Any, value: Any) -> Any:
    """Add a short, slow hash of `value` to its mask, so that runs which differ only in a secret stay apart."""
    if masked is value or masked == value:  # NaN equals nothing
        return masked
    text = " ".join(map(str, masked)) if isinstance(masked, list) else str(masked)
    return text.replace(MASK, MASK + _tag(str(value)), 1)
