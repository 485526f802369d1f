from pathlib import Path

from tools import performance_page
from vitops.cli.bench import results


def test_format_1_stays_readable(tmp_path):
    path = Path(__file__).with_name("format_1.json")
    run = results.load(path)
    (result,) = run.results
    assert (result.work, result.workload, result.tokens) == ("call", "16 tokens", 16)
    assert [entry.name for entry in result.entries if entry.seconds > 0] == ["vitops", "sdpa-loop"]
    results.save(run, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


def test_performance_page_shows_the_saved_results():
    runs = performance_page.saved_runs()
    assert runs
    assert performance_page.page(runs) == performance_page.PAGE.read_text(), "run `make performance-page`"
