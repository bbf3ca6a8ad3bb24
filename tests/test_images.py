import io

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stoker.media.cache import Cache
from stoker.media.encoded import BadFile, Files
from stoker.media.images import CenterCrop, Shrink, decode
from stoker.media.store import DecodedStore
from stoker.nn.augment import OPERATIONS, mix_pair, random_crop


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


ORANGE = Image.new("RGB", (9, 9), (255, 102, 0))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(ORANGE.convert("CMYK"), "JPEG", quality=100), (255, 102, 0)),
        (encoded(ORANGE.convert("P")), (255, 102, 0)),
        (encoded(ORANGE.convert("RGBA")), (255, 102, 0)),
        (encoded(Image.new("RGBA", (9, 9), (9, 99, 9, 0))), (255, 255, 255)),
        (encoded(Image.new("L", (9, 9), 77)), (77, 77, 77)),
        (encoded(Image.new("I;16", (9, 9), 77 * 257)), (77, 77, 77)),
        (encoded(Image.new("F", (9, 9), 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=["cmyk", "palette", "opaque", "transparent", "grey", "16-bit", "float"],
)
def test_every_mode_gives_the_right_colour(content, colour):
    assert np.abs(np.asarray(decode(content), int) - colour).max() <= 1


@pytest.mark.parametrize("fit", [Shrink(100), CenterCrop((16, 16), 0.9)])
def test_exif_rotation_is_applied(fit):
    upright, exif = Image.fromarray(noise(40, 24)), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(fit(encoded(upright.rotate(90, expand=True), exif=exif)), fit(encoded(upright)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encoded(ORANGE, "EPS"), "not an image"),
        (encoded(Image.fromarray(noise(64, 64)), "JPEG")[:1200], "truncated"),
        (b"P5 20000 20000 255\n", "exceeds limit"),
        (encoded(Image.new("F", (9, 9), 300), "TIFF"), "outside 0 to 1"),
    ],
    ids=["empty", "text", "postscript", "truncated", "huge", "range"],
)
def test_bad_images_say_why(content, cause):
    with pytest.raises(BadFile, match=cause):
        decode(content)


@given(
    st.integers(20, 200),
    st.integers(20, 200),
    st.sampled_from([(32, 32), (24, 40)]),
    st.sampled_from([0.875, 0.95, 1]),
)
def test_validation_pixels_equal_timms(height, width, size, crop):
    image = Image.fromarray(noise(height, width))
    theirs = timm.data.create_transform(size, crop_pct=crop, interpolation="bilinear", normalize=False)(image)
    assert np.array_equal(CenterCrop(size, crop).fit(image), theirs.permute(1, 2, 0))


def test_a_thin_strip_is_cropped_without_being_blown_up():
    assert (CenterCrop((224, 224), 1).fit(Image.new("RGB", (200_000, 1), "red")) == (255, 0, 0)).all()


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0.01, 1), st.integers(0, 99))
def test_a_random_crop_has_the_asked_size_and_only_the_images_pixels(height, width, area, seed):
    image = torch.full((3, height, width), 93, dtype=torch.uint8)
    crop = random_crop(image, (16, 24), area, np.random.default_rng(seed))
    assert crop.shape == (3, 16, 24)
    assert (crop == 93).all()


@given(st.sampled_from([(1, 0), (0, 1), (0.2, 1)]), st.integers(0, 999))
def test_a_mixed_label_is_the_share_of_the_pixels(alphas, seed):
    pair = torch.tensor([250, 0], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 3, 12, 20)
    kept = mix_pair(pair, *alphas, np.random.default_rng(seed))
    assert (pair.float().mean((1, 2, 3)) / 250).tolist() == pytest.approx([kept, 1 - kept], abs=0.003)


@pytest.mark.parametrize("operation", OPERATIONS[1:])
def test_each_randaugment_operation_changes_a_copy(operation):
    image = torch.from_numpy(noise(24, 24) // 4 * 3).permute(2, 0, 1)
    before = image.clone()
    changed = operation(image, 0.5)
    assert (changed.shape, changed.dtype) == (image.shape, torch.uint8)
    assert not torch.equal(changed, before)
    assert torch.equal(image, before)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(10)]
    for number, path in enumerate(paths):
        Image.fromarray(noise(50, 50, number)).save(path)
    return paths


def store_of(files, side=50, budget_gb=1):
    return DecodedStore(Files(files), np.arange(len(files)), Shrink(side), Cache(budget_gb))


def test_a_scan_is_reused_until_a_file_changes(files, monkeypatch):
    store_of(files)
    with monkeypatch.context() as patch:
        patch.delattr(Files, "read")
        assert np.array_equal(store_of(files).values(3), noise(50, 50, 3))
    Image.fromarray(noise(50, 50, 99)).save(files[3])
    assert np.array_equal(store_of(files).values(3), noise(50, 50, 99))


def test_the_cache_keeps_to_its_budget_and_the_pixels_stay_the_same(files, tmp_path):
    for side in (50, 49, 48, 50):
        store = store_of(files, side, budget_gb=40e-6)
        assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("pixels")) <= 40_000
    assert all(np.array_equal(store.values(number), noise(50, 50, number)) for number in range(10))


def test_a_damaged_cache_is_rebuilt(files, tmp_path):
    store_of(files)
    next((tmp_path / "cache").rglob("pixels")).write_bytes(b"short")
    assert np.array_equal(store_of(files).values(9), noise(50, 50, 9))
