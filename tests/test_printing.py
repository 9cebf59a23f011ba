from bitfold.printing import table


def test_a_table_keeps_its_text_whole_and_literal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "layer " * 60 + "[bold]w[/bold]:smile:"
    rows = [(long, "1", "", ""), ("日本\x1b[2J", "200", "", "note")]
    assert table(rows, "<><<").splitlines() == [
        f"{long}    1",
        "日本\\x1b[2J" + " " * (len(long) - 11) + "  200    note",
    ]
