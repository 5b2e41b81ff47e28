import pytest


@pytest.fixture(autouse=True)
def _away_from_the_users_files(tmp_path, monkeypatch):
    """No test may touch a store in the checkout, or the one that the environment names."""
    monkeypatch.delenv("TENSORQL_STORE", raising=False)
    monkeypatch.delenv("COLUMNS", raising=False)  # readline sets it, and it would wrap printed results.
    monkeypatch.chdir(tmp_path)
