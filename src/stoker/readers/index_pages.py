"""The entries of a folder, from the page on which an HTTP server lists them.

fsspec's own reading of such a page cuts a name at an apostrophe, keeps `&amp;` in it, and leaves
out names that begin with "http".
"""

from __future__ import annotations

from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def names_on(page: bytes, url: str) -> list[str]:
    """What it links to below `url`, which ends in a slash, as do the names of folders."""
    links = _Links()
    links.feed(page.decode(errors="replace"))
    links.close()
    folder, depth, names = unquote(url), url.count("/"), set()
    for link in links.found:
        with suppress(ValueError):  # no URL
            link = urldefrag(urljoin(url, link)).url
            # The server may quote the folder's own name otherwise than the user did.
            if "?" not in link and unquote(link).startswith(folder):
                names.add("/".join(link.split("/")[depth:]))
    return sorted(names - {""})
