from moorage.model.ledger import Sample
from moorage_console.charts import Axis, charts
from moorage_console.formats import lasting

AXIS = Axis(0, 100, 10, [])


def chart(title, *samples):
    return next(each for each in charts([samples], AXIS) if each.figure.title == title)


def occupied(at_ms, held, available=10, **fields):
    return Sample(at_ms, period_ms=1, available_gpu_ms=available, held_gpu_ms=held, **fields)


def test_the_mean_weighs_each_step_by_its_gpu_time():
    assert chart("Occupancy", occupied(10, 10), occupied(20, 0, available=30)).mean == "25%"


def test_a_line_breaks_where_nothing_was_sampled():
    [line] = chart("Occupancy", occupied(10, 5), occupied(20, 10), occupied(50, 0)).lines
    assert line.stroke == "M0.0,50.0 50.0,50.0 150.0,0.0 200.0,0.0M400.0,100.0 450.0,100.0 500.0,100.0"


def test_no_data_is_not_zero():
    assert chart("Lost work", occupied(10, 5)).mean == "0%"
    for empty, why in ((chart("Utilisation", occupied(10, 5)), "--prometheus"), (chart("Occupancy"), "sampled")):
        assert (empty.mean, empty.lines, why in empty.why_empty) == ("", [], True)


def test_only_the_simulated_part_is_marked():
    assert chart("Occupancy", occupied(20, 5, simulated_ms=1), occupied(30, 5)).simulated == (100, 100)


def test_a_duration_has_its_two_largest_units():
    assert [lasting(s * 1000) for s in (-1, 59, 61, 3_600, 3_725, 90_061)] == [
        "0 s",
        "59 s",
        "1 min",
        "1 h",
        "1 h 2 min",
        "1 d 1 h",
    ]
