"""The Segment Anything example, on tiny models with random weights."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nestvmap
from nestvmap.kernels import thresholds

transformers = pytest.importorskip("transformers")
torchvision = pytest.importorskip("torchvision")
Image = pytest.importorskip("PIL.Image")
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "sam"))

import inputs  # noqa: E402
import models  # noqa: E402
import pipeline  # noqa: E402
import segment  # noqa: E402

SHAPES = [(40, 60, 3, 2), (90, 33, 1, 4), (17, 17, 5, 1)]  # height, width, objects, clicks
KINDS = [("points", "labels"), ("boxes",), ("points", "labels", "boxes"), ()]


@pytest.fixture(scope="module", params=models.CHECKPOINTS)
def segmenter(request):
    return pipeline.Segmenter(models.untrained(request.param), -9.0, 0.05, 0.95, grid=2)


def examples(keys):
    made = []
    for height, width, objects, clicks in SHAPES:
        size = torch.tensor([width, height])
        corners = (torch.rand(objects, 2, 2) * size).sort(1).values
        full = {
            "image": torch.randint(256, (3, height, width), dtype=torch.uint8),
            "points": torch.rand(objects, clicks, 2) * size,
            "labels": torch.randint(-1, 2, (objects, clicks)),
            "boxes": corners.flatten(1),
        }
        made.append({key: full[key] for key in ("image", *keys)})
    return made


@torch.no_grad()
def assert_matches(segmenter, batch, **options):
    results = nestvmap.vmap(segmenter, fallback="error", **options)(batch)
    assert any(len(masks) for masks in results["masks"])
    for i, example in enumerate(batch):
        got, want = {key: column[i] for key, column in results.items()}, segmenter(example)
        assert segment.mismatch(got, want) is None
        assert got["boxes"].equal(want["boxes"])


@pytest.mark.parametrize("keys", KINDS, ids="-".join)
def test_each_kind_of_prompt_is_one_pass(segmenter, keys):
    assert_matches(segmenter, examples(keys), split="error")


def test_mixed_prompts_in_chunks_as_for_large_images(segmenter, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 0)
    batch = [example for row in zip(*map(examples, KINDS[1:])) for example in row]
    assert_matches(segmenter, batch, split="allow", chunk_size=5)


def test_an_image_may_keep_no_mask(segmenter):
    batch = examples(KINDS[0])
    with torch.no_grad():
        best = sorted(float(segmenter(example)["scores"][0]) for example in batch)
    strict = pipeline.Segmenter(segmenter.model, (best[0] + best[1]) / 2, 0.05)
    assert_matches(strict, batch, split="error")


@torch.no_grad()
def test_agrees_with_transformers_processor(segmenter):
    square = {"height": segmenter.side, "width": segmenter.side}
    if segmenter.pads:
        images = transformers.SamImageProcessor(size={"longest_edge": 64}, pad_size=square)
        processor = transformers.SamProcessor(images)
    else:
        processor = transformers.Sam2Processor(transformers.Sam2ImageProcessor(size=square))
    batch = examples(KINDS[2])
    logits = [torch.randn(len(example["boxes"]), 16, 16) for example in batch]

    def f(example, low):
        high = segmenter.upscale(low, example["image"].shape[1:])
        return segmenter.prepare(example["image"]), segmenter.prompts(example), high

    pixels, prompts, high = nestvmap.vmap(f, fallback="error", split="error")(batch, logits)
    for i, example in enumerate(batch):
        given = {f"input_{key}": [example[key].tolist()] for key in KINDS[2]}
        theirs = processor(example["image"], **given, return_tensors="pt")
        # The processor resizes in 8 bits, and rounds after each of the two directions.
        one_level = 1.001 / min(pipeline.STD)
        torch.testing.assert_close(pixels[i], theirs["pixel_values"][0], rtol=0, atol=one_level)
        for key in given:
            torch.testing.assert_close(prompts[key][i], theirs[key].to(prompts[key].dtype))
        sizes = [theirs[key] for key in ("original_sizes", "reshaped_input_sizes") if key in theirs]
        (wanted,) = processor.post_process_masks([logits[i][:, None]], *sizes, binarize=False)
        torch.testing.assert_close(high[i], wanted[:, 0])


def test_fine_tuning_gives_the_loops_gradients(segmenter):
    batch = examples(KINDS[2])
    targets = [(torch.rand(n, h, w) < 0.5).float() for h, w, n, _ in SHAPES]

    def loss(example, target):
        embeddings = segmenter.model.get_image_embeddings(segmenter.prepare(example["image"])[None])
        logits, scores = segmenter.decode(embeddings, segmenter.prompts(example))
        logits = segmenter.upscale(logits, target.shape[1:])
        return F.binary_cross_entropy_with_logits(logits, target) + scores.square().mean()

    weights = list(segmenter.model.mask_decoder.parameters())
    batched = nestvmap.vmap(loss, fallback="error", split="error")(batch, targets)
    got, want = (
        torch.autograd.grad(losses.sum(), weights, materialize_grads=True)
        for losses in (batched, torch.stack(list(map(loss, batch, targets))))
    )
    scale = max(float(gradient.abs().max()) for gradient in want)
    assert scale > 0
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * scale)


def test_boxes_and_suppression_agree_with_torchvision():
    masks = [torch.rand(n, h, w) < 0.01 for h, w, n, _ in SHAPES]
    for mask, boxes in zip(masks, nestvmap.vmap(pipeline.boxes_of, fallback="error")(masks)):
        filled = mask.flatten(1).any(1)
        assert boxes[filled].equal(torchvision.ops.masks_to_boxes(mask[filled]).long())
        assert not boxes[~filled].any()

    chain = torch.arange(30)[:, None] * torch.tensor([2, 0, 2, 0]) + torch.tensor([0, 0, 9, 9])
    lists = [torch.randint(12, (n, 2, 2)).sort(1).values.flatten(1) for n in (0, 1, 40)] + [chain]
    suppress = nestvmap.vmap(pipeline.suppress, (0, 0, None), fallback="error", split="allow")
    kept = suppress(lists, [torch.ones(len(boxes), dtype=torch.bool) for boxes in lists], 0.5)
    for boxes, keep in zip(lists, kept):
        wanted = torchvision.ops.nms(boxes.float(), -torch.arange(len(boxes)).float(), 0.5)
        assert keep.nonzero()[:, 0].equal(wanted)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "1", "I;16"])
def test_image_modes(mode, tmp_path):
    image = Image.new("L", (6, 4))
    image.putpixel((5, 0), 255)
    image.convert(mode).save(tmp_path / "a.tif")
    pixels = inputs.without_prompts(tmp_path / "a.tif").example()["image"]
    assert pixels.shape == (3, 4, 6)
    assert pixels[:, 0, 5].tolist() == [255] * 3 and pixels.sum() == 3 * 255


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_images_are_read_upright_and_on_white(name, tmp_path):
    image, exif = Image.new("RGBA", (6, 4), "black"), Image.Exif()
    image.putpixel((0, 0), (0, 0, 0, 0))
    exif[0x0112] = 6  # turn right to view
    image.save(tmp_path / name, exif=exif)
    pixels = inputs.without_prompts(tmp_path / name).example()["image"]
    assert pixels.shape == (3, 6, 4)
    assert pixels[0].nonzero().tolist() == [[0, 3]]


def test_a_transparent_level_of_a_16_bit_image_is_white(tmp_path):
    image = Image.new("I;16", (3, 1))
    image.putdata([0, 1000, 5000])
    image.save(tmp_path / "a.png", transparency=0)
    pixels = inputs.without_prompts(tmp_path / "a.png").example()["image"]
    assert pixels[0].tolist() == [[255, 51, 255]]


def test_an_unwritable_overlay_is_named_before_any_model_loads(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(models, "pretrained", lambda name: pytest.fail("a model was loaded"))
    images = [str(tmp_path / name) for name in ("a.png", "b.png")]
    for path in images:
        Image.new("L", (6, 4)).save(path)
    (tmp_path / "b.masks.png").mkdir()
    assert segment.main([*images, "--out", str(tmp_path)]) == 2
    assert "b.masks.png: cannot write" in capsys.readouterr().err
    assert not (tmp_path / "a.masks.png").exists()


def test_a_prompt_file_from_another_system(tmp_path):
    Image.new("RGB", (6, 4)).save(tmp_path / "caf\u00e9.png")
    text = '[{"image": "cafe\u0301.png", "objects": [{"points": [[1, 2.5]], "box": null}]}]\r\n'
    (tmp_path / "p.json").write_text(text, encoding="utf-16")
    (job,) = inputs.read_prompts(tmp_path / "p.json")
    assert {key: t.tolist() for key, t in job.prompts.items()} == {
        "points": [[[1, 2.5]]],
        "labels": [[1]],
    }


def entry(*objects, image="a.png"):
    return json.dumps([{"image": "a.png"}, {"image": image, "objects": objects}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"image": "a.png",}]', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="too deep"),
        (entry(image="exif.png"), "exif.png: cannot read this image"),
        ('{"a.png": []}', "expected a list"),
        ('[{"image": "a.png", "image": "a.png"}]', '"image" appears twice'),
        ('[{"objects": []}]', 'entry 1: "image" must be'),
        (entry(image="missing.png"), "missing.png: cannot read this image"),
        (entry(image="p.json"), "p.json: cannot read this image"),
        (entry(image="cut.png"), "cut.png: cannot read this image"),
        (
            entry({"points": [[1, 1], [5, 20]]}),
            "entry 2 (a.png), object 1, point 2: [5, 20] is out",
        ),
        (entry({"points": [[float("nan"), 1]]}), "is outside the image"),
        (entry({"points": [1, 1]}), '"points" must be a list like'),
        (entry({"points": [["1", 1]]}), "expected the numbers [x, y]"),
        (entry({"points": [[1, 1]], "labels": [1, 0]}), "one label for each point"),
        (entry({"points": [[1, 1]], "labels": [2]}), "labels are 1"),
        (entry({"point": [[1, 1]]}), 'unknown key "point"'),
        (entry({}), 'object 1: needs "points"'),
        (entry({"box": [9, 1, 3, 5]}), "is empty"),
        (entry({"box": [0, 0, 31, 20]}), "30 wide and 20 high"),
        (entry({"box": [0, 0, 30, 20]}, {"points": [[1, 1]]}), "object 2: its kind of prompt"),
    ],
)
def test_bad_input_is_named_before_any_model_loads(text, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(models, "pretrained", lambda name: pytest.fail("a model was loaded"))
    Image.effect_noise((30, 20), 50).save(tmp_path / "a.png")
    Image.new("L", (6, 4)).save(tmp_path / "exif.png", exif=b"Exif\0\0II*\0")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    (tmp_path / "p.json").write_text(text)
    assert segment.main(["--prompts", str(tmp_path / "p.json"), "--out", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert message in error and "p.json" in error


def test_the_command_writes_overlays_and_checks_them(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(models, "pretrained", models.untrained)
    Image.effect_noise((30, 20), 50).save(tmp_path / "a.png")
    Image.effect_noise((25, 40), 50).save(tmp_path / "b.jpg")
    clicks = {"points": [[3, 4]]}, {"points": [[9, 9], [20, 5]], "labels": [1, 0]}
    (tmp_path / "p.json").write_text(entry(*clicks))
    command = [str(tmp_path / "b.jpg"), "--prompts", str(tmp_path / "p.json"), "--check"]
    command += ["--out", str(tmp_path / "out"), "--min-iou=-9", "--min-stability=0", "--grid=2"]
    assert segment.main(command) == 0
    assert capsys.readouterr().out.count("matches the loop") == 3
    sizes = {path.name: inputs.read_image(path).size for path in (tmp_path / "out").iterdir()}
    assert sizes == {"a.masks.png": (30, 20), "a-2.masks.png": (30, 20), "b.masks.png": (25, 40)}

    def wrong_vmap(f, vmap=nestvmap.vmap, **options):
        return vmap(lambda example: (r := f(example)) | {"masks": ~r["masks"]}, **options)

    monkeypatch.setattr(nestvmap, "vmap", wrong_vmap)
    assert segment.main(command) == 1
    assert "DIFFERS from the loop" in capsys.readouterr().out


def test_the_default_photographs_and_prompts_are_valid():
    pytest.importorskip("skimage")
    jobs = segment.find_jobs([], None)
    assert len({job.example()["image"].shape for job in jobs}) == len(jobs) == 5
