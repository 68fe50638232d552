from workbench.progress import progress_bar


def test_no_bar_shows_inside_a_disabled_one(capsys):
    with progress_bar(total=1, disable=True), progress_bar(total=1, desc="Inner"):
        pass
    with progress_bar(total=1, desc="Later"):
        pass
    shown = capsys.readouterr().err
    assert "Later" in shown and "Inner" not in shown


def test_bars_of_one_description_share_a_line(capsys):
    with progress_bar(total=2, desc="Prefill") as first, progress_bar(total=3, desc="Prefill"):
        first.update()
    shown = capsys.readouterr().err
    assert "0/3" in shown and "\n" not in shown
