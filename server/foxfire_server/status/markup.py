"""HTML in which text stays text: only what `element` has made is left unescaped."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Text that is HTML already."""


def element(tag: str, *children: str, **attributes: str) -> Markup:
    """An attribute's name loses its last underscore, as in `class_`, and has dashes for its others."""
    names = (name.removesuffix("_").replace("_", "-") for name in attributes)
    given = "".join(f' {name}="{html.escape(value)}"' for name, value in zip(names, attributes.values(), strict=True))
    inner = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{tag}{given}>{inner}</{tag}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = element("tr", *(element("th", each) for each in headings))
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows)
    return element("div", element("table", head, *body), class_="table")
