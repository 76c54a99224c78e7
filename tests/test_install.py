"""Installed outside the checkout, the package works."""

import shutil
import subprocess
import sys

import pytest

from tests.support import program
from tests.test_docs import FENCE, ROOT

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    ran = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def installed(requirements, folder):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements, cwd=folder)
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    """A repository of the files as they are now, committed or not."""
    git, source = program("git"), tmp_path / "source"
    for name in ("core", "interceptors", "middleware", "audit"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        run(git, *command, cwd=source)
    return f"git+{source.as_uri()}"


# Serves the example one request, beside a catalog that fails twice.
README_DRIVER = """
import asyncio, http.server, threading
import hedgerow_grpc

arrivals = []

class Catalog(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        arrivals.append(int(self.headers["x-request-timeout-ms"]))
        self.send_response(503 if len(arrivals) < 3 else 200)
        self.end_headers()
        self.wfile.write(b'"in stock"')

server = http.server.HTTPServer(("127.0.0.1", 0), Catalog)
threading.Thread(target=server.serve_forever, daemon=True).start()
catalog.base_url = f"http://127.0.0.1:{server.server_port}"
hedgerow_http.intercept_client(
    shopper := httpx.AsyncClient(transport=httpx.ASGITransport(app)), hedgerow.Policy(retry=None)
)
print(asyncio.run(shopper.get("http://shop.test/products/spade")).json(), len(arrivals), max(arrivals) < 5000)
"""


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_readmes_first_example_runs(source, request, tmp_path):
    found = request.getfixturevalue(source)
    url = found.as_uri() if source == "wheel" else found
    python = installed([f"hedgerow[grpc,httpx] @ {url}", "fastapi"], tmp_path)
    blocks = FENCE.findall((ROOT / "README.md").read_text())
    example = next(code for _, language, code in blocks if language == "python")
    assert run(python, "-c", example + README_DRIVER, cwd=tmp_path) == "in stock 3 True\n"


def test_the_core_needs_no_grpc_or_http_library(wheel, tmp_path):
    python = installed([wheel], tmp_path)
    run(python, "-c", "import hedgerow, hedgerow.testing, hedgerow_http; hedgerow.Policy()", cwd=tmp_path)
    assert "check" in run(python.with_name("hedgerow"), "--help", cwd=tmp_path)
    assert len(list((tmp_path / "venv").glob("lib/*/site-packages/hedgerow*/py.typed"))) == 4
    (tmp_path / "job.py").write_text("print('ran')")
    for target, clean in ((["job.py"], "All checks passed"), (["--", python, "job.py"], "Found 0 faults")):
        assert clean in run(python.with_name("hedgerow"), "audit", *target, cwd=tmp_path)
    redis = "import hedgerow_http as h\nasync def app(scope, receive, send): ...\n"
    redis += "h.IdempotencyMiddleware(app, store='redis://127.0.0.1', caller=str, service='shop')"
    for extra, code in {
        "grpc": "import hedgerow_grpc",
        "sqlalchemy": "import hedgerow.sqlalchemy",
        "psycopg": "import hedgerow.psycopg",
        "django": "import hedgerow.django",
        "celery": "import hedgerow.celery",
        "redis": redis,
    }.items():
        failed = subprocess.run([python, "-c", code], cwd=tmp_path, capture_output=True, text=True)
        assert f"hedgerow[{extra}]" in failed.stderr
