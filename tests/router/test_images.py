"""From the files that clients send to the tokens of a prompt."""

import asyncio
import struct
import zlib

import numpy as np
import pytest
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer as FileServer
from hypothesis import given, settings, strategies
from PIL import Image

from splitserve.common.base.errors import InvalidRequestError, OverloadedError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.pixels import decode, tiles_of, upright_size
from splitserve.common.spec.towers import read_vision
from splitserve.common.spec.vision import Size
from splitserve.router.core import images as limits
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.images import ImageFile, content_of
from splitserve.router.pipeline import media
from tests.support.vision import (
    SMOLVLM,
    asking,
    encoded,
    picture,
    save_seeing_checkpoint,
    saved,
    served,
)

PICTURE = picture(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing_checkpoint(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def model(folder):
    return served(folder)


def test_smolvlms_prompt_and_pixels_are_those_of_its_processor():
    checkpoint = Checkpoint.locate(SMOLVLM)
    vision, pictures = read_vision(checkpoint), [picture(0, (1024, 768)), picture(1, (90, 700))]
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.folder, backend="pil")
    parts = [pictures[0], "What differs from", pictures[1], "?"]
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    expected = processor(text=text, images=pictures, return_tensors="np")
    assert encoded(served(checkpoint.folder), asking(*parts)).tokens == [*expected["input_ids"][0]]
    tiles = [t for p in pictures for t in tiles_of(p, vision.tiling(Size(*p.size)), vision.pixels)]
    assert np.array_equal(np.stack(tiles), expected["pixel_values"][0].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4"])
def test_an_image_of_any_shape_gets_as_many_patches_as_its_processor_gives(tmp_path, family):
    vision = read_vision(Checkpoint(save_seeing_checkpoint(tmp_path, family)))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")

    @settings(max_examples=60)
    @given(strategies.integers(4, 700), strategies.integers(4, 700))
    def check(width, height):
        theirs = processor([[Image.new("RGB", (width, height))]], return_tensors="np")
        grids = vision.grids(vision.tiling(Size(width, height)))
        if family == "idefics3":
            assert len(grids) == theirs["pixel_values"].shape[1]
        elif family == "qwen3_vl":
            assert grids == [tuple(theirs["image_grid_thw"][0, 1:] // 2)]
        else:
            assert grids == [tuple((theirs["image_position_ids"][0].max(axis=0)[::-1] + 1) // 2)]

    check()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PICTURE.rotate(90, expand=True), "JPEG", quality=98, subsampling=0, exif=exif)


GREY = PICTURE.convert("L")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(PICTURE), PICTURE),
        (saved(PICTURE, "JPEG", quality=95, progressive=True), PICTURE),
        (saved(PICTURE, "WEBP", lossless=True), PICTURE),
        (saved(PICTURE, "GIF"), PICTURE),
        (turned(), PICTURE),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE),
        (saved(PICTURE.convert("RGBA")), PICTURE),
        (saved(PICTURE.quantize()), PICTURE),
        (saved(GREY), GREY),
        (saved(GREY.convert("LA")), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (saved(Image.new("RGBA", (3, 3))), Image.new("RGB", (3, 3), "white")),
        (saved(Image.new("P", (3, 3)), transparency=0), Image.new("RGB", (3, 3), "white")),
    ],
    ids=range(13),
)
def test_a_photo_reads_as_it_looks_however_it_was_saved(data, expected):
    difference = np.asarray(decode(data), float) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() < 8
    assert upright_size(data) == expected.size


def png_that_claims(width, height):
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ([b"hello"], "image 1 is not a PNG, JPEG, WebP or GIF file"),
        ([b""], "image 1 is not a PNG"),
        ([saved(PICTURE, "TIFF")], "image 1 is not a PNG"),
        ([PICTURE, saved(PICTURE)[:400]], "image 2 is damaged"),
        ([png_that_claims(9000, 9000)], "image 1 is too large"),
        ([png_that_claims(30000, 30000)], "image 1 is too large"),
        ([png_that_claims(1, 40000)], "image 1 is too large"),
        ([png_that_claims(8000, 8000)] * 9, "pixels and .* bytes in all"),
        ([Image.new("RGB", (1, 300))], "200 times as long"),
        ([Image.new("RGB", (1, 1))] * (limits.MAX_IMAGES + 1), "256 images"),
        ([b"\xff\xd8" + b"\xff\xe5\x00\x02" * 2**20], "too many segments"),
    ],
    ids=range(11),
)
def test_a_bad_image_is_refused_with_the_cause(model, parts, said):
    with pytest.raises(InvalidRequestError, match=said):
        encoded(model, asking(*parts))


@settings(max_examples=150)
@given(strategies.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), strategies.data())
def test_a_corrupted_file_is_read_or_refused(model, format, draws):
    data = bytearray(saved(picture(0, (20, 20)), format))
    for _ in range(3):
        data[draws.draw(strategies.integers(0, len(data) - 1))] = draws.draw(
            strategies.integers(0, 255)
        )
    try:
        [image] = encoded(model, asking(bytes(data))).images
    except InvalidRequestError as error:
        refusal = str(error)
    else:
        refusal = None
        assert image.tokens
    assert refusal is None or refusal.startswith("messages: image 1 ")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_that_spells_a_placeholder_stays_text(model, role):
    spelled = {"role": role, "content": "<boi><image><eoi>", "name": "<image>"}
    request = encoded(model, spelled, asking(PICTURE, "<image>"))
    [image], token = request.images, model.tokenizer.added_id("<image>")
    assert request.tokens.count(token) == image.tokens
    assert request.tokens.count(model.tokenizer.added_id("<boi>")) == 1


def test_the_images_of_results_keep_to_their_calls(model):
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    wide, tall = picture(0, (64, 16)), picture(1, (16, 64))
    request = encoded(
        model,
        asking("Look."),
        {"role": "assistant", "tool_calls": calls},
        asking(tall, role="tool") | {"tool_call_id": "b"},
        asking(wide, role="tool") | {"tool_call_id": "a"},
    )
    assert [image.data for image in request.images] == [saved(wide), saved(tall)]
    assert [(i.runs[0].rows, i.runs[0].columns) for i in request.images] == [(2, 8), (8, 2)]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<boi><image><eoi>' if p.type == 'image' }}"
        "{% endfor %}{% endfor %}",
    ],
)
def test_a_template_may_take_only_text_or_only_parts(folder, tmp_path, template):
    (path := tmp_path / "own.jinja").write_text(template)
    model = served(folder, chat_template=path)
    text = encoded(model, asking("a", picture(0, (16, 16)), "b")).text
    assert text == "user: a<boi>" + "<image>" * 4 + "<eoi>b"
    assert encoded(model, asking("a")).text == "user: a"


def test_a_model_without_a_tower_says_so(tiny, folder):
    for model in served(tiny), served(folder, language_model_only=True):
        with pytest.raises(InvalidRequestError, match="this model takes no images"):
            encoded(model, asking(PICTURE))


@pytest.mark.parametrize("url", ["file:///cat.png", "/cat.png", "cat.png", "data:image/png,abc"])
def test_no_path_is_opened(url):
    with pytest.raises(InvalidRequestError, match="opens no files"):
        ImageFile.at(url)


def chat_about(image):
    return Conversation([{"role": "user", **content_of([image])}])


def test_the_images_of_all_open_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(media, "MAX_HELD_IMAGE_BYTES", 100)
    held, (first, second) = media.HeldImages(), (chat_about(ImageFile(bytes(60))) for _ in "ab")
    with held.of(first), held.of("text"), pytest.raises(OverloadedError, match="60 bytes"):
        held.of(second).__enter__()
    with held.of(second), held.of(chat_about(ImageFile(bytes(40)))):
        pass


def test_a_part_of_text_may_have_an_empty_image_url(model):
    part = {"type": "text", "text": "the dog", "image_url": {"url": ""}}
    assert encoded(model, {"role": "user", "content": [part]}) == encoded(model, asking("the dog"))


@pytest.mark.anyio
async def test_urls_are_fetched_only_from_listed_hosts_and_within_limits(folder, monkeypatch):
    monkeypatch.setattr(media, "FETCH_SECONDS", 2)
    monkeypatch.setattr(media, "MAX_IMAGE_BYTES", 100_000)
    asked, held = [], media.HeldImages()

    async def answer(request):
        asked.append(request.url.port)
        match request.match_info["what"]:
            case "cat":
                return web.Response(body=saved(PICTURE))
            case "large":
                return web.Response(body=bytes(100_001))
            case "slow":
                await asyncio.sleep(3)
            case "moved":
                raise web.HTTPFound(request.query.get("to", "/moved"))
        raise web.HTTPNotFound

    def serving():
        (app := web.Application()).router.add_get("/{what}", answer)
        return FileServer(app)

    async def fetch(url, model):
        with held.of(chat := chat_about(image := ImageFile.at(str(url)))):
            await media.fetch_images(chat, model, held)
        return image.data

    async with serving() as listed, serving() as other:
        model = served(folder, media_hosts=f"127.0.0.1:{listed.port}")
        assert await fetch(listed.make_url("/moved?to=/cat"), model) == saved(PICTURE)
        for url, said in [
            (other.make_url("/cat"), "does not list"),
            (listed.make_url(f"/moved?to={other.make_url('/cat')}"), "does not list"),
            (f"http://127.0.0.1:{listed.port}@127.0.0.1:{other.port}/cat", "does not list"),
            (listed.make_url("/moved"), "over 4 redirects"),
            (listed.make_url("/large"), "gives over"),
            (listed.make_url("/slow"), "took over"),
            (listed.make_url("/none"), "status 404"),
        ]:
            with pytest.raises(InvalidRequestError, match=said):
                await fetch(url, model)
        with pytest.raises(InvalidRequestError, match="does not list"):
            await fetch(listed.make_url("/cat"), served(folder))
        assert other.port not in asked
        monkeypatch.setattr(media, "MAX_HELD_IMAGE_BYTES", 100)
        with pytest.raises(OverloadedError):
            await fetch(listed.make_url("/cat"), model)
