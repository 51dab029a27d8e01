"""Stream URLs and cameras: how they are told from files, shown without their secrets, and opened."""

from __future__ import annotations

import os
import re
import sys

import av

Source = str | int | os.PathLike[str]

SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
TIMEOUT = 10.0  # seconds of silence, after which a source counts as gone
_PROTOCOLS = ",".join((*SCHEMES, "crypto", "httpproxy", "tls"))  # without `file`: a server must not name local files
_CAMERA_DRIVERS = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}:none")}
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
# People paste passwords with /, ? or @ unescaped. So all up to an @ is a login, unless it is a host and a query.
_LOGIN = re.compile(r"(?:[^/?]*@|(?![^/?:]*(?::\d+)?(?:[/?]|$))[^@]*@)?(?:[^=]*@)?")
_VALUE = re.compile(r"(\bchannel=\d+(?=&|$)|\bsubtype=\d+(?=&|$))|=[^&]*", re.IGNORECASE)


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.fullmatch(source))


def is_live(source: object) -> bool:
    """Whether it is a URL or a camera. Nothing is opened, so the URL may yet prove to be that of a finite file."""
    return is_url(source) or _camera(source) is not None


def _camera(source: object) -> int | None:
    """The index of a camera. A file or a folder that is named like an index is that file or folder."""
    if type(source) is int or (isinstance(source, str) and re.fullmatch("[0-9]+", source)):
        return None if isinstance(source, str) and os.path.lexists(source) else int(source)
    if isinstance(source, (str, os.PathLike)):
        device = re.fullmatch("/dev/video([0-9]+)", os.path.realpath(source))
        return int(device[1]) if device else None
    return None


def shown(source: Source) -> str:
    """A source's name for rows and messages. A URL loses its login and the values of its parameters."""
    if isinstance(source, str) and (url := _URL.fullmatch(source)):
        return f"{url[1]}://" + _VALUE.sub(lambda found: found[1] or "=***", _LOGIN.sub("", url[2], count=1))
    index = _camera(source)
    return str(source) if index is None else f"camera {index}"


def address(source: Source) -> tuple[str, str | None]:
    """What FFmpeg opens, and with which driver."""
    if isinstance(source, str) and (url := _URL.fullmatch(source)):
        if url[1].lower() not in SCHEMES:
            raise ValueError(f"Cannot read {shown(source)}: a stream's URL starts with one of {', '.join(SCHEMES)}.")
        return f"{url[1].lower()}://{url[2]}", None
    index = _camera(source)
    if index is None or index < 0:
        raise ValueError(f"Expected a stream's URL, a camera's index from 0 or /dev/videoN, got {source!r}.")
    if sys.platform not in _CAMERA_DRIVERS:
        raise ValueError(f"Camera {index} cannot be read on {sys.platform}. Serve it as a stream, and pass the URL.")
    driver, device = _CAMERA_DRIVERS[sys.platform]
    return device.format(index), driver


def connect(name: str, driver: str | None) -> av.container.InputContainer:
    """Open an `address`. FFmpeg's errors quote it with its password: show only their `strerror`."""
    options = {} if driver else {"protocol_whitelist": _PROTOCOLS, "rtsp_flags": "prefer_tcp"}
    return av.open(name, "r", format=driver, options=options, timeout=TIMEOUT, metadata_errors="replace")
