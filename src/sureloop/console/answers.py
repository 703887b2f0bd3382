"""A model's answer as HTML. It is Markdown that can load nothing and hide nothing."""

import re
from collections.abc import Callable, Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from sureloop import Call
from sureloop.console.formats import direction, exact, spelled_out

MAX_MARKDOWN_CHARS = 20_000  # A longer answer is cut, and its page links to the whole of it.

# [2], [2 ok] or [CALL_ID ok]. The number is the call's position in the run, from 1.
_CITATION = re.compile(r"\[(\w{1,40})(?: ([a-z_]+))?\]")
# An address with a name before the host, as in https://bank.example@other.example, is no link.
_ADDRESS = re.compile(r"https?://[^/?#@]+([/?#]|$)|mailto:", re.IGNORECASE)
_DIRECTED = ("p", "li", "ul", "ol", "blockquote", "td", "th", "h3")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_ADDRESS.match(url))


# A reference definition is invisible, and could turn a citation into a link to anywhere.
_PARSER = (
    _Parser("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["image", "reference"])
)


def markdown(text: str, calls: Sequence[Call], call_url: Callable[[Call], str]) -> Markup:
    """Render `text`, with each citation of one of `calls` as a link to that call."""
    named = {str(n): (n, call) for n, call in enumerate(calls, 1)}
    named |= {call.id: (n, call) for n, call in named.values()}

    def cited(words: str) -> Iterator[Markup]:
        start = 0
        for label in _CITATION.finditer(words):
            number, call = named.get(label[1], (0, None))
            if call and label[2] in (None, call.outcome):
                yield spelled_out(words[start : label.start()])
                shown = f"{number} {label[2]}" if label[2] not in (None, "ok") else number
                link = Markup('<a class="citation" href="{}" title="{}">[{}]</a>')
                yield link.format(call_url(call), call.tool, shown)
                start = label.end()
        yield spelled_out(words[start:])

    return Markup().join(_blocks(_PARSER.parse(text[:MAX_MARKDOWN_CHARS]), cited))


def _blocks(tokens: list[Token], cited: Callable[[str], Iterator[Markup]]) -> Iterator[Markup]:
    for at, token in enumerate(tokens):
        # The page has its own first two levels of headings.
        tag = "h3" if token.type.startswith("heading") else token.tag
        if token.type == "inline":
            yield from _inline(token.children or [], cited)
        elif token.type in ("fence", "code_block"):
            yield Markup("<pre>{}</pre>").format(exact(token.content.rstrip("\n")))
        elif token.hidden:
            continue
        elif token.nesting < 0:
            yield Markup(f"</{tag}>")
        elif tag in _DIRECTED:
            first = next((t.content for t in tokens[at : at + 4] if t.type == "inline"), "")
            start = (
                Markup(' start="{}"').format(token.attrs["start"]) if "start" in token.attrs else ""
            )
            yield Markup(f'<{tag} dir="{direction(first)}"{start}>')
        else:
            yield Markup(f"<{tag}>")


def _inline(tokens: list[Token], cited: Callable[[str], Iterator[Markup]]) -> Iterator[Markup]:
    link = None
    for at, token in enumerate(tokens):
        if token.type == "text":
            yield from [spelled_out(token.content)] if link else cited(token.content)
        elif token.type == "code_inline":
            yield Markup("<code>{}</code>").format(exact(token.content))
        elif token.type == "link_open":
            link = token.attrs["href"]
            yield Markup('<a href="{}" target="_blank" rel="noreferrer nofollow">').format(link)
        elif token.type == "link_close":
            yield Markup("</a>")
            if (tokens[at - 2].type, tokens[at - 1].content) != ("link_open", link):
                yield Markup(' <span class="address" dir="ltr">({})</span>').format(link)
            link = None
        else:  # Emphasis, or a line break.
            yield Markup(f"<{'/' if token.nesting < 0 else ''}{token.tag}>")
