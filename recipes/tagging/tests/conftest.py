import pytest

from utils.log import log


@pytest.fixture
def messages(monkeypatch):
    """The lines that are logged at the level info."""
    said = []
    monkeypatch.setattr(log, "info", lambda message, *args: said.append(message % args if args else message))
    return said
