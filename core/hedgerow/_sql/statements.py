"""What can be told of a statement from its text."""

import re
from typing import Any

_FIRST_WORD = re.compile(r"(?:[\s(]+|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
# Comments, strings of each kind, and quoted names other than the setting's.
_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|\be'(?:[^'\\]|\\.|'')*+'?|'[^']*'?|("statement_timeout")|"[^"]*"?"""
    r"|(?<![\w$])(\$(?!\d)\w*\$).*?(?:\2|\Z)",
    re.DOTALL,
)
_PREPARES_COMMIT = re.compile(r"prepare\s+transaction\b")
_SETS_TIMEOUT = re.compile(r"(?:^|;)\s*(?:re)?set\s+(?:(?:local\s+|session\s+)?\"?statement_timeout|all\b)")
_ENDINGS = ("rollback", "abort", "commit", "end")
BOUNDARIES = ("savepoint", "begin", "start", "discard")
_QUERIES = ("select", "insert", "update", "delete", "merge", "with", "values", "table")
# A statement that starts with any other word does more than SELECT. So may a WITH or an EXPLAIN.
_CHANGE_NOTHING = (
    *("", "select", "values", "table", "with", "explain", "declare", "fetch", "move", "close"),
    *("show", "set", "reset", "release", *_ENDINGS, *BOUNDARIES),
)
_CHANGES_DATA = re.compile(r"\b(?:(?<!for )(?<!key )update|insert|delete|merge)\b")


class Statement:
    """`text` is in lower case, and starts at `word`. It may hold several statements."""

    def __init__(self, sql: str, parameters: object = None) -> None:
        first = _FIRST_WORD.match(sql)
        assert first is not None
        self.word, self.text = first[1].lower(), sql[first.start(1) :].lower()
        self._parameters = parameters

    def _code(self) -> str:
        return _NOT_CODE.sub(r" \1", self.text)

    def ends_transaction(self) -> bool:
        return self.word in _ENDINGS or bool(_PREPARES_COMMIT.match(self.text))

    def is_one_query(self) -> bool:
        return self.word in _QUERIES and ";" not in self._code().rstrip("; \t\r\n")

    def changes_data(self) -> bool:
        return any(
            part.word not in _CHANGE_NOTHING
            or (part.word in ("with", "explain") and _CHANGES_DATA.search(part.text))
            for part in map(Statement, self._code().split(";"))
        )

    def sets_timeout(self) -> bool:
        if not any(sign in self.text for sign in ("set_config", "statement_timeout", "reset")):
            return False
        code = self.text if self.word == "do" else self._code()  # the string of a DO is run
        if "set_config" in code and "statement_timeout" in f"{self.text}{self._parameters}":
            return True
        return bool(_SETS_TIMEOUT.search(code))


def text_of(query: Any, connection: object) -> str:
    """psycopg and psycopg2 also take bytes, composed queries and template strings."""
    if hasattr(query, "as_string"):
        return str(query.as_string(connection))
    return (
        query.decode("latin-1") if isinstance(query, bytes) else " ".join(getattr(query, "strings", [query]))
    )
