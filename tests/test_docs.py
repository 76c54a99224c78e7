"""Every code block of the README and the docs is run, type-checked or loaded."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import hedgerow

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "examples/README.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
TUTORIAL = ROOT / "docs" / "tutorial.md"  # its blocks build on each other, so test_tutorial.py runs them
FENCE = re.compile(r"(<!-- type-checked only -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(*languages, runnable=False):
    return [
        pytest.param(language, code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (only_typed, language, code) in enumerate(FENCE.findall(page.read_text()), 1)
        if page != TUTORIAL and language in languages and not (runnable and only_typed)
    ]


@pytest.mark.parametrize(("language", "code"), blocks("python", runnable=True))
def test_python_runs(language, code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    ran = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


def test_python_type_checks(tmp_path):
    for block in blocks("python"):
        (tmp_path / f"{block.id.replace('-', '_')}.py").write_text(block.values[1])
    command = [sys.executable, "-m", "mypy", "--check-untyped-defs", "--follow-imports=silent", "."]
    command += ["--disable-error-code=import-untyped", "--cache-dir", os.devnull]
    # The vendors' SDKs take a minute to analyse. Their examples are run instead.
    vendors = "openai.*,anthropic.*,google.cloud.*,google.auth.*,google.api_core.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{vendors}]\nfollow_imports = skip\n")
    checked = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "MYPYPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(("language", "code"), blocks("toml", "json"))
def test_configuration_loads(language, code, tmp_path):
    (path := tmp_path / f"example.{language}").write_text(code)
    assert hedgerow.load(path)


@pytest.mark.parametrize(("language", "code"), blocks("sh", "bash", "console"))
def test_commands_name_real_targets_and_modules(language, code):
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert set(re.findall(r"\bmake ([\w-]+)", code)) <= set(targets)
    for module in re.findall(r"-m ((?:examples|benchmarks)[\w.]*)", code):
        path = ROOT / module.replace(".", "/")
        assert path.is_dir() or path.with_suffix(".py").is_file()
    assert language == "console" or subprocess.run(["bash", "-n"], input=code, text=True).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
