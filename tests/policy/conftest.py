import json

import pytest

import hedgerow


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes as a TOML file, and anything else as a service config."""

    def write(content, name=None):
        if not isinstance(content, str | bytes):
            content, name = json.dumps(content), name or "service.json"
        path = tmp_path / (name or "policy.toml")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(save):
    return lambda content, name=None: hedgerow.load(save(content, name))


@pytest.fixture
def refusal(save):
    """The message that a file is refused with, after the file's name."""

    def message(content, name=None):
        path = save(content, name)
        with pytest.raises(hedgerow.ConfigError) as caught:
            hedgerow.load(path)
        assert str(caught.value).startswith(f"{path}: ")
        return str(caught.value).removeprefix(f"{path}: ")

    return message
