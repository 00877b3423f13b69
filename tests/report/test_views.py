"""The general views, on made-up samples."""

import math
from unittest.mock import Mock

import pytest

import scalelab
from scalelab import BadInput
from scalelab.report import display, plot
from scalelab.report.views import Views
from scalelab.results.format import Experiment, Point, Sample, new_result
from scalelab.results.stats import Estimate, exact
from tests.helpers import CPU


def point(name, step_s, workers=1, batch=64, split=0, **tags):
    samples = [
        Sample(round=n, steps=1, elapsed_s=step_s * (1 + n / 1000), phases_s={"load": 1, "sync": 3}) for n in range(3)
    ]
    fields = {"workload": "net", "strategy": "", "worker_kind": "cores", "facts": {"split": split}, "samples": samples}
    return Point(name=name, workers=workers, global_batch=batch * workers, tags=tags, **fields)


WIDTHS = [
    point("one", 1, width=8),
    point("two", 4, 2, width=8),
    point("one", 6, width=64),
    point("two", 8, 2, width=64),
]


@pytest.fixture
def views(monkeypatch):
    """Gives the views of these points, and a list that takes what each figure is drawn from."""
    monkeypatch.setattr(display, "shell", Mock())

    def make(points):
        drawn, result = [], new_result("mine", "quick", {}, CPU)
        result.experiments["sweep"] = Experiment(points=points)
        for name in ("bars", "lines", "phase_bars"):
            real = getattr(plot, name)
            monkeypatch.setattr(plot, name, lambda axes, *data, real=real: (drawn.append(data), real(axes, *data)))
        return Views("sweep", lambda: result), drawn

    return make


def test_compare_pairs_settings_by_their_tags(views):
    sweep, _ = views(WIDTHS)
    assert sweep.compare("two", "one", width=8).startswith("With width 8, “two” ran 2.0× slower than “one” (")
    assert "With width 64, “two” ran 1.5" in sweep.compare("two", "one")


@pytest.mark.parametrize(("split", "said"), [(0, "2.0× faster"), (1, "4.0× faster")])
def test_a_batch_each_and_a_split_batch_have_different_baselines(views, split, said):
    sweep, _ = views([point("one", 1, batch=32), point("one", 4, batch=64), point("two", 1, 2, 32, split)])
    assert said in sweep.compare("two", "one")


def test_bars_show_every_setting_and_say_why_one_is_missing(views):
    sweep, drawn = views([*WIDTHS, point("huge", 1).model_copy(update={"status": "out-of-memory", "samples": []})])
    sweep.bars()
    rows = dict(drawn[0][0])
    assert list(rows) == ["one, width 8", "two, width 8", "one, width 64", "two, width 64", "huge"]
    assert rows["two, width 8"].value == pytest.approx(32, rel=0.01) and rows["huge"] == "out of memory"


def test_lines_follow_a_tag_and_a_setting_without_it_is_a_level(views):
    sweep, drawn = views([*WIDTHS[::2], point("limit", 2)])
    sweep.lines(x="width", y="step_ms")
    rows, places, *_ = drawn[0]
    assert [(name, round(each.value, -2)) for name, each in rows] == [("one", 1000), ("one", 6000), ("limit", 2000)]
    assert places == [8, 64, None]


def test_seaborn_draws_our_own_estimates_and_intervals():
    rows = [("a", Estimate(2, 1.9, 3)), ("a", Estimate(4, 4, 4.5)), ("a", "out of memory"), ("b", exact(5))]
    with plot.panel("", "") as bars:
        plot.bars(bars.axes, rows, "")
    assert [(bar.get_center()[1], bar.get_width()) for bar in bars.axes.patches] == [(0, 2), (1, 4), (3, 5)]
    whiskers = [{x for x in line.get_xdata() if not math.isnan(x)} for line in bars.axes.lines]
    assert list(filter(None, whiskers)) == [{1.9, 3}, {4, 4.5}]
    with plot.panel("", "") as lines:
        plot.lines(lines.axes, rows, [1, 2, 4, 1], "", "", "", {}, {})
    assert lines.axes.lines[0].get_xydata().tolist() == [[1, 2], [2, 4]]
    assert [each[:, 1].tolist() for each in lines.axes.collections[0].get_segments()] == [[1.9, 3], [4, 4.5]]


def test_phases_are_shares_of_the_step(views):
    sweep, drawn = views(WIDTHS)
    sweep.phases(width=8)
    assert drawn[0][1] == [{"load": 0.25, "sync": 0.75}] * 2


@pytest.mark.parametrize(
    ("given", "outcome"),
    [({}, "Partly held"), ({"width": 64}, "Held"), ({"above": 2}, "Did not hold"), ({"unless": "No."}, "Not tested")],
)
def test_a_claim(views, given, outcome):
    assert views(WIDTHS)[0].claim("Two are faster.", "two", "one", **given) == outcome


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sweep: sweep.compare("tow", "one"), "Did you mean two"),
        (lambda sweep: sweep.lines(x="widht"), "Did you mean width"),
        (lambda sweep: sweep.bars("speedup"), "need a baseline"),
        (lambda sweep: sweep.bars("memroy"), "Did you mean memory"),
        (lambda sweep: sweep.compare("two", "one", width=9), "has no setting"),
    ],
)
def test_a_bad_choice_is_named(views, call, message):
    with pytest.raises(BadInput, match=message):
        call(views(WIDTHS)[0])


def test_figures_are_drawn_when_no_setting_has_a_value(views):
    failed = [each.model_copy(update={"status": "out-of-memory", "samples": []}) for each in WIDTHS]
    sweep, drawn = views(failed)
    sweep.bars()
    sweep.lines("width")
    sweep.phases()
    assert {reason for rows, *_ in drawn for _, reason in rows} == {"out of memory"}


def test_a_step_without_phases_lies_within_its_interval():
    table = scalelab.load_table("reference/gpu-sharing.json").dropna(subset="step_s")
    assert len(table) > 20 and table.step_s.between(table.step_s_low, table.step_s_high).all()


def test_a_setting_keeps_its_colour_where_others_are_left_out():
    def colour(*names):
        with plot.panel("", "") as drawn:
            rows = [(name, Estimate(1, 1, 1)) for name in names]
            plot.lines(drawn.axes, rows, [1] * len(names), "x", "y", "", {}, {}, ["single", "loop", "ddp"])
            return {
                label: line.get_color() for line, label in zip(*drawn.axes.get_legend_handles_labels(), strict=True)
            }["ddp"]

    assert colour("single", "loop", "ddp") == colour("single", "ddp")
