"""Hedgerow's own format, and what both formats share."""

import pytest

import hedgerow
from hedgerow import Breaker, Budget, Hedge, Policy, Retry
from tests.support.adapters import pattern
from tests.support.witness import DOWN

EVERYTHING = """\
# Café's policies
["*"]

["shop.Catalog/Get"]
timeout = "2s"
attempt_timeout = "250ms"
safety = "read"
retry = { attempts = 4, initial_backoff = "10ms", max_backoff = 1, multiplier = 3, on = ["UNAVAILABLE", 503] }
hedge.delay = "20ms"
hedge.percentile = 99
hedge.attempts = 3
budget = { ratio = 0, reserve = 60, window = "1m" }

["shop.Catalog/Get".breaker]
failure_ratio = 0.25
min_calls = 5
window = "30s"
consecutive = 3
cooldown = "1h"

["GET /items/*"]
hedge = true
breaker = true
retry = { jitter = "equal", max_wait = "5s" }

["POST /orders"]
retry = false
budget = false
"""

LOADED = {
    "*": Policy(),
    "shop.Catalog/Get": Policy(
        timeout=2,
        attempt_timeout=0.25,
        safety="read",
        retry=Retry(attempts=4, initial_backoff=0.01, max_backoff=1, multiplier=3, on=["UNAVAILABLE", 503]),
        hedge=Hedge(delay=0.02, percentile=99, attempts=3),
        budget=Budget(ratio=0, reserve=60, window=60),
        breaker=Breaker(failure_ratio=0.25, min_calls=5, window=30, consecutive=3, cooldown=3600),
    ),
    "GET /items/*": Policy(hedge=Hedge(), breaker=Breaker(), retry=Retry(jitter="equal", max_wait=5)),
    "POST /orders": Policy(retry=None, budget=None),
}


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING,
        "\ufeff" + EVERYTHING,
        EVERYTHING.replace("\n", "\r\n"),
        EVERYTHING.replace('"UNAVAILABLE"', '"Unavailable"'),
        EVERYTHING.replace('"UNAVAILABLE"', "14"),
        *(EVERYTHING.replace('"250ms"', time) for time in ("0.25", '"0.25s"', '".25s"', '"250 ms"')),
    ],
    ids=range(9),
)
def test_every_setting_loads_however_it_was_saved(load, text):
    assert load(text) == LOADED


async def test_a_loaded_file_drives_every_client(adapter, load, connect, witness):
    witness.script(then=DOWN)
    client = connect(load(f'["{pattern(adapter, "write")}"]\nsafety = "idempotent"\nretry.attempts = 2'))
    assert (await client.write()).answer == "unavailable"
    assert witness.count == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timout = 1", "timout is not a setting; did you mean 'timeout'?"),
        ("attemptTimeout = 1", "attemptTimeout is not a setting; did you mean 'attempt_timeout'?"),
        ("retry.atempts = 1", "retry.atempts is not a setting; did you mean 'attempts'?"),
        ("attempts = 1", "attempts is not a setting; did you mean 'retry.attempts'?"),
        ("retry.timeout = 1", "retry.timeout is not a setting; it belongs directly under the pattern"),
        ("hedge.x = 1", "hedge.x is not a setting; expected one of delay, percentile, attempts"),
        ("fallback = 'f'", "fallback is not a setting; a fallback is a function"),
        ("timeout = '250'", "timeout must be seconds, such as 0.25, or a time in ms"),
        ("timeout = '0,25s'", "timeout must be seconds"),
        ("timeout = '0s'", "timeout must be a finite number above 0"),
        ("timeout = nan", "timeout must be a finite number above 0, not nan"),
        ("timeout = true", "timeout must be a finite number above 0, not True"),
        ("timeout = 00:00:05", "timeout must be a finite number above 0"),
        ("retry = 3", "retry must be true, false or a table of settings, not 3"),
        ("retry.attempts = 0", "retry.attempts must be a whole number of at least 1, not 0"),
        (f"retry.attempts = {10**400}", "retry.attempts must be within TOML's 64 bits"),
        ("retry.on = { UNAVAILABLE = false }", "retry.on must be a list of statuses"),
        ("retry.on = ['UNAVALABLE']", "retry.on holds 'UNAVALABLE'; expected a gRPC error code"),
        ("safety = ['read']", "safety must be one of 'read', 'idempotent', 'keyed', 'write'"),
    ],
    ids=lambda text: text[:25],
)
def test_a_mistake_names_the_file_the_key_and_what_was_expected(refusal, line, message):
    assert refusal(f'["GET /a"]\n{line}').startswith(f'["GET /a"] {message}')


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", None, "holds no policy"),
        ("timeout = 1", None, "'timeout' must be inside the table of a pattern"),
        ("[retry]\nattempts = 1", None, "'retry' must be inside the table of a pattern"),
        ('["get /a"]', None, "malformed pattern 'get /a'"),
        ('["*"]\ntimeout = 2s', None, "line 2"),
        ('["*"]\n["*"]', None, "not valid TOML"),
        (EVERYTHING.encode("utf-16"), None, "save the file as UTF-8"),
        (EVERYTHING, "policy.yaml", "must end in .toml, or in .json"),
        ("", "a.json", "not valid JSON"),
        ("[]", "a.json", "a service config must be an object"),
        ('{"methodConfig": [], "methodConfig": []}', "a.json", "'methodConfig' appears twice"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_config_is_refused(refusal, content, name, message):
    assert message in refusal(content, name)


DOTTED = ".".join("a" * 20_000)
PAST_A_LIMIT = {
    "dotted-key": (f"{DOTTED} = 1", "16 parts"),
    "quoted-parts": (" . ".join(['"a="', "'#'"] * 10_000) + " = 1", "16 parts"),
    "table-header": (f"[{DOTTED}]", "16 parts"),
    "array-header": (f"[[{DOTTED}]]", "16 parts"),
    "inline-key": (f"a = {{ {DOTTED} = 1 }}", "16 parts"),
    "after-long-strings": (f'a = {{ b = """\\""""", c = \'\'\'"\'\'\'\', {DOTTED} = 1 }}', "16 parts"),
    "arrays": ("a = " + "[" * 5000, "64 deep"),
    "inline-tables": ("a = " + "{ a = " * 5000, "64 deep"),
    "digits": ("a = " + "9" * 500_000, "500 characters"),
    "hexadecimal": ("a = 0x" + "f" * 500_000, "500 characters"),
    "arrays.json": ("[" * 100_000, "64 deep"),
    "objects.json": ('{"]}":' * 100_000, "64 deep"),
    "digits.json": ("9" * 500_000, "500 characters"),
}


@pytest.mark.parametrize("shape", PAST_A_LIMIT)
def test_a_shape_that_is_slow_to_parse_is_refused_by_its_limit(refusal, shape):
    text, limit = PAST_A_LIMIT[shape]
    message = refusal(f"\n{text}", shape if "." in shape else None)
    assert message.startswith("line 2: ") and f"over the limit of {limit}" in message


def test_comments_and_strings_count_toward_no_limit(load):
    noise = "a." * 100 + "[" * 100 + "9" * 1000
    assert load(f"# it's {noise}\n[\"GET /{noise}\"]\n['PUT /{noise}']").keys() == {
        f"GET /{noise}",
        f"PUT /{noise}",
    }
    assert load({"loadBalancingConfig": [f'\\"{noise}', *[[0.5]] * 100]}).keys() == {"*"}


def test_over_a_megabyte_is_refused_unread(load, refusal, save):
    assert load('["*"]'.ljust(1_000_000)) == {"*": Policy()}
    assert "1 MB" in refusal('["*"]'.ljust(1_000_001))
    with (path := save("")).open("wb") as sparse:
        sparse.truncate(2**40)
    with pytest.raises(hedgerow.ConfigError, match="1 MB"):
        hedgerow.load(path)
    path.unlink()


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.toml"):
        hedgerow.load(str(tmp_path / "absent.toml"))
