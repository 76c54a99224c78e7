"""The real sentry-sdk, and each framework's error handler, see what they see without Hedgerow."""

import json
import subprocess
import sys

from tests.serving.sentry_program import REQUESTS

# The status with Hedgerow, and whether its hint reaches the caller. A handler further out answers alone.
ANSWERS = {
    "fastapi": (500, False),
    "aiohttp": (500, True),
    **dict.fromkeys(
        ("fastapi-wrapped", "fastapi-no-page", "flask", "django", "aiohttp-no-page"), (503, True)
    ),
    **dict.fromkeys(("grpc", "grpc-aio"), ("UNAVAILABLE", True)),
}


def test_events_handlers_and_error_pages_are_the_same_with_and_without_hedgerow():
    ran = subprocess.run(
        [sys.executable, "-m", "tests.serving.sentry_program"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    seen = json.loads(ran.stdout)
    for name, (control, ours) in seen.items():
        has_page = "no-page" not in name and "grpc" not in name
        assert control["events"].count("HTTPStatusError") >= REQUESTS, name
        assert (control["handled"], control["page"]) == (REQUESTS * has_page, has_page), name
        assert ours == control | dict(zip(("status", "stop"), ANSWERS[name], strict=True)), name
    assert seen.keys() == ANSWERS.keys()
