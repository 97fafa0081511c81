"""The report in headless Chromium. Every test also checks that the page makes no request and logs no error."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from tests.evaluation.synthetic_runs import judged_run, pets, scored_run
from transformers_vilamr.evaluation.comparison import compare
from transformers_vilamr.evaluation.report import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = """</script><!--<script></title></style>"'><img src=x><u>{{ 6*7 }} {% raw %} ${6*7} &amp; \\u0041 猫"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH.")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    page, path, problems = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or problems.append(request.url))

    def open_report(result):
        write_report(path, result, thumbnail_seconds=float("inf"))
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def ids_with(page, **menus):
    for name, label in menus.items():
        page.select_option(f"select[name='{name.replace('_', '-')}']", label=label)
    return texts(page, "#list .id")


def test_the_figures_are_those_of_the_run(opened):
    examples = [*pets(3), *pets(4, answer="B")[3:]]
    costs = {"new_tokens": 5, "description_tokens": 30, "seconds": 45, "strategy": "cod"}
    run = scored_run(examples, [{"text": text, **costs} for text in ("A", "B", "A", "Hm.")], options={"seed": 7})
    page = opened(run)

    accuracy = run.scores.figures["accuracy"]
    assert texts(page, ".headline p") == ["50.0%", f"accuracy, {accuracy.low:.1f} to {accuracy.high:.1f}, n = 4"]
    assert texts(page, "#breakdowns .line")[:2] == ["indoors 2 100.0", "outdoors 2 0.0"]
    full, empty = (bar.evaluate("bar => bar.offsetWidth") for bar in page.locator(".bar").all())
    assert (full, empty) == (page.locator(".track").first.evaluate("track => track.clientWidth"), 0)
    assert texts(page, ".matrix th") == ["cat", "dog", "(unreadable)", "Recall, %", "cat", "dog"]
    assert texts(page, ".matrix tbody td") == ["2", "1", "", "66.7", "", "", "1", "0.0"]
    assert texts(page, "#cost tbody td") == ["5.0", "30.0", "\N{EN DASH}", "3.0 min", "45.000", "cod 4"]
    page.click("#settings summary")
    assert texts(page, "#settings tr") == ["options.seed 7"]


def test_filters_combine(opened):
    replies = [
        {"text": "A", "strategy": "direct"},
        {"text": "B", "strategy": "direct"},
        {"text": "B", "strategy": "cod", "description": "A Tabby (1+1) sleeps."},
        {"text": "Let me", "strategy": "cod", "finish_reason": "length"},
        {"text": "", "error": "Blocked."},
    ]
    page = opened(scored_run(pets(5), replies))

    assert ids_with(page, outcome="right") == ["q0"]
    assert ids_with(page, outcome="unreadable") == ["q3", "q4"]
    assert ids_with(page, outcome="cut off") == ["q3"]
    assert ids_with(page, outcome="no reply") == ["q4"]
    assert ids_with(page, outcome="wrong") == ["q1", "q2", "q3", "q4"]
    assert ids_with(page, strategy="cod") == ["q2", "q3"]
    assert ids_with(page, tag_place="outdoors") == ["q3"]
    page.fill("input[name=search]", "tabby (1+1")
    assert texts(page, "#count") == ["No row matches."]
    assert ids_with(page, tag_place="any") == ["q2"]


def test_pages_reach_every_row_and_a_filter_starts_at_the_first(opened):
    page = opened(scored_run(pets(45), "A" * 44 + "B"))
    seen = ids_with(page)
    while page.is_enabled("#next"):
        page.click("#next")
        seen += ids_with(page)
    assert seen == [f"q{index}" for index in range(45)]
    assert texts(page, "#count") == ["41 to 45 of 45"]
    assert ids_with(page, outcome="wrong") == ["q44"]


def test_each_row_shows_its_own_image(opened, tmp_path):
    images = [Image.new("RGB", (30, 20)), tmp_path / "gone.png", Image.new("RGB", (50, 20))]
    page = opened(scored_run([row | {"images": [image]} for row, image in zip(pets(3), images, strict=True)], "AAA"))
    assert texts(page, "#list .media") == ["", "Image missing or unreadable", ""]
    assert ids_with(page, images="with a thumbnail") == ["q0", "q2"]
    widths = [
        image.evaluate("image => image.decode().then(() => image.naturalWidth)") for image in page.locator("img").all()
    ]
    assert widths == [30, 50]


def test_a_comparison_shows_differences_and_filters_by_change(opened):
    page = opened(compare([scored_run(pets(4), "ABBB", "direct"), scored_run(pets(4), "BAAA", "cod")]))

    assert texts(page, ".figure") == ["25.0%", "75.0%"]
    difference, _, better, worse = texts(page, "#differences td")
    assert (difference, better, worse) == ("+50.0", "3", "1")
    assert texts(page, "#differences .mark > span") == ["+50.0", "+0.0", "+100.0"]
    assert ids_with(page, outcome="worse than the first run") == ["q0"]
    assert texts(page, ".reply") == ["direct right A", "cod wrong B"]
    assert ids_with(page, outcome="right") == ["q0", "q1", "q2", "q3"]
    assert ids_with(page, run="cod") == ["q1", "q2", "q3"]


def test_a_failed_verdict_shows_as_one_and_never_as_a_mark(opened):
    page = opened(judged_run([4, 8, None]))
    assert texts(page, ".figure") == ["75.0%"]
    assert texts(page, "#judge tbody td")[:5] == ["3", "1", "8.00", "6.00", "75.00"]
    assert texts(page, "#judge tbody td")[-1] == "3.50"
    assert texts(page, ".reply .chip") == ["marked 4, reference 8", "marked 8, reference 8", "no verdict"]
    assert ids_with(page, outcome="below the reference") == ["row-1"]
    assert ids_with(page, outcome="without a score") == ["row-3"]
    assert texts(opened(judged_run([None])), ".figure") == ["\N{EN DASH}"]


def test_text_stays_text(opened):
    fields = dict.fromkeys(("question", "context"), MARKUP) | {"choices": [MARKUP, "no"], "answer": "A"}
    examples = [
        {"id": MARKUP, "tags": {MARKUP: MARKUP}, **fields},
        {"tags": {MARKUP: "__proto__"}, **fields},
    ]
    replies = [dict.fromkeys(("text", "description", "strategy"), MARKUP), {"text": "", "error": MARKUP}]
    runs = [scored_run(examples, replies, name, data=MARKUP, **{MARKUP: name}) for name in (MARKUP, "plain")]
    page = opened(compare(runs))

    assert page.locator("img, u").count() == 0 and page.locator("script").count() == 2
    assert MARKUP in page.title()
    places = "header b|.headline .run|#differences th|figcaption|.label|.matrix th|#cost td|#settings th|#settings td|"
    places += "#filters span|option|.id|.question-text|.question .note|li|.chip|.reply-text|.description|.text.bad"
    for place in places.split("|"):
        assert any(MARKUP in text for text in page.locator(place).all_text_contents()), place
    page.fill("input[name=search]", MARKUP)
    assert len(ids_with(page)) == 2

    page = opened(judged_run([4, None], MARKUP))
    assert page.locator("img, u").count() == 0
    assert texts(page, "#judge tbody th") == texts(page, ".text.bad") == [MARKUP]
