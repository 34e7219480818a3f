"""A Griffe extension that fences doctests, which Markdown would otherwise take for quotations."""

import re

import griffe

_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(_fenced, obj.docstring.value)


def _fenced(match):
    return "```pycon\n" + re.sub(r" +# doctest:.*", "", match[0]) + "\n```"
