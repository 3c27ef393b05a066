from moorage_cli.common.terminal import plain, print_table


def test_control_characters_are_spelled_out_on_one_line():
    assert plain("a\x1b[2J\n  b") == "a\\x1b[2J b"


def test_a_table_aligns_wide_characters_and_leaves_markup_alone(capsys):
    print_table(("NAME", "QUEUE"), [("日本語", "[red]a[/red]"), ("x", "")])
    assert capsys.readouterr().out.splitlines() == ["NAME    QUEUE", "日本語  [red]a[/red]", "x       -"]
