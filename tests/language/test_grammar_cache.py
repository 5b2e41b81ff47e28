import pytest

from tensorql.language.grammar import grammar


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def parsed_in_a_fresh_parser():
    return grammar.__wrapped__().parse("list a", start="script")


def test_kept_tables_are_private_and_reused_and_survive_damage(tmp_path, capfd):
    expected = parsed_in_a_fresh_parser()
    (tables,) = (tmp_path / "cache" / "tensorql").iterdir()
    assert tables.parent.stat().st_mode & 0o077 == 0
    written = tables.stat()
    assert parsed_in_a_fresh_parser() == expected
    assert tables.stat().st_mtime_ns == written.st_mtime_ns
    tables.write_bytes(tables.read_bytes()[: written.st_size // 2])
    assert parsed_in_a_fresh_parser() == expected
    assert tables.stat().st_size > written.st_size // 2
    assert capfd.readouterr().err == ""


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "cache").touch()
    assert parsed_in_a_fresh_parser().children[0].data == "query"
