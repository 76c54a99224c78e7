"""What the caller of a write is told when a call of its handler's gives up."""

import pytest

from hedgerow._base.outcome import GiveUp, mark
from hedgerow.adapter import Request, Server


@pytest.mark.parametrize(
    ("keyed", "hints"), [(True, {"retry-after": "7"}), (False, {"x-should-retry": "false"})]
)
def test_a_write_is_safe_to_repeat_only_if_its_handler_is_keyed(keyed, hints):
    mark(error := ConnectionError(), GiveUp("deadline", "unavailable", wait=7))
    with Request(Server("http"), {}, method="POST", declared="write") as request:
        if keyed:
            request.deadline.begin_keyed()
        headers = dict(request.answer_for(error).headers)
    assert {name: headers[name] for name in ("retry-after", "x-should-retry") if name in headers} == hints
