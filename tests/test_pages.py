"""PDFs and TIFFs as their pages. Every file that is made here is synthetic."""

import base64
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash
from PIL import ExifTags, Image

import transformers_vilamr as vilamr
from tests.data.copies import write_json
from tests.evaluation.test_commands import run
from tests.generation.mock_endpoint import MockEndpoint, completion, images
from tests.media_forms import encoded
from transformers_vilamr import ViLaMRImageProcessor, check_examples, load_examples, media
from transformers_vilamr.chat.messages import to_messages
from transformers_vilamr.chat.prompts import Prompts
from transformers_vilamr.data.record import to_record
from transformers_vilamr.errors import InputError
from transformers_vilamr.model import image_processing_vilamr

COLORS = RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def pdf(colors=COLORS, size=(72, 144), page="", catalog="", trailer=""):
    """Each page is filled with its color. `size` is in points."""
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", ""]
    for color in colors:
        paint = f"{' '.join(str(level // 255) for level in color)} rg -9 -9 99999 99999 re f"
        box = f"[0 0 {size[0]} {size[1]}]"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox{box}/Contents {len(objects) + 2} 0 R{page}>>")
        objects.append(f"<</Length {len(paint)}>>\nstream\n{paint}\nendstream")
    kids = " ".join(f"{number} 0 R" for number in range(3, len(objects), 2))
    objects[1] = f"<</Type/Pages/Count {len(colors)}/Kids[{kids}]>>"
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF\n".encode()


def tiff(colors=COLORS):
    """With a thumbnail after the first page."""
    first, *others = (Image.new("RGB", (32, 48), color) for color in colors)
    (thumbnail := Image.new("RGB", (2, 2))).encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    return encoded(first, "TIFF", save_all=True, append_images=[thumbnail, *others])


@pytest.fixture(params=["report.pdf", "SCAN.TIF"])
def document(request, tmp_path):
    (path := tmp_path / request.param).write_bytes(pdf() if request.param.endswith("pdf") else tiff())
    return path


def color_of(source):
    return media.load_image(source).getpixel((5, 5))


def shown(image):
    [record] = check_examples(load_examples([{"image": image, "question": "Q?"}], allow_urls=True))
    return [color_of(medium.read()) for medium in record["images"]]


def test_a_document_is_its_pages_in_every_form(document):
    content = document.read_bytes()
    data_url = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
    for form in (document, str(document), content, {"bytes": content, "path": "x"}, data_url):
        assert shown(form) == list(COLORS)
        assert list(map(color_of, to_record({"image": form}, 0)["images"])) == list(COLORS)


def test_a_path_chooses_pages(document):
    assert shown(f"{document}#page=3") == [BLUE]
    assert shown([f"{document}#page=2-3", f"{document}#Page=1"]) == [GREEN, BLUE, RED]
    assert color_of(document.with_name(f"{document.name}#page=2")) == GREEN
    assert ViLaMRImageProcessor().fetch_images(f"{document}#page=2").getpixel((5, 5)) == GREEN


def test_a_url_chooses_pages(monkeypatch):
    for module in (media, image_processing_vilamr):
        monkeypatch.setattr(module, "fetch", {"https://example.org/a": pdf()}.__getitem__)
    assert shown("https://example.org/a") == list(COLORS)
    assert shown("https://example.org/a#page=2") == [GREEN]
    assert ViLaMRImageProcessor().fetch_images("https://example.org/a#page=3").getpixel((5, 5)) == BLUE


def test_a_metadata_file_chooses_pages_in_a_folder_and_in_an_archive(document, tmp_path):
    (tmp_path / "metadata.csv").write_text(f"file_name,question\n{document.name}#page=2,Q?\n{document.name},Q?\n")
    (folder := tmp_path / ".zipped").mkdir()
    with zipfile.ZipFile(folder / "train.zip", "w") as archive:
        for name in ("metadata.csv", document.name):
            archive.write(tmp_path / name, name)
        archive.write(document, f"other{document.suffix}")  # `datasets` knows an archive by its commonest suffix.
    for source in (tmp_path, folder):
        assert [list(map(color_of, row["images"])) for row in load_examples(source)] == [[GREEN], list(COLORS)]


@pytest.mark.parametrize(
    ("fragment", "message"),
    [("4", "its last page is 3"), ("2-4", "last page is 3"), ("1-300", "limit of 256")]
    + [(text, "names no page") for text in ("0", "", "two", "3-2", "1,3", "-1", "10000")],
)
def test_pages_that_are_not_there_are_refused(document, fragment, message):
    with pytest.raises(InputError, match=f"Row 1: in `images`, .*{message}"):
        shown(f"{document}#page={fragment}")


def test_no_page_is_lost_where_one_image_is_needed(document, tmp_path):
    for source in (document, document.read_bytes(), f"{document}#page=1-2"):
        with pytest.raises(InputError, match="several pages"):
            ViLaMRImageProcessor().fetch_images(source)
    with pytest.raises(InputError, match="several pages"):
        shown(document.rename(tmp_path / "misnamed.png"))


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated")
def test_a_document_that_is_cut_short_is_refused(document):
    content = document.read_bytes()
    for length in range(100, len(content) - 50, len(content) // 20):
        document.write_bytes(content[:length])
        with pytest.raises(InputError, match=re.escape(document.name)):
            shown(document)


def test_a_pdf_with_a_password_is_refused():
    lock = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"
    with pytest.raises(InputError, match="needs a password"):
        shown(pdf(trailer=lock))


def test_a_page_is_drawn_upright_with_its_filled_fields():
    assert media.load_image(pdf([RED])).size == (150, 300)
    assert media.load_image(pdf([RED], page="/Rotate 90")).size == (300, 150)
    field = "/Annots[<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V(888)/DA(/Helv 20 Tf 0 g)/Rect[5 50 65 90]/F 4>>]"
    form = pdf([(255, 255, 255)], page=field, catalog="/AcroForm<</Fields[]/NeedAppearances true>>")
    assert media.load_image(form).convert("L").getextrema()[0] < 50


def test_the_limits_on_pages_and_pixels(tmp_path):
    (path := tmp_path / "long.pdf").write_bytes(pdf([RED] * 256 + [BLUE]))
    with pytest.raises(InputError, match="more pages than the limit of 256"):
        load_examples([{"image": path}])
    with pytest.raises(InputError, match="limit of 256 images"):
        to_record({"images": [f"{path}#page=1-200"] * 2}, 0)
    assert shown(f"{path}#page=257") == [BLUE]
    poster = media.load_image(pdf([RED], size=(14_400, 9_001)))
    assert 0.99 * media.MAX_PAGE_PIXELS < poster.width * poster.height <= media.MAX_PAGE_PIXELS


def test_each_page_has_its_own_digest_which_follows_the_content(document, tmp_path):
    pages = [media.inspect("image", page) for page in media.pages_of(document)]
    assert len({page.digest for page in pages}) == 3
    assert [page.size[::-1] for page in pages] == [media.load_image(page.read()).size for page in pages]
    assert media.content_key(f"{document.copy(tmp_path / 'copy')}#page=2") == pages[1].digest
    document.write_bytes(pdf(COLORS[::-1]))
    with pytest.raises(InputError, match="has changed"):
        pages[0].read()


@pytest.mark.parametrize("name", ["one.tif", "photo.png#page=2", "photo.ppm"])
def test_an_ordinary_image_keeps_its_path_and_its_digest(tmp_path, name):
    content = tiff([RED]) if name == "one.tif" else encoded(Image.new("RGB", (8, 8), RED), name[6:9].upper())
    (path := tmp_path / name).write_bytes(content)
    [record] = check_examples(load_examples([{"image": path, "question": "Q?"}]))
    [medium] = record["images"]
    assert (medium.source["path"], medium.digest) == (str(path), xxhash.xxh3_128_hexdigest(content))


def test_pages_stand_where_their_document_stood(document):
    parts = ["Is", {"image": f"{document}#page=3"}, "in", {"image": document}, "?"]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} | part for part in parts]
    [record] = load_examples([{"messages": [{"role": "user", "content": content}]}])
    [message] = to_messages(to_record(record, 0), Prompts(), reason=False)
    assert [part.get("text") or color_of(part["image"]) for part in message["content"]] == [
        "Is",
        BLUE,
        "in",
        *COLORS,
        "?",
    ]


def test_many_threads_may_draw_pages(document):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(color_of, media.pages_of(document) * 16)) == list(COLORS) * 16


def test_check_split_eval_and_score_take_pages(document, tmp_path):
    names = [f"{document.name}#page={pages}" for pages in ("1", "2", "2-3")]
    data = write_json(tmp_path / "data.jsonl", [{"image": name, "question": "Q?", "answer": "1"} for name in names])
    assert "3, with 3 different images" in run("check", data, "--no-training").stdout
    run("split", data, "--output", tmp_path / "splits")
    splits = [load_examples(tmp_path / f"splits/{name}.jsonl") for name in ("train", "test")]
    colors = [[list(map(color_of, row["images"])) for row in split] for split in splits]
    assert colors == [[[GREEN], [GREEN, BLUE]], [[RED]]]

    with MockEndpoint() as server:
        server.respond = lambda request: completion(str(count := len(images(request))), prompt_tokens=10 + 50 * count)
        result = vilamr.evaluate(vilamr.Endpoint(server.url, "mock"), None, data, "direct", output_dir=tmp_path / "run")
    assert [row.answer for row in result.rows] == ["1", "1", "2"]
    assert "Image missing" not in (tmp_path / "run/report.html").read_text()
    document.unlink()
    assert vilamr.score(data, tmp_path / "run").scores.accuracy == result.scores.accuracy


def test_ask_shows_every_page(document, checkpoint):
    def ask(*files):
        options = ["--model", checkpoint, "--strategy", "direct", "--max-new-tokens", 2, "--json"]
        return json.loads(run("ask", *files, "Q?", *options).stdout)["image_tokens"]

    assert ask(document) == 3 * ask(f"{document}#page=2") > 0


def test_a_page_of_a_linked_file_is_not_shared(document, tmp_path):
    data = write_json(tmp_path / "theirs/data.jsonl", [{"image": "link.pdf#page=1", "question": "Q?"}])
    (data.parent / "link.pdf").symlink_to(document)
    with pytest.raises(InputError, match="lies outside"):
        media.check_may_be_shared(load_examples(data)[0]["images"][0])
