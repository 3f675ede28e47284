"""Files behind a URL, for `pack URL` and `--data URL` alike. No message shows a URL's secrets."""

import os
import posixpath
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
import requests

from hla_vit.errors import UserError, first_line
from hla_vit.files import writing
from hla_vit.text import split_url, without_secrets

URL_VARIABLE = "HLA_VIT_DATA_URL"
RETRY_WAITS_S = (0.5, 1.0, 2.0, 4.0, 8.0)
# There is no limit on a whole download, only on connecting and on silence.
CONNECT_TIMEOUT_S, SILENCE_TIMEOUT_S = 20, 120
_LONGEST_RETRY_AFTER_S = 60
_BUSY = (408, 429, 500, 502, 503, 504)
_BLOCK_BYTES = 1 << 16


class Unreachable(UserError):
    """The server is down or the connection broke, so the same request may succeed later."""

    retry_after_s = 0


def with_secrets(url: str) -> str:
    """Configs store a URL without its secrets. The environment may hold the whole of it."""
    whole = os.environ.get(URL_VARIABLE, "")
    return whole if whole and without_secrets(whole) == url else url


def file_in(url: str, name: str) -> str:
    """The URL of a file in the folder at `url`, with the same credentials and query."""
    if not _is_http(url):
        return f"{url.rstrip('/')}/{name}"
    query = split_url(*_scheme_and_rest(url)).query
    return f"{url.removesuffix(query).rstrip('/')}/{name}{query}"


def download(url: str, scratch: Path) -> Path:
    """Copies a file, or a folder where the protocol has folders, into `scratch`."""
    url = with_secrets(url)
    name = posixpath.basename(unquote(without_secrets(url)).rstrip("/"))
    target = scratch / "download" / (name if name.strip(".") else "source")
    target.parent.mkdir()
    if not _is_http(url):
        with _explained(url):
            filesystem, path = fsspec.url_to_fs(url)
            if not filesystem.isfile(path):
                filesystem.get(path, str(target), recursive=True)
                return target
    with writing(target), target.open("wb") as copy:
        copy.writelines(read_blocks(url))
    return target


def read_blocks(url: str, retry_waits_s: Sequence[float] | None = None) -> Iterator[bytes]:
    """The bytes of one file, in order."""
    if _is_http(url):
        yield from _HttpFile(url).blocks(RETRY_WAITS_S if retry_waits_s is None else retry_waits_s)
        return
    with _explained(url):  # The clients of S3 and the hub retry by themselves.
        filesystem, path = fsspec.url_to_fs(url)
        with filesystem.open(path, "rb") as stream:
            yield from iter(lambda: stream.read(1 << 23), b"")


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _scheme_and_rest(url: str) -> tuple[str, str]:
    scheme, separator, rest = url.partition("://")
    return scheme + separator, rest


class _HttpFile:
    """A download that continues where a broken connection left it."""

    def __init__(self, url: str) -> None:
        self.url, self.received = url, 0
        self.version: str | None = None
        scheme, rest = _scheme_and_rest(url)
        credentials, place, query = split_url(scheme, rest)
        # With two readings, a guess could send the password to the wrong host.
        if re.search(r"[/?#]", credentials) and not re.fullmatch(r"[^/?#@:]*:(?!\d+[/?#])[^@]*", credentials):
            raise UserError(
                f"The URL {without_secrets(url)} can be read in two ways. In its password and its path, "
                "write @ as %40; in its password, also write / as %2F, ? as %3F and # as %23."
            )
        self.address = scheme + place + query
        if credentials:
            user, _, password = credentials.partition(":")
            self.address = f"{scheme}{quote(user, safe='%')}:{quote(password, safe='%')}@{place}{query}"

    def blocks(self, retry_waits_s: Sequence[float]) -> Iterator[bytes]:
        failures = 0
        while True:
            try:
                for block in self._remaining_blocks():
                    failures = 0
                    yield block
                return
            except Unreachable as error:
                if failures == len(retry_waits_s):
                    raise
                if failures == 1:  # A single hiccup needs no message.
                    print(f"Trying {without_secrets(self.url)} again.", file=sys.stderr, flush=True)
                time.sleep(max(retry_waits_s[failures], error.retry_after_s))
                failures += 1

    def _remaining_blocks(self) -> Iterator[bytes]:
        headers = {"Accept-Encoding": "identity"}  # So that a range counts the file's own bytes.
        if self.received:
            headers["Range"] = f"bytes={self.received}-"
        timeout = CONNECT_TIMEOUT_S, SILENCE_TIMEOUT_S
        with (
            _explained(self.url),
            requests.get(self.address, headers=headers, timeout=timeout, stream=True) as response,
        ):
            self._check(response)
            # A server that knows no ranges starts again from the first byte.
            position = self.received if response.status_code == requests.codes.partial_content else 0
            for block in response.iter_content(_BLOCK_BYTES):
                position += len(block)
                if position > self.received:
                    fresh = block[self.received - position :]
                    self.received = position
                    yield fresh

    def _check(self, response: requests.Response) -> None:
        status = response.status_code
        failure = f"Cannot fetch {without_secrets(self.url)}: the server answered {status} {response.reason}."
        if status in _BUSY:
            error = Unreachable(f"{failure} Run the same command again later.")
            retry_after = response.headers.get("Retry-After", "")
            if retry_after.isdecimal():
                error.retry_after_s = min(int(retry_after), _LONGEST_RETRY_AFTER_S)
            raise error
        if status in (401, 403):
            raise UserError(
                f"{failure} Give the URL with a valid password or signature. Saved configs leave those out, "
                f"so repeat the whole URL on the command line or in {URL_VARIABLE}."
            )
        if not response.ok:
            raise UserError(f"{failure} Check the address.")
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if self.received and version != self.version:
            raise UserError(f"{without_secrets(self.url)} changed while it was read. Run the command again.")
        self.version = version


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """A client's own error may quote the URL, so it is reworded and not chained."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each protocol's client has errors of its own.
        failure = f"Cannot fetch {without_secrets(url)}: {_cause(error, url).rstrip('.')}."
        if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
            raise UserError(f"{failure} Name the authority that signed it in REQUESTS_CA_BUNDLE.") from None
        if isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError):
            raise UserError(f"{failure} Check the address and your access.") from None
        suspect = "http_proxy and https_proxy"
        if not isinstance(error, requests.exceptions.ProxyError):
            suspect = "the address and the connection"
        raise Unreachable(f"{failure} Check {suspect}, then run the same command again.") from None


def _cause(error: BaseException, url: str) -> str:
    if isinstance(error, FileNotFoundError):
        return "not found"
    if isinstance(error, requests.RequestException):
        while error.__context__:  # The outer layers only repeat the request.
            error = error.__context__
    cause = without_secrets(first_line(error))
    credentials, _, query = split_url(*_scheme_and_rest(url))
    for secret in (credentials, credentials.partition(":")[2], query):
        if secret:
            cause = cause.replace(secret, "...")
    return cause
