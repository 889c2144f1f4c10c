"""Users' text, made safe to print: a file name or label must not move the cursor, forge a line or reorder one."""

import re

from darkserve.redaction import redact

# Control codes, line separators, the marks that override the direction of text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""One line, with escapes such as `\x1b` and `\n` written out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """`printable` for a message, with no address's secrets. Later lines are indented, so none passes for a message."""
    return "\n  ".join(map(printable, redact(text).split("\n")))
