"""URLs in any spelling: how they are told from files, and named without their secrets."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

Verify = bool | str | os.PathLike[str]  # whether to check TLS certificates, or a file of the CAs to trust

_SCHEME = r"[a-z][a-z0-9]:[/\\]+"  # its end. A `Path` collapses the slashes, and a drive has one letter
_SPELLINGS = re.compile(
    rf"""\S*?(?:{_SCHEME}|%3A%2F)
    | (?![a-z]:[/\\])(?://|(?:http|rt[ms]p)s?/+)?[^\s/\\:=]*:\S.*@  # a login with no scheme
    | [^\s/\\=]*\w(?:[.:]\w+[/\\]\S*[;&]|(?:[/\\]\S*)?\?)\S*=  # a host and parameters
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_START = re.compile(rf"[^:?;&@]*?{_SCHEME}|", re.IGNORECASE)
_HOST = r"(?:\[[^]]*\]|[^/\\?#;:@]*)"
_SURE_HOST = r"(?:\[[\da-fA-F:]+\]|\d+(?:\.\d+){3}|localhost)(?::\d+)?[/\\?#;]"
_VALUE = re.compile(r"(\b(?:channel|subtype)=\d+(?=&|$))|(=|%3[DA]|:)[^&]*|([?&;#])[^=&]+(?=&|$)", re.IGNORECASE)


class Url(str):
    """A URL as it entered. The string itself is the name that is safe to show, so no message or file can leak it."""

    address: str  # with its secrets
    verify: Verify = True

    def __new__(cls, source: str | os.PathLike[str]) -> Url:
        if isinstance(source, Url):
            return source
        address = os.fsdecode(source).strip()
        url = super().__new__(cls, _without_secrets(address))
        url.address = address
        return url


def is_url(source: object) -> bool:
    """A file or a folder that is named like a URL is that file or folder."""
    if not isinstance(source, (str, os.PathLike)):
        return False
    return isinstance(source, Url) or (
        bool(_SPELLINGS.match(os.fsdecode(source).strip())) and not os.path.lexists(source)
    )


def refuse_url(name: Any) -> None:
    if is_url(name):
        raise ValueError(
            f"{Url(name)} is a URL, which only predict_stream and the INPUT of `swiftta run` take. "
            "Name a local file or folder, or for a model or a bank its Hub id."
        )


def local_path(name: str | os.PathLike[str]) -> Path:
    """Every file or folder that a user names passes through here, before any message can quote it."""
    refuse_url(name)
    return Path(name).expanduser()


def _without_secrets(address: str) -> str:
    """People paste passwords with / ? # or @ unescaped, so an @ may end a login or lie in a parameter's value."""
    rest = address[_START.match(address).end() :]  # type: ignore[union-attr]
    start, has_password = address.removesuffix(rest), False
    while "@" in rest and not re.match(_SURE_HOST, rest):
        before, _, after = rest.partition("@")
        if host := re.match(rf"({_HOST}(?::\d+)?)[/\\?#;].*=", before, re.DOTALL):
            if has_password or ":" in host[1]:  # either reading would show a part of the other's secret
                return f"{start}***"
            break
        rest, has_password = after, has_password or ":" in before
    place = re.match(r"(?:\[[^]]*\]|[\w.-]*)(?::\d+(?=[/\\?#;]|$))?", rest)[0]  # type: ignore[index]
    if rest[len(place) :].startswith(":"):  # no port, so a password whose @ is missing
        return f"{start}{place}:***"
    return start + place + _VALUE.sub(lambda found: found[1] or f"{found[2] or found[3]}***", rest[len(place) :])
