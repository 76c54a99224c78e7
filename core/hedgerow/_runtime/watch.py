"""`load`, and the policies that follow their file. A background thread reads it, so calls do not wait."""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, overload

from hedgerow._base.errors import ConfigError
from hedgerow._base.shared import notice_fork, start_in_each_process
from hedgerow._base.validation import check_flag
from hedgerow._policy import files
from hedgerow._policy.patterns import PolicySource, PolicyTable
from hedgerow._policy.settings import Policy
from hedgerow._runtime import timers, workers

logger = logging.getLogger("hedgerow")

# The seconds between two looks at a file.
INTERVAL = 1.0
# A change is adopted once this many more looks find the file the same. One that got shorter may be half
# written, so it needs more.
_SETTLED, _SETTLED_IF_SHORTER = 1, 10
_END_MARK = b"# end"


@overload
def load(path: str | os.PathLike[str], *, watch: Literal[False] = False) -> dict[str, Policy]: ...
@overload
def load(path: str | os.PathLike[str], *, watch: bool) -> Mapping[str, Policy]: ...
def load(path: str | os.PathLike[str], *, watch: bool = False) -> Mapping[str, Policy]:
    """Read a mapping from pattern to `Policy`: Hedgerow's `.toml`, or a gRPC service config in `.json`.

    Unusable contents raise `ConfigError`, and a file that cannot be opened raises `OSError`.

    Args:
        path: The file, of at most 1 MB. Its suffix decides the format.
        watch: Give a read-only mapping that follows the file, within about 2 s, as do the clients that are
            given it. If the file later breaks or goes, an error is logged and the last good policies stand.
    """
    check_flag("watch", watch)
    return WatchedPolicies(Path(path).absolute()) if watch else files.load(path)


class _Contents(NamedTuple):
    """The bytes are compared, and not the time stamps: a link's swap or a quick rewrite may keep those."""

    data: bytes
    inode: int

    @classmethod
    def of(cls, file: Path) -> "_Contents":
        with file.open("rb") as stream:
            return cls(stream.read(files.LARGEST_FILE + 1), os.fstat(stream.fileno()).st_ino)


class WatchedPolicies(PolicySource, Mapping[str, Policy]):
    """The watch ends when neither the program nor a client holds this any longer."""

    def __init__(self, file: Path, good: _Contents | None = None) -> None:
        self._file = file
        self._good = good or _Contents.of(file)
        super().__init__(PolicyTable(files.parse(file, self._good.data)))
        self._seen: _Contents | str = self._good  # at the latest look; text says why it could not be read
        self._looks = 0  # since that changed
        self._judged = True
        self._refused = False
        start_in_each_process(self._start)

    def _start(self) -> None:
        # Nobody has looked since a fork, and the first call must not go by an old policy.
        for _ in range(1 + _SETTLED):
            self._look()
        _look_later(weakref.ref(self))

    def __getitem__(self, pattern: str) -> Policy:
        notice_fork()
        return self.table.matches[pattern].policy

    def __iter__(self) -> Iterator[str]:
        notice_fork()
        return iter(self.table.matches)

    def __len__(self) -> int:
        return len(self.table.matches)

    def __repr__(self) -> str:
        return f"hedgerow.load({str(self._file)!r}, watch=True)"

    def __reduce__(self) -> tuple[type["WatchedPolicies"], tuple[Path, _Contents]]:
        """What `copy` or `pickle` makes has a watch of its own, and starts from the last good policies."""
        return WatchedPolicies, (self._file, self._good)

    def _look(self) -> None:
        seen: _Contents | str
        try:
            seen = _Contents.of(self._file)
        except OSError as error:
            seen = f"{self._file}: {error.strerror}"
        if seen != self._seen:
            self._seen, self._looks, self._judged = seen, 0, False
            return
        self._looks += 1
        if self._judged or self._looks < _SETTLED:
            return
        try:
            if isinstance(seen, str):
                raise ConfigError(seen)
            self._judged = self._adopt(seen)
        except ConfigError as error:
            self._judged = self._refused = True
            fields = {"file.path": str(self._file)}
            logger.error("%s; the last good policy stays in force", error, extra=fields)

    def _adopt(self, new: _Contents) -> bool:
        """False if it is too early to tell whether the file is whole."""
        old = self._good
        if new.data != old.data:
            policies = files.parse(self._file, new.data)
            if self._file.suffix.lower() == ".toml":  # JSON that is cut short never parses
                self._check_ending(new.data)
                shorter = old.data.startswith(new.data) or not policies.keys() >= self.keys()
                if shorter and new.inode == old.inode and self._looks < _SETTLED_IF_SHORTER:
                    return False
            self.table = PolicyTable(policies)
            logger.info("%s: its new policy is in force", self._file, extra={"file.path": str(self._file)})
        elif self._refused:
            logger.info("%s: it is as it was before", self._file, extra={"file.path": str(self._file)})
        self._good, self._refused = new, False
        return True

    def _check_ending(self, data: bytes) -> None:
        """`timeout = 1` may be the start of `timeout = 15`, so a file must end as the last good one did."""
        good = self._good.data
        if good.rstrip().endswith(b"\n" + _END_MARK) and not data.rstrip().endswith(b"\n" + _END_MARK):
            raise ConfigError(f"{self._file}: it looks half written, as its last line is no longer '# end'")
        if good.endswith(b"\n") and not data.endswith(b"\n"):
            raise ConfigError(f"{self._file}: it looks half written, as it no longer ends with a line break")


def _look_later(reference: "weakref.ref[WatchedPolicies]") -> None:
    """The next look is set only after one ends, so a file system that hangs holds one thread."""

    def look() -> None:
        if (watched := reference()) is not None:
            try:
                watched._look()
            finally:
                _look_later(reference)

    timers.call_later(INTERVAL, lambda: workers.submit(look))
