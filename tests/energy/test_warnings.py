from csp_server.cli.portfolio_options import print_first_warnings


def test_warnings_are_limited_and_hold_no_control_characters(capsys):
    print_first_warnings(["a station's note \x1b[2J"] * 12)
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["warning: a station's note ?[2J"] * 10 + ["warning: and 2 more"]
