import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from chat_helpers import TINY_CHAT, write_model
from helpers import TINY_DETECTOR, TINY_WHISPER, before_step, cli, crash_at, records
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from segment_helpers import TINY_UNET, scenes

import stoker
from stoker.reporting import charts
from stoker.reporting.history import Curve
from stoker.tasks.detect3d.demo import write_scenes
from stoker.tasks.transcribe.demo import write_config, write_tunes

MARKUP = "<img src=x onerror=document.title=1>'\"&"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser):
    """Each page must load nothing else, and raise no error."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    yield lambda path: page.goto(Path(path).absolute().as_uri()) and page
    page.close()
    assert not events


def problems(run):
    return re.findall(r'class="problem"><b>(.*?)\.</b>', stoker.report(run).read_text())


def test_a_runs_page_gives_its_verdict_hover_values_and_mistakes_as_text(keys, photos, opened):
    for split in ("train", "val"):
        (photos / split / "red").rename(photos / split / MARKUP)
    (photos / "val/blue/0.png").rename(photos / "val" / MARKUP / "wrong.png")
    run = stoker.train("classify", keys, "train.steps=30", "train.eval_every=5", "train.lr=0.01")
    page, best = opened(run.report_file), run.summary["best"]
    assert (
        page.inner_text(".headline")
        == f"Best accuracy: {best['accuracy']:.2%}, at step {best['step']} of 30."
    )
    box = page.locator(".chart svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] - 5, box["y"] + 50)
    assert page.inner_text(".hovered .tip") == f"val: {records(run, 'val')[-1]['accuracy']:.2%} at step 30"
    assert f"{MARKUP}, taken for blue" in " ".join(page.locator(".picture").all_inner_texts())
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 20)")
    assert sum(map(int, page.locator(".matrix td").all_inner_texts())) == 9
    assert page.title() == "run: stoker report"
    assert "computing steps" in page.inner_text(".time")


def test_the_page_follows_each_validation_and_tells_of_a_crash(keys):
    seen = {}

    def look(step, _passes):
        seen[step] = (
            Path("run/report.html").is_file()
            and re.search(r"step \d+ of (\d+)", Path("run/report.html").read_text())[1]
        )

    with before_step(look), crash_at(6):
        stoker.train("classify", keys, "train.eval_every=2", "run.checkpoint_every=3")
    assert seen == {1: False, 2: False, 3: "2", 4: "2", 5: "4"}
    assert "Failed.</b> Training failed with Crash" in Path("run/report.html").read_text()
    stoker.train("run")
    assert "Failed" not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("summary", "train", "val", "expected"),
    [
        ({}, (1, 0.1), (0.9, 0.4, 0.3), []),
        ({}, (1, 0.1), (0.9, 0.4, 0.8), ["Overfitting"]),
        ({}, (1.2, 1.1), (1.2, 1.1, 1.09), ["Loss at chance"]),
        ({}, (0.5, 0.5), (0.5, 0.5, 0.5), ["Not learning"]),
        (
            {"skipped_steps": 3, "step_seconds": 100, "data_seconds": 30},
            (1, 0.1),
            (0.9, 0.4, 0.3),
            ["Skipped steps", "Waiting on data"],
        ),
        ({"seconds": 100, "seconds_after_best": 60}, (1, 0.1), (0.9, 0.4, 0.41), ["Time after the best"]),
    ],
)
def test_the_verdict_names_what_is_wrong(trained, summary, train, val, expected):
    shutil.copytree(trained.path, "run")
    lines = [
        {"step": step, "split": "train", "loss": loss} for step, loss in enumerate(np.linspace(*train, 30), 1)
    ]
    lines += [{"step": 10 * number, "split": "val", "loss": loss} for number, loss in enumerate(val, 1)]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 3')
    Path("run/summary.json").write_text(json.dumps(trained.summary | {"seconds_after_best": 0} | summary))
    assert problems("run") == expected


def test_a_page_that_cannot_be_written_stops_nothing(keys, capsys):
    with before_step(lambda *_: Path("run/report.html").mkdir(exist_ok=True)):
        assert stoker.train("classify", keys, "train.eval_every=2").summary["status"] == "finished"
    assert capsys.readouterr().err.count("report.html cannot be written") == 1


def test_two_runs_are_compared_with_their_differences(keys, trained, opened):
    stoker.train("classify", keys, "train.lr=0.002")
    assert cli("report", "run", trained.path).stdout == "comparison.html\n"
    page = opened("comparison.html")
    rows = {
        cells[0]: cells[1:]
        for cells in (row.split("\t") for row in page.locator("#differences tr").all_inner_texts())
    }
    assert (rows["train.lr"], rows["train.steps"], "model.name" in rows) == (
        ["0.002", "0.01"],
        ["6", "30"],
        False,
    )
    assert "different data" in page.inner_text("#differences")
    assert page.locator(".chart").first.locator("polyline").count() == 2
    Path("mine.html").write_text("mine")
    assert "is no report" in cli("report", "run", "--out", "mine.html", status=2).stderr
    Path("run/exhibits.json").write_text("[1")
    assert "damaged" in cli("report", "run", status=2).stderr


def test_masks_and_boxes_are_shown(opened):
    for task, keys in {
        "segment": TINY_UNET | scenes("."),
        "detect3d": TINY_DETECTOR | write_scenes(Path("kitti"), {"train": 4, "val": 7}),
    }.items():
        page = opened(stoker.train(task, keys, "train.steps=2").report_file)
        assert page.evaluate("[...document.images].map(image => image.naturalHeight > 200)") == [True] * 4
        assert page.locator(".findings table").count() == 1


def test_answers_and_word_differences_are_shown(opened):
    rows = [
        {"instruction": f"{MARKUP} {'apple ' * number}", "output": ("apple", "river")[number % 2]}
        for number in range(12)
    ]
    Path("rows.json").write_text(json.dumps(rows))
    run = stoker.train(
        "chat",
        TINY_CHAT,
        {"data.train": "rows.json", "data.val": "rows.json", "model.name": write_model("base")},
    )
    page, answers = (
        opened(run.report_file),
        json.loads((run.model_folder / "metrics.json").read_text())["generations"],
    )
    cells = page.locator("table.text tbody tr").first.locator("td").all_text_contents()
    assert cells[:2] == [answers[0]["input"], answers[0]["expected"]]
    assert "before tuning" in page.inner_text(".verdict")
    assert "Loss at chance" in problems(run)
    assert run.summary["findings"]["chance_loss"] == pytest.approx(
        np.log(2) * 12 / run.summary["best"]["tokens"]
    )
    tunes = write_tunes(Path("tunes"), 3, seed=0)
    run = stoker.train(
        "transcribe",
        TINY_WHISPER,
        {
            "data.train": tunes,
            "data.val": tunes,
            "model.name": write_config(Path("whisper")),
            "train.steps": 1,
        },
    )
    assert opened(run.report_file).locator("td del").count() >= 3


@given(st.lists(st.floats(-1e12, 1e12).map(lambda value: round(value, 12)), min_size=1, max_size=700))
def test_every_curve_fits_its_chart(values):
    chart = charts.chart(
        "loss", "loss", [("train", 0, Curve(np.arange(len(values)) + 1.0, np.array(values)))]
    )
    assert 2 <= len(chart.rows) <= 8
    assert len(chart.lines[0].points) == min(len(values), charts.MOST_POINTS)
    assert all(
        charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM
        for x, y in chart.lines[0].points
    )
