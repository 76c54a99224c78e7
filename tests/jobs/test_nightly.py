"""The careful nightly job. The demo's test kills it and runs it again."""

from examples.nightly.mocks import serving
from tests.audit.conftest import audit, start  # noqa: F401
from tests.test_docs import ROOT


def test_the_audit_finds_nothing_in_it(start, audit):  # noqa: F811
    with serving() as mocks:
        _, report = start(
            "-m", "examples.nightly.careful", options=["--deadline=600"], env=mocks.environment, cwd=ROOT
        )
        ran = report()
    assert (ran["status"], ran["findings"]) == (0, []) and len(ran["calls"]) >= 4
    assert mocks.writes.total() == 6 and mocks.objects == {"/reports/nightly.txt": b"A quiet day."}
    status, output = audit({}, str(ROOT / "examples/nightly/careful.py"))
    assert status == 0 and "All checks passed" in output
