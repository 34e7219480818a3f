"""A MkDocs hook that turns LaTeX into MathML, so that equations need no script and no network."""

import html
import re

from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content, **_):
    return _EQUATION.sub(_mathml, content)


def _mathml(match):
    display = "block" if match[1] == "div" else "inline"
    return convert(html.unescape(match[2]), display=display)
