import pytest

from graphkit.io import deserializer


@pytest.fixture
def small_chunks(monkeypatch):
    """Text files are cut into chunks of a few lines."""
    monkeypatch.setattr(deserializer, "CHUNK_BYTES", 40)
