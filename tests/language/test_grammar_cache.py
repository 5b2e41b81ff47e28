from tensorql.language.grammar import parser_of


def word(parser, text):
    return str(parser.parse(text, start="script").children[0])


def test_kept_tables_follow_the_grammar_and_survive_damage(tmp_path):
    letters, digits = "script: /[a-z]+/\nlone_clause: script", "script: /[0-9]+/\nclause: script"
    assert word(parser_of(letters, tmp_path), "abc") == "abc"
    (tables,) = tmp_path.iterdir()
    written = tables.stat().st_ino
    assert word(parser_of(letters, tmp_path), "abc") == "abc"
    assert tables.stat().st_ino == written
    assert word(parser_of(digits, tmp_path), "12") == "12"
    tables.write_bytes(tables.read_bytes()[:50])
    assert word(parser_of(letters, tmp_path), "abc") == "abc"


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert word(parser_of("script: /[a-z]+/\nlone_clause: script", tmp_path / "file" / "cache"), "abc") == "abc"
