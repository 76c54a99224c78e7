"""Limits that are checked before a file is parsed, so that parsing takes linear time and little stack.

`tomllib` needs time and memory that grow with the square of a dotted key's parts, both parsers recurse into
brackets, and Python converts digits in quadratic time.
"""

import re

from hedgerow._base.errors import ConfigError

MOST_KEY_PARTS = 16
DEEPEST_NESTING = 64
LONGEST_WORD = 500

# JSON's tokens are among TOML's. A string need not be closed, so that no text is ever scanned twice.
_TOKEN = re.compile(
    r"""
      "{3} (?: [^"\\]++ | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*+
    | (?P<word> [\w+-]++ )
    | (?P<dot> \. )
    | (?P<open> [\[{] )
    | (?P<close> [\]}] )
    | (?P<end> [=:,\n] )
    """,
    re.VERBOSE | re.DOTALL,
)


def check_limits(text: str) -> None:
    parts, depth = 1, 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        parts = 1 if kind in ("open", "close", "end") else parts + (kind == "dot")
        depth += (kind == "open") - (kind == "close")
        if parts > MOST_KEY_PARTS:
            fault = f"a dotted key is over the limit of {MOST_KEY_PARTS} parts"
        elif depth > DEEPEST_NESTING:
            fault = f"brackets are nested over the limit of {DEEPEST_NESTING} deep"
        elif kind == "word" and len(token[0]) > LONGEST_WORD:
            fault = f"a number or an unquoted key is over the limit of {LONGEST_WORD} characters"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise ConfigError(f"line {line}: {fault}")
