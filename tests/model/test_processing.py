import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers import CLIPImageProcessorPil
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import transformers_vilamr as vilamr
from tests import tiny
from tests.media_forms import SOURCES, STORED_AS
from transformers_vilamr.chat.encoder import ChatEncoder


def make_processor(**options):
    tokenizer = tiny.byte_level_tokenizer(["<|im_start|>", "<|im_end|>", "<image>"])
    image_processor = vilamr.ViLaMRImageProcessor(**{"size": {"height": 32, "width": 32}} | options)
    return vilamr.ViLaMRProcessor(image_processor, tokenizer, tiny.LLAVA_TEMPLATE, image_seq_length=3)


@pytest.fixture(scope="module")
def processor():
    return make_processor()


@pytest.fixture(params=SOURCES)
def as_source(request, tmp_path):
    """Saves an image, and gives it back in one of the forms that users hold."""

    def convert(image, suffix="png", **options):
        image.save(tmp_path / f"image.{suffix}", **options)
        return SOURCES[request.param](tmp_path / f"image.{suffix}")

    return convert


def levels(processor, source):
    """What the model sees, as 0 to 255 in (views, height, width, channels). Both ways in must agree."""
    pixel_values = processor(images=source, text="<image>", return_tensors="pt").pixel_values
    assert torch.equal(tiny.encode(processor, tiny.chat("Hello", source)).pixel_values, pixel_values)
    restored = pixel_values.permute(0, 2, 3, 1) * torch.tensor(OPENAI_CLIP_STD) + torch.tensor(OPENAI_CLIP_MEAN)
    return (restored * 255).round().int()


def test_exif_orientation_is_applied(processor, as_source):
    upright = tiny.image()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = upright.transpose(STORED_AS[orientation]) if orientation > 1 else upright
        assert torch.equal(levels(processor, as_source(stored, exif=exif)), levels(processor, upright)), orientation


def test_black_on_transparent_black_is_shown_on_white(processor, as_source):
    ink = Image.fromarray(np.eye(32, dtype=np.uint8) * 255)
    black = Image.new("L", ink.size)
    palette = Image.fromarray(np.eye(32, dtype=np.uint8)).convert("P")
    palette.putpalette([0] * 6)
    palette.info["transparency"] = 0
    for image in (Image.merge("RGBA", [black] * 3 + [ink]), Image.merge("LA", [black, ink]), palette):
        [seen] = levels(processor, as_source(image))
        assert np.array_equal(seen, 255 - np.asarray(ink.convert("RGB"))), image.mode


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "<u2"), ("tiff", ">u2")])
def test_sixteen_bit_ramp_keeps_256_levels(processor, as_source, suffix, dtype):
    ramp = Image.fromarray(np.linspace(0, 65535, 32 * 32).reshape(32, 32).astype(dtype))
    assert levels(processor, as_source(ramp, suffix)).unique().tolist() == list(range(256))


def test_cmyk_keeps_its_colour(processor, as_source):
    seen = levels(processor, as_source(Image.new("CMYK", (32, 32), (0, 255, 255, 0)), "jpg"))
    assert (seen - torch.tensor([255, 0, 0])).abs().max() <= 2


THIN_SIZES = [(1, 1), (3, 3), (1000, 1), (1, 5000), (40, 3)]


def test_tiny_and_thin_images_keep_their_colour(as_source):
    processor = make_processor(fit="stretch")
    for size in THIN_SIZES:
        seen = levels(processor, as_source(Image.new("RGB", size, "red")))
        assert torch.equal(seen, torch.tensor([255, 0, 0]).int().expand(1, 32, 32, 3)), size


@pytest.mark.parametrize("options", [{"fit": "crop"}, {"fit": "stretch", "prescale_edge": 64}, {"max_tiles": 4}, {}])
def test_tiny_and_thin_images_take_every_fit(options):
    processor = make_processor(**options)
    for width, height in THIN_SIZES:
        seen = levels(processor, Image.new("RGB", (width, height), "red"))
        assert seen.shape[1:] == (32, 32, 3)
        # Padding leaves next to nothing of a line in the whole view.
        if options or width == height:
            assert (seen[0] == torch.tensor([255, 0, 0])).all()


@pytest.mark.parametrize("size", [(101, 50), (50, 101)])
def test_padding_equals_the_research_codes(size):
    """It pastes the image onto a square of the mean colour, and leaves the rest to CLIP's processor."""
    image = Image.new("RGB", size, "red")
    image.paste(tiny.image(size=(size[0] - 2, size[1] - 2)), (1, 1))
    square = Image.new("RGB", (101, 101), tuple(int(255 * mean) for mean in OPENAI_CLIP_MEAN))
    square.paste(image, ((101 - size[0]) // 2, (101 - size[1]) // 2))

    unresized = make_processor(size={"height": 101, "width": 101})
    assert np.array_equal(levels(unresized, image)[0], square)

    clip = CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    expected = clip(square, return_tensors="pt").pixel_values
    actual = vilamr.ViLaMRImageProcessor()(image, return_tensors="pt").pixel_values
    # Torchvision and Pillow round their bicubic sums differently.
    torch.testing.assert_close(actual, expected, atol=2.01 / 255 / min(OPENAI_CLIP_STD), rtol=0)


@pytest.mark.parametrize("family", ["clip", "siglip"], ids=["class token", "no class token"])
@pytest.mark.parametrize("max_tiles", [1, 4, 10])
def test_token_count_is_the_models_at_odd_sizes(parts, tmp_path, family, max_tiles):
    vision_tower = tiny.vision_tower(tmp_path, family)
    model, processor = vilamr.assemble(parts.language_model, vision_tower, parts.conv_tower, max_tiles=max_tiles)
    for width, height in [(1, 1), (31, 33), (65, 32), (33, 97), (101, 50), (333, 7)]:
        inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image(size=(width, height))))
        features = torch.cat(model.get_image_features(inputs.pixel_values).pooler_output)
        assert (inputs.input_ids == processor.image_token_id).sum() == len(features)
        assert processor.get_image_text(height, width).count("<image>") == len(features)
        assert len(inputs.pixel_values) <= max_tiles + 1


@pytest.mark.parametrize(
    ("text", "images"),
    [
        (["<image><image>", "Hello"], [[tiny.image(0)], [tiny.image(1)]]),
        (["<image>", "<image>"], [[tiny.image(0), tiny.image(1)], []]),
        (["<image><image>", "Hello"], ((tiny.image(0),), (tiny.image(1),))),
        (["<image>"], [tiny.image(0), tiny.image(1)]),
        (["<image>"], [[]]),
    ],
)
def test_row_whose_images_do_not_match_its_tokens_is_refused(processor, text, images):
    with pytest.raises(ValueError, match="<image>"):
        processor(text=text, images=images)


@pytest.mark.parametrize("template", [None, tiny.CHATML, "{{ bos_token }}" + tiny.CHATML])
def test_every_way_to_tokenise_gives_one_bos(parts, tmp_path, template):
    folder = tiny.language_model(tmp_path, tokenizer=tiny.sentencepiece_tokenizer(chat_template=template))
    _, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower)
    image = tiny.image()
    chat = tiny.chat("Hello", image)
    [ids] = tiny.encode(processor, chat).input_ids.tolist()
    assert ids.count(processor.tokenizer.bos_token_id) == 1

    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    assert processor(text=text, images=image).input_ids == [ids]

    ours = ChatEncoder(processor)
    assert ours.prompt(chat, ours.media.prepare).ids == ours.prompt(chat, ours.media.layout).ids == ids

    prompt, completion = [{"role": "user", "content": "Hello"}], [{"role": "assistant", "content": "Red"}]
    for row in ({"messages": prompt + completion}, {"prompt": prompt, "completion": completion}):
        [collated] = DataCollatorForVisionLanguageModeling(processor)([row | {"images": [image]}])["input_ids"].tolist()
        assert collated[: len(ids)] == ids
        assert collated.count(processor.tokenizer.bos_token_id) == 1
