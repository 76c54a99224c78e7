"""Options, settings, formats and bad input."""

import json
import os
import sys

import pytest

FAULT = "import requests\nrequests.get('https://user:secret@example.com/?token=secret')\n"


def test_text_names_the_place_the_harm_and_both_fixes_and_quotes_no_source(audit):
    status, output = audit({"job.py": FAULT})
    first, fix, ours, _, total = output.splitlines()
    assert first.startswith("job.py:2: no-timeout ") and "hangs" in first
    assert "timeout=" in fix and "hedgerow run" in ours
    assert (status, total) == (1, "Files: 1; not read: 0. Found 1 fault.")
    assert "secret" not in output


def test_clean_source_passes(audit):
    assert audit({"job.py": "print(1)"}) == (0, "Files: 1; not read: 0. All checks passed!\n")


def test_nothing_passes_when_nothing_was_read(audit):
    files = {"job.py": FAULT, "pyproject.toml": "[tool.hedgerow.audit]\nexclude = ['job.py']"}
    assert audit(files, "job.py") == (0, "Files: 0; not read: 0. Found 0 faults.\n")


def test_sarif_has_what_the_specification_requires(audit, tmp_path):
    audit({"my jobs/é.py": FAULT, "broken.py": "("}, ".", "--format=sarif", "--output=out.sarif")
    log = json.loads((tmp_path / "out.sarif").read_text())
    [run], [result] = log["runs"], log["runs"][0]["results"]
    assert log["version"] == "2.1.0" and run["tool"]["driver"]["name"]
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert "timeout" in result["message"]["text"]
    place = {"artifactLocation": {"uri": "my%20jobs/%C3%A9.py"}, "region": {"startLine": 2}}
    assert result["locations"] == [{"physicalLocation": place}]
    [invocation] = run["invocations"]
    assert invocation["executionSuccessful"] is False
    assert "broken.py" in invocation["toolExecutionNotifications"][0]["message"]["text"]


def test_unreadable_files_are_named_and_counted_and_the_rest_are_read(audit):
    bad = {
        "broken.py": "def (",
        "future.py": "lazy async import x",
        "binary.py": b"\0\xff",
        "deep.py": "x = " + "1 + " * 100_000 + "1",
        "generated.py": "x = 1\n" * 400_000,
    }
    status, output = audit(bad | {"job.py": f"import broken\nbroken.get()\n{FAULT}"})
    assert all(f"error: {name} was not read" in output for name in bad)
    assert status == 1 and "Files: 6; not read: 5. Found 1 fault." in output
    assert audit({}, "broken.py")[0] == audit({}, "missing.py")[0] == 2


@pytest.mark.parametrize(
    "source",
    [
        f"\ufeff# é\n{FAULT}".encode(),
        f"# coding: latin-1\n{FAULT}# é\n".encode("latin-1"),
        f"# é\n{FAULT}".replace("\n", "\r\n").encode(),
    ],
)
def test_any_encoding_that_python_takes_is_read(audit, source):
    _, output = audit({"job.py": source + b"requests.get('')  # noqa: S113"})
    assert output.startswith("job.py:3: no-timeout") and "Found 1 fault." in output


def test_link_loops_pipes_and_environments_are_passed_over(audit, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.py").symlink_to("self.py")
    os.mkfifo(tmp_path / "pipe.py")
    files = {
        "env/pyvenv.cfg": "",
        "env/bin/x.py": FAULT,
        ".tox/x.py": FAULT,
        "job.py": "import pipe\npipe.get()",
    }
    assert audit(files) == (0, "Files: 1; not read: 0. All checks passed!\n")


def test_a_file_that_takes_too_long_is_named(audit, monkeypatch):
    monkeypatch.setattr("hedgerow_audit.reading.files._SECONDS_FOR_A_FILE", 0.05)
    status, output = audit({"generated.py": "x = make()\nx.get()\n" * 10_000})
    assert status == 2 and "generated.py was not read: it takes too long" in output


def test_a_long_read_shows_progress_only_on_a_terminal(audit, monkeypatch):
    assert "Reading" not in audit({f"{number}.py": "" for number in range(200)})[1]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Reading file 200 of 200" in audit({})[1]


@pytest.mark.parametrize(
    ("table", "left"),
    [
        ("", 3),
        ("select = ['broad-retry']", 0),
        ("ignore = ['no-timeout']", 0),
        ("exclude = ['./app/old/']", 2),
        ("exclude = ['old', 'test_*.py']", 1),
    ],
)
def test_pyproject_selects_rules_and_excludes_paths(audit, monkeypatch, tmp_path, table, left):
    files = dict.fromkeys(["app/job.py", "app/old/job.py", "app/test_job.py"], FAULT)
    audit(files | {"pyproject.toml": f"\ufeff[tool.hedgerow.audit]\r\n{table}", "app/pyproject.toml": ""})
    monkeypatch.chdir(tmp_path / "app")
    assert len(json.loads(audit({}, ".", "--format=json")[1])["findings"]) == left


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("select = ['no_timeout']", "'no_timeout'; the rules are no-timeout"),
        ("exclude = 'tests'", "exclude must be a list"),
        ("excludes = []", "'excludes'; expected"),
        ("select = [", "pyproject.toml: "),
    ],
)
def test_bad_settings_name_their_cause(audit, table, cause):
    status, output = audit({"pyproject.toml": f"[tool.hedgerow.audit]\n{table}"})
    assert status == 2 and cause in output


@pytest.mark.parametrize(
    "arguments", [["--"], [".", "--", "true"], ["--deadline=5", "."], ["--deadline=0", "--", "x"]]
)
def test_bad_arguments_are_refused(audit, arguments):
    with pytest.raises(SystemExit, match="2"):
        audit({}, *arguments)


def test_a_command_that_cannot_be_watched_does_not_pass(audit, tmp_path):
    for command, cause in (("no-such-program", "no-such-program"), ("true", "started no Python")):
        status, output = audit({}, "--", command)
        assert status == 2 and cause in output
    assert audit({}, "--output=missing/report", "--", "touch", "ran")[0] == 2
    assert not (tmp_path / "ran").exists()
