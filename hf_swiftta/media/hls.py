"""HTTP Live Streaming. FFmpeg reads the playlists, but we fetch for it: it checks no segment's certificate."""

from __future__ import annotations

import base64
import errno
import io
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib import parse, request
from urllib.error import HTTPError, URLError

import av
from av.container import InputContainer

MOST_BYTES = 2**30  # of one segment
_LINK = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+', re.MULTILINE)


class Fetcher:
    """One connection to a playlist. With no `ca_file`, certificates are not checked."""

    def __init__(self, ca_file: str | None, timeout: float) -> None:
        self.timeout = self.longest_pause = timeout
        self.waiting_since: float | None = None  # for a new segment
        self.has_playlist = self.has_an_end = False
        self.failure: OSError | None = None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if ca_file:
            context.load_verify_locations(ca_file)
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self.logins = request.HTTPPasswordMgrWithDefaultRealm()
        self.opener = request.build_opener(
            request.HTTPSHandler(context=context),
            request.HTTPBasicAuthHandler(self.logins),
            request.HTTPDigestAuthHandler(self.logins),
            request.HTTPCookieProcessor(),
        )

    @contextmanager
    def open(self, url: str) -> Iterator[InputContainer]:
        """A fetch that fails ends the stream, and is raised on the way out."""
        options = {"http_persistent": "0", "http_multiple": "0", "protocol_whitelist": "none"}
        try:
            with av.open(url, "r", "hls", options, io_open=self._file, metadata_errors="replace") as container:
                yield container
        finally:
            if self.failure:
                raise self.failure from None

    def _file(self, url: str, _: int, options: dict[str, str]) -> io.BytesIO:
        """PyAV would print an exception that is raised here, with the URL in it."""
        try:
            return io.BytesIO(b"" if self.failure else self._content(url, options))
        except HTTPError as error:
            if not (self.has_playlist and ".m3u8" in url):  # FFmpeg does without a variant, or else ends
                self.failure = OSError(errno.EIO, f"the server answered {error.code}")
        except Exception as error:
            cause = error.reason if isinstance(error, URLError) else error
            unknown = OSError(errno.EIO, f"a request failed ({type(cause).__name__})")
            self.failure = cause if isinstance(cause, OSError) and cause.strerror else unknown
        return io.BytesIO()

    def _content(self, url: str, options: dict[str, str]) -> bytes:
        data, url_reached = self._download(url.removeprefix("crypto+"), options)
        if not data.startswith(b"#EXTM3U"):
            self.waiting_since = None
            return _decrypted(data, options) if url.startswith("crypto+") else data
        playlist, self.has_playlist = data.decode(errors="replace"), True
        self.has_an_end |= "#EXT-X-ENDLIST" in playlist
        if segment := re.search(r"#EXT-X-TARGETDURATION:\s*(\d+)", playlist):
            self.longest_pause = max(self.longest_pause, self.timeout + 2 * int(segment[1]))
        self.waiting_since = self.waiting_since or time.monotonic()
        if time.monotonic() - self.waiting_since > self.longest_pause:
            raise OSError(errno.ETIMEDOUT, f"it sent no video for {self.longest_pause:g} s")
        return _LINK.sub(lambda link: parse.urljoin(url_reached, link[0]), playlist).encode()  # after any redirect

    def _download(self, url: str, options: dict[str, str]) -> tuple[bytes, str]:
        parts = parse.urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise OSError(errno.EPERM, "its playlist names something other than an http or https URL")
        place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        if parts.username:
            self.logins.add_password(None, place, parse.unquote(parts.username), parse.unquote(parts.password or ""))
        path = parse.quote(parts._replace(scheme="", netloc="", fragment="").geturl(), safe="%/:=&?~+!$,;'@()*[]|")
        start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        headers = {"User-Agent": "hf-swiftta"} | ({"Range": f"bytes={start}-{end - 1}"} if end else {})
        with self.opener.open(request.Request(place + path, headers=headers), timeout=self.timeout) as reply:
            data = reply.read(MOST_BYTES)
            if reply.length or len(data) == MOST_BYTES:
                raise OSError(errno.EIO, "a segment is cut short, or larger than 1 GiB")
            return data[start:end] if end and reply.status == 200 else data, reply.url


def _decrypted(data: bytes, options: dict[str, str]) -> bytes:
    """AES-128, by FFmpeg."""
    keys = {name: options[name] for name in ("key", "iv")} | {"protocol_whitelist": "crypto,data"}
    with av.open(f"crypto:data:video/mp2t;base64,{base64.b64encode(data).decode()}", "r", "data", keys) as container:
        return b"".join(bytes(packet) for packet in container.demux() if packet.size)
