"""Builders of service configs."""

SERVICE = "witness.Witness"


def retrying(**changes):
    return {
        "retryPolicy": {
            "maxAttempts": 3,
            "initialBackoff": "0.001s",
            "maxBackoff": "0.001s",
            "backoffMultiplier": 2,
            "retryableStatusCodes": ["UNAVAILABLE"],
            **changes,
        }
    }


def hedging(**changes):
    return {"hedgingPolicy": {"maxAttempts": 3, "nonFatalStatusCodes": ["UNAVAILABLE"], **changes}}


def entry(settings=(), method=None, service=SERVICE, **more):
    return {"name": [{"service": service, "method": method}], **dict(settings), **more}


def config(*entries, tokens=None, ratio=0.1):
    throttling = None if tokens is None else {"maxTokens": tokens, "tokenRatio": ratio}
    return {"methodConfig": entries, "retryThrottling": throttling}
