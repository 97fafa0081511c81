"""The page in headless Chromium. It must ask no other host for anything."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import transformers_vilamr as vilamr
from tests import tiny
from tests.serving.servers import serving
from transformers_vilamr.serving.page import add_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<u>Why</u> ![a](/b.png) **so**?"


@pytest.fixture(scope="module")
def site(pair, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
        with serving(*pair, extend=lambda app, worker: add_page(app, worker, "tiny"), new_tokens=8) as server:
            yield server


def visible(text):
    return "".join(letter for letter in text if letter.isascii() and letter.isalnum())


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH.")
def test_a_chat_with_two_strategies_and_the_gate(site, pair, tmp_path):
    tiny.image().save(picture := tmp_path / "picture.png")
    (notes := tmp_path / "notes.txt").write_text("No picture.")
    row, limits = {"images": [picture], "question": MARKUP}, {"max_new_tokens": 8, "max_description_tokens": 8}
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        page, urls = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(site.root)
        page.locator("#files input[type=file]").set_input_files(picture)
        expect(page.locator("#preview img")).to_be_visible()
        page.get_by_label("Compare with").click()
        page.get_by_role("option", name="direct").click()
        expect(page.locator("#second")).to_be_visible()

        histories = {"cod": [], "direct": []}
        for question in (MARKUP, "And then?"):
            page.get_by_label("Question").fill(question)
            page.get_by_label("Question").press("Enter")
            expect(page.locator("#second")).to_contain_text(question)
            expect(page.locator("#second")).to_contain_text(" s, cut off")
            for side, (strategy, history) in zip(("#first", "#second"), histories.items(), strict=True):
                [reply] = vilamr.generate(*pair, [row | {"question": question, "history": history}], strategy, **limits)
                shown = visible(page.locator(side).text_content())
                assert visible(reply.text) in shown and visible(reply.description or "") in shown and strategy in shown
                history.append([question, reply.text])
        assert page.locator("#first u, #first img[alt=a], #first strong").count() == 0

        page.get_by_text("The gate").click()
        expect(page.locator("#gate img")).to_be_visible()
        page.goto(site.root)
        page.locator("#files input[type=file]").set_input_files(notes)
        expect(page.get_by_text("is not an image").first).to_be_visible()
    assert [url for url in urls if not url.startswith((site.root, "data:", "blob:"))] == []


def test_the_page_opens_no_way_to_a_file_or_a_url(site, tmp_path):
    tiny.image().save(picture := tmp_path / "picture.png")
    assert site.http.get("/config").json()["analytics_enabled"] is False
    assert "default-src 'self'" in site.http.get("/").headers["content-security-policy"]
    for path in (str(picture), f"{site.root}/health"):
        assert site.http.get(f"/gradio_api/file={path}").status_code == 404
        body = {"data": [[{"path": path, "meta": {"_type": "gradio.FileData"}}]], "fn_index": 2, "session_hash": "a"}
        assert site.http.post("/gradio_api/queue/join", json=body).status_code == 403
    assert site.http.get("/v1/models").status_code == 200
