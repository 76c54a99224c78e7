"""Which service configs are valid, and what is read from them."""

import json

import pytest

from hedgerow import Budget
from hedgerow._policy.a6 import Throttle
from tests.policy.configs import SERVICE, config, entry, hedging, retrying

WHOLE_SERVICE = f"{SERVICE}/*"


@pytest.mark.parametrize("codes", [["unavailable"], ["Unavailable"], [14], [14, "UNAVAILABLE", "OK", 0]])
def test_codes_are_numbers_or_names_in_any_case(load, codes):
    assert load(config(entry(retrying(retryableStatusCodes=codes)))) == load(config(entry(retrying())))
    assert load(config(entry(hedging(nonFatalStatusCodes=codes)))) == load(config(entry(hedging())))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_loads_however_it_was_saved(load, encoding):
    document = config(entry(retrying(), timeout="1s"))
    saved = json.dumps(document, indent=2).replace("\n", "\r\n").encode(encoding)
    assert load(saved, "SERVICE.JSON") == load(document)


@pytest.mark.parametrize(
    ("text", "seconds"), [("3s", 3), (".01s", 0.01), ("1.000000001s", 1.000000001), ("0s", None)]
)
def test_durations(load, text, seconds):
    assert load(config(entry(timeout=text)))[WHOLE_SERVICE].timeout == seconds


@pytest.mark.parametrize(("given", "attempts"), [(2, 2), ("4", 4), (4.0, 4), (6, 5), (2**32, 5)])
def test_attempts_over_five_are_lowered(load, given, attempts):
    assert load(config(entry(retrying(maxAttempts=given))))[WHOLE_SERVICE].retry.attempts == attempts
    assert load(config(entry(hedging(maxAttempts=given))))[WHOLE_SERVICE].hedge.attempts == attempts


@pytest.mark.parametrize(("given", "kept"), [(0.5466, 0.546), (1.001, 1.001), (0.001, 0.001), (2, 2)])
def test_the_token_ratio_is_cut_to_three_decimals(load, given, kept):
    assert load(config(tokens=1000, ratio=given))["*"].throttle == Throttle(max_tokens=1000, token_ratio=kept)


def test_without_throttling_the_default_budget_stays(load):
    policy = load(config(entry(retrying())))[WHOLE_SERVICE]
    assert (policy.throttle, policy.budget) == (None, Budget())


@pytest.mark.parametrize("name", [{}, {"service": None}, {"service": "", "method": ""}])
def test_missing_null_and_empty_names_are_alike(load, name):
    assert load(config({"name": [name], "timeout": "1s"}))["*"].timeout == 1


def test_an_entry_may_have_many_names_or_none(load):
    names = [{"service": "a.B", "method": "C"}, {"service": "a.D", "method": ""}]
    loaded = load(config({"name": names, "timeout": "1s"}, {"name": [], "timeout": "2s"}, {"timeout": "3s"}))
    assert {key: policy.timeout for key, policy in loaded.items()} == {"a.B/C": 1, "a.D/*": 1, "*": None}


def test_the_channels_fields_pass_in_silence(load, caplog):
    document = config(entry(retrying(), maxRequestMessageBytes=1024))
    document |= {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
    assert load(document) == load(config(entry(retrying())))
    assert not caplog.records


def test_an_unknown_field_is_ignored_with_a_warning(load, caplog):
    assert load(config(entry(retryPolcy={}))) == load(config(entry()))
    (message,) = caplog.messages
    assert "service.json" in message
    assert message.endswith("'methodConfig[0].retryPolcy'; did you mean 'retryPolicy'?")


RETRY_MISTAKES = {
    "maxAttempts": [None, 1, 2.5, True, "many", float("nan"), 10**400],
    "initialBackoff": [None, "0s", "-1s", "100ms", 1, "1", "1.0000000001s", "315576000001s"],
    "maxBackoff": [None, "0s"],
    "backoffMultiplier": [None, 0, -1, float("inf")],
    "retryableStatusCodes": [None, [], "UNAVAILABLE", ["UNAVALABLE"], [17], [503], [True], [None]],
}
HEDGING_MISTAKES = {"maxAttempts": [None, 1], "hedgingDelay": ["5ms"], "nonFatalStatusCodes": [14, ["?"]]}
MISTAKES = [
    *(
        (config(entry(build(**{key: value}))), f"methodConfig[0].{next(iter(build()))}.{key}")
        for build, mistakes in ((retrying, RETRY_MISTAKES), (hedging, HEDGING_MISTAKES))
        for key, values in mistakes.items()
        for value in values
    ),
    *((config(tokens=tokens), "retryThrottling.maxTokens") for tokens in (0, -1, 1001)),
    *((config(tokens=10, ratio=ratio), "retryThrottling.tokenRatio") for ratio in (None, 0, 0.0009)),
    (config(entry(retrying() | hedging())), "methodConfig[0] has both"),
    (config(entry(retrying()), entry(method="")), "methodConfig[1].name[0] names 'witness.Witness/*' again"),
    (config(entry(service=None), entry(service="")), "methodConfig[1].name[0] names '*' again"),
    (config(entry(service=None, method="Get")), "methodConfig[0].name[0] has a method but no service"),
    (config(entry(service=7)), "methodConfig[0].name[0].service must be a string"),
    (config({"name": {}}), "methodConfig[0].name must be an array"),
    (config({"name": [], "timeout": 5}), "methodConfig[0].timeout must be a string of seconds"),
    (config(entry(waitForReady="true")), "methodConfig[0].waitForReady must be true or false"),
    (config(entry(retryPolicy=[])), "methodConfig[0].retryPolicy must be an object"),
    ({"methodConfig": {}}, "methodConfig must be an array"),
]


@pytest.mark.parametrize(("document", "start"), MISTAKES, ids=[start for _, start in MISTAKES])
def test_one_invalid_field_voids_the_config(refusal, document, start):
    assert refusal(document).startswith(start)


@pytest.mark.parametrize(
    "name", [{"method": "*"}, {"service": "a.B."}, {"service": "/a.B"}, {"service": "GET "}]
)
def test_a_name_that_can_match_no_method_is_left_out_with_a_warning(load, caplog, name):
    loaded = load(config(entry(retrying(), **name), entry(method="Read", timeout="7s")))
    assert {pattern: policy.timeout for pattern, policy in loaded.items()} == {
        f"{SERVICE}/Read": 7,
        "*": None,
    }
    assert "methodConfig[0].name[0], which can match no method" in caplog.text
