"""Four small web applications, of the kinds that the SBPF paper runs under PyPy.

Each is a function from a request's number to the bytes of its response, and uses only the
standard library. The same number always gives the same response.
"""

from __future__ import annotations

import html
import io
import json
import random
import re
from collections.abc import Callable, Iterable
from typing import Any

Site = Callable[[int], bytes]

WORDS = ["ring", "map", "kernel", "thread", "signal", "page", "a<b", "lock", "queue", "R&D", "fence"]


def sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def api() -> Site:
    """An asynchronous JSON service, which gathers each answer from several tasks."""
    import asyncio

    rng, loop = random.Random(1), asyncio.new_event_loop()
    stock = [{"id": i, "name": sentence(rng, 3), "price": rng.randrange(999)} for i in range(200)]

    async def look_up(item: int, count: int) -> dict[str, Any]:
        await asyncio.sleep(0)
        return {**stock[item], "count": count, "total": stock[item]["price"] * count}

    async def handle(reader: asyncio.StreamReader) -> bytes:
        headers = {}
        while line := (await reader.readline()).strip():
            name, _, value = line.decode().partition(": ")
            headers[name.lower()] = value
        order = json.loads(await reader.readexactly(int(headers["content-length"])))
        lines = await asyncio.gather(*(look_up(*line) for line in order))
        return json.dumps(sorted(lines, key=lambda line: line["total"]), indent=1).encode()

    def respond(request: int) -> bytes:
        body = json.dumps([[(request + 37 * i) % len(stock), i + 1] for i in range(4)])
        reader = asyncio.StreamReader(loop=loop)
        reader.feed_data(f"Host: shop\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return loop.run_until_complete(handle(reader))

    return respond


def blog() -> Site:
    """A blog, which renders the markup of a few posts into a template."""
    import datetime
    import string
    import textwrap

    rng = random.Random(2)
    page = string.Template("<article><h1>$title</h1><time>$date</time>$body<p>$summary</article>")
    inline = re.compile(r"\*(?P<em>[^*]+)\*|`(?P<code>[^`]+)`")
    shapes = ["{} *{}* {}", "- {} `{}` {}", "# {} {} {}"]

    def line() -> str:
        return rng.choice(shapes).format(*(sentence(rng, 4) for _ in range(3)))

    posts = [(sentence(rng, 4), [line() for _ in range(6)]) for _ in range(100)]

    def span(found: re.Match[str]) -> str:
        return f"<{found.lastgroup}>{found[found.lastindex or 0]}</{found.lastgroup}>"

    def block(text: str) -> str:
        tag = {"-": "li", "#": "h2"}.get(text[0], "p")
        return f"<{tag}>{inline.sub(span, html.escape(text.lstrip('-# ')))}</{tag}>"

    def article(number: int) -> str:
        title, lines = posts[number % len(posts)]
        return page.substitute(
            title=html.escape(title.title()),
            date=(datetime.date(2020, 1, 1) + datetime.timedelta(number)).isoformat(),
            body="\n".join(map(block, lines)),
            summary=html.escape(textwrap.shorten(lines[0], 40)),
        )

    return lambda request: "".join(article(request + i) for i in range(4)).encode()


def gateway() -> Site:
    """A WSGI server's work: it parses headers, a query and cookies, and calls an application."""
    import http.client
    import http.cookies
    import urllib.parse
    import wsgiref.handlers

    def application(environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        query = urllib.parse.parse_qs(environ["QUERY_STRING"])
        cookies = http.cookies.SimpleCookie(environ["HTTP_COOKIE"])
        cookies["visits"] = str(int(cookies["visits"].value) + 1)
        headers = [("Set-Cookie", cookie.OutputString()) for cookie in cookies.values()]
        start("200 OK", [("Date", "Thu, 01 Jan 2026 00:00:00 GMT"), *headers])
        return [urllib.parse.urlencode(query, doseq=True).encode()]

    def respond(request: int) -> bytes:
        words = urllib.parse.quote(sentence(random.Random(request), 4))
        url = urllib.parse.urlsplit(f"/search?q={words}&page={request % 9}")
        text = f"Host: site\r\nAccept: */*\r\nCookie: visits={request}; theme=dark\r\n\r\n"
        headers = http.client.parse_headers(io.BytesIO(text.encode()))
        environ = {f"HTTP_{name.upper()}": value for name, value in headers.items()}
        environ.update(SERVER_PROTOCOL="HTTP/1.1", PATH_INFO=url.path, QUERY_STRING=url.query)
        out = io.BytesIO()
        wsgiref.handlers.SimpleHandler(io.BytesIO(), out, io.StringIO(), environ).run(application)
        if not out.getvalue().startswith(b"HTTP/1.0 200"):
            raise RuntimeError("the application failed")
        return out.getvalue()

    return respond


def cms() -> Site:
    """A content manager, which cleans an edited page, compares it with the last and stores it."""
    import difflib
    from html.parser import HTMLParser
    from xml.etree import ElementTree

    class Cleaner(HTMLParser):
        def __init__(self) -> None:
            super().__init__()
            self.builder = ElementTree.TreeBuilder()

        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            self.builder.start(tag, {name: value or "" for name, value in attrs if name != "style"})

        def handle_endtag(self, tag: str) -> None:
            self.builder.end(tag)

        def handle_data(self, data: str) -> None:
            self.builder.data(data)

    rng = random.Random(4)
    pages = [[sentence(rng, 5) for _ in range(5)] for _ in range(50)]

    def respond(request: int) -> bytes:
        old = pages[request % len(pages)]
        edited = list(old)
        edited[request % len(old)] = sentence(random.Random(request), 5)
        body = "".join(f'<p class="text" style="x">{html.escape(text)}</p>' for text in edited)
        cleaner = Cleaner()
        cleaner.feed(f"<div>{body}</div>")
        root = cleaner.builder.close()
        changes = difflib.unified_diff(old, [paragraph.text or "" for paragraph in root])
        return ElementTree.tostring(root) + "\n".join(changes).encode()

    return respond


SITES: dict[str, Callable[[], Site]] = {"api": api, "blog": blog, "gateway": gateway, "cms": cms}
