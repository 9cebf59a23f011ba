import types

from bitfold import progress_bars


def test_a_log_gets_the_time_left_once_a_minute(monkeypatch):
    clock, lines = types.SimpleNamespace(now=0), []
    monkeypatch.setattr(progress_bars, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with progress_bars.progress_bar("Working", lines.append) as progress:
        for done in range(1, 5):
            clock.now += 40
            progress(done, 4)
    assert lines == ["Working: 50%, about 0:01:20 left"]
