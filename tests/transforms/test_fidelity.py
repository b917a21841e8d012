"""The fused path against torchvision on Pillow images, with the same random parameters."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as reference

from datamodules.kernel import geometry, store
from datamodules.table.fields import Kind
from datamodules.transforms.program import Program
from tests.data import PLAIN, TO_FLOAT, encode, folder, gap, hwc, noise, photo, rows, write

SMOOTH = [InterpolationMode.BICUBIC, InterpolationMode.LANCZOS]
sides = st.integers(1, 90)
pairs = st.tuples(sides, sides)
libraries = st.sampled_from([v1, v2])


def pipeline(transform):
    return Program.compile(transform).pipelines[0]


def drawn(transform, size, seeds):
    """For each seed and step: top, left, height and width, and whether it flips."""
    sizes = np.array([size[::-1]] * len(seeds))
    windows = pipeline(transform).head.draw(sizes, np.array(seeds, np.uint64)).windows
    flips = (windows[..., [geometry.DOWN]] < 0) | (windows[..., [geometry.ACROSS]] < 0)
    return np.concatenate([windows[..., [geometry.TOP, geometry.LEFT, geometry.HEIGHT, geometry.WIDTH]], flips], -1)


def torchvision_result(image, transforms, seed):
    """Torchvision's own operations, given the parameters that the program draws."""
    numbers = [step.number for step in pipeline(transforms).head.steps]
    windows = drawn(transforms, image.size, [seed])[0].tolist()
    for number, step in enumerate(transforms, start=1):
        own, kind = [each for each, of in zip(windows, numbers, strict=True) if of == number], type(step).__name__
        if kind == "RandomResizedCrop":
            image = reference.resized_crop(image, *own[0][:4], step.size, step.interpolation)
        elif kind == "RandomCrop":
            height, width = own[-2][2:4] if len(own) > 1 else image.size[::-1]
            if step.padding is not None:
                image = _padded(image, step)
            image = reference.pad(image, [(width - image.width) // 2, (height - image.height) // 2], step.fill)
            image = reference.crop(image, *own[-1][:4])
        elif kind.endswith("Flip"):
            image = type(step)(float(own[0][4]))(image)
        else:
            image = step(image)
    return image


def _padded(image, crop):
    padding = crop._extract_params_for_v1_transform()["padding"] if isinstance(crop, v2.Transform) else crop.padding
    return reference.pad(image, padding, crop.fill, crop.padding_mode)


@st.composite
def resizes(draw, filters):
    library, mode = draw(libraries), draw(st.sampled_from(filters))
    short = draw(sides)
    options = [
        library.Resize(draw(pairs), mode),
        library.Resize(short, mode),
        library.Resize(short, mode, max_size=short + draw(sides)),
        library.RandomResizedCrop(draw(pairs), scale=(draw(st.floats(0.01, 1)), 1.0), interpolation=mode),
    ]
    return draw(st.sampled_from(options))


@st.composite
def moves(draw):
    library, fill = draw(libraries), draw(st.integers(0, 255))
    padding = draw(st.sampled_from([3, [1, 4], [1, 2, 3, 4]]))
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric"]))
    options = [
        library.CenterCrop(draw(pairs)),
        library.RandomCrop(draw(pairs), draw(st.sampled_from([None, padding])), pad_if_needed=True, fill=fill),
        library.RandomCrop(2, padding, padding_mode=mode),
        library.Pad(padding, (fill, 7, 200), mode),
        library.RandomHorizontalFlip(),
        library.RandomVerticalFlip(),
    ]
    return draw(st.sampled_from(options))


def recipes(filters):
    return st.tuples(st.lists(moves(), max_size=2), resizes(filters), st.lists(moves(), max_size=2)).map(
        lambda parts: [*parts[0], parts[1], *parts[2]]
    )


def differences(image, transforms, seed):
    recipe = pipeline(transforms)
    assert not recipe.rest
    try:
        expected = torchvision_result(image, transforms, seed)
    except ValueError:  # a side of no pixels, which torchvision refuses
        assume(False)
    actual = recipe(image, seed)
    assert actual.size == expected.size
    return gap(actual, expected)


@settings(max_examples=300)
@given(pairs, recipes([InterpolationMode.BILINEAR]), st.integers(0, 2**64 - 1))
def test_bilinear_recipes_are_within_one_grey_level(size, transforms, seed):
    assert differences(noise(0, size), transforms, seed).max() <= 1


@settings(max_examples=200)
@given(pairs, recipes([InterpolationMode.NEAREST]), st.integers(0, 2**32))
def test_nearest_recipes_are_exact(size, transforms, seed):
    assert differences(noise(0, size), transforms, seed).max() == 0


@given(pairs, resizes(SMOOTH), st.integers(0, 2**32))
def test_bicubic_and_lanczos_are_within_half_a_level_on_average(size, transform, seed):
    found = differences(photo(0, size), [transform], seed)
    assume(found.size > 100)
    assert found.mean() < 0.5


@given(pairs, st.lists(resizes([InterpolationMode.BILINEAR]), min_size=2, max_size=2), st.integers(0, 2**32))
def test_two_resizes_are_within_two_levels(size, transforms, seed):
    assert differences(noise(0, size), transforms, seed).max() <= 2


MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
ENDINGS = {
    "v1": [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "v2": [*TO_FLOAT, v2.Normalize(MEAN, STD), v2.ToPureTensor()],
    "converted": [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
    "unscaled": [v2.ToImage(), v2.ToDtype(torch.float32)],
    "bytes": [v2.PILToTensor()],
    "grey": [v1.Grayscale(), v1.ToTensor(), v1.Normalize([0.5], [0.25])],
    "grey as three": [v2.Grayscale(3), *TO_FLOAT, v2.Normalize(MEAN, STD)],
    "resize of a tensor": [v2.ToImage(), v2.Resize((20, 12)), v2.ToDtype(torch.float32, scale=True)],
    "resize of floats": [v1.ToTensor(), v1.Resize((20, 12)), v1.Normalize([0.5], [0.25])],
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_batches_match_torchvision_in_type_and_value(tmp_path, ending, channels_last):
    images = [photo(number, (50 + 9 * number, 47)) for number in range(3)]
    write(tmp_path, {f"a/{number}.png": encode(image) for number, image in enumerate(images)})
    transform = v1.Compose([v1.Resize(30), v1.CenterCrop(25), *ending])
    loader = folder(tmp_path, train_transform=transform, shuffle=False, channels_last=channels_last).train_dataloader()
    actual, expected = next(iter(loader))["image"], torch.stack([transform(image) for image in images])
    assert loader.path.startswith("fused")
    assert actual.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    level = float(expected.max() - expected.min()) / 200
    torch.testing.assert_close(actual, expected, atol=2 * level, rtol=0)


@pytest.mark.parametrize("width", [208, 217, 232])
@pytest.mark.parametrize("edits", [[], [v2.RandomInvert(1)]])
def test_recipes_give_the_same_pixels_in_a_batch_that_is_streamed_to_memory(tmp_path, width, edits):
    write(tmp_path, {f"a/{number}.png": encode(noise(number, (40, 30))) for number in range(16)})
    transform = [v2.Resize((224, width)), *edits, *TO_FLOAT, v2.Normalize(MEAN, STD)]
    large, small = (
        torch.cat(
            [each["image"] for each in folder(tmp_path, train_transform=transform, batch_size=size).train_dataloader()]
        )
        for size in (16, 2)
    )
    assert large.numel() >= store.WORTH_STREAMING
    assert torch.equal(large, small)


class Shifted(v2.CenterCrop):
    def forward(self, image):
        return super().forward(image).rotate(90)


@pytest.mark.parametrize(
    "steps",
    [
        [Shifted(20)],
        [v2.Resize(20, InterpolationMode.BOX)],
        [v2.ToImage(), v2.Resize(20, antialias=False)],
        [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Pad(3)],
        [v1.Lambda(lambda image: image.convert("L")), v1.CenterCrop(20)],
        [v1.Lambda(lambda image: v1.ToTensor()(image)), v1.CenterCrop(20), v1.Normalize(MEAN, STD)],
        [v2.ToImage(), v2.Lambda(lambda image: 255 - image, tv_tensors.Image)],
        [v1.Lambda(np.array), v2.ToPILImage(), v2.RandomInvert(1.0)],
        [v2.RandomRotation((30, 30), expand=True), v2.Pad(2), v2.RandomInvert(1.0)],
        [v1.ToTensor(), v1.Normalize(MEAN, STD), v2.GaussianBlur(3, 1.0)],
        [v2.Grayscale(), v2.RandomInvert(1.0), v2.RGB(), v2.Pad(1, (255, 0, 0))],
        [v2.RandomApply([v2.CenterCrop(20), v2.RandomInvert(1.0)], 1.0)],
    ],
)
def test_other_steps_run_unchanged_in_workers(tmp_path, steps):
    write(tmp_path, {"a/0.png": encode(photo(0))})
    transform = v2.Compose([*steps, *TO_FLOAT])
    loader = folder(tmp_path, train_transform=transform, num_workers=1).train_dataloader()
    torch.testing.assert_close(rows(loader)[0]["image"], transform(photo(0)).as_subclass(torch.Tensor))
    assert "worker processes" in loader.path


@pytest.mark.parametrize("size", [(1600, 1200), (1203, 901)])
@pytest.mark.parametrize("side", [28, 50, 110])
def test_reduced_scale_decoding_is_within_half_a_level_on_average(tmp_path, size, side):
    write(
        tmp_path, {"a/0.jpg": encode(photo(0, (400, 300)).resize(size, Image.Resampling.BICUBIC), "JPEG", quality=90)}
    )
    transform = v2.Compose([v2.Resize(side), v2.CenterCrop(side), v2.PILToTensor()])
    assert pipeline(transform).head.passes[Kind.IMAGE][0].reduction(size[::-1]) > 1
    (row,) = rows(folder(tmp_path, **{**PLAIN, "train_transform": transform}).train_dataloader())
    assert gap(hwc(row["image"]), hwc(transform(Image.open(tmp_path / "a/0.jpg")))).mean() < 0.5


@pytest.mark.parametrize("size", [(500, 375), (60, 400)])
def test_random_resized_crops_follow_torchvisions_distribution(size):
    crop = v1.RandomResizedCrop(8)
    torch.manual_seed(0)
    theirs = np.array([crop.get_params(noise(0, size), crop.scale, crop.ratio) for _ in range(1500)])
    ours = drawn(crop, size, range(6000))[:, 0]
    for value in (
        lambda box: box[:, 0],
        lambda box: box[:, 1],
        lambda box: box[:, 2] * box[:, 3],
        lambda box: box[:, 2] / box[:, 3],
    ):
        assert stats.ks_2samp(value(ours), value(theirs)).pvalue > 0.001


def test_crops_are_uniform_and_flips_independent_of_them():
    windows = drawn([v2.RandomCrop(6), v2.RandomHorizontalFlip(0.3)], (10, 9), range(8000))
    counts = np.histogramdd(np.stack([windows[:, 0, 0], windows[:, 0, 1], windows[:, 1, 4]], 1), (4, 5, 2))[0]
    assert stats.chisquare(counts.ravel(), np.tile([0.7, 0.3], 20) * 400).pvalue > 0.001


@pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="this is that run")
def test_the_kernel_stays_in_bounds(tmp_path):
    """These property tests once more, with Numba's checks on and so a compile cache of their own."""
    files = [__file__, Path(__file__).with_name("test_edits.py"), Path(__file__).parents[1] / "decode"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        *files,
        "-k",
        "recipes or lanczos or generated or same_parameters or extreme",
    ]
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@given(st.integers(0, 1000), st.booleans(), st.tuples(st.integers(2, 60), st.integers(2, 60)))
def test_a_zoom_is_torchvisions_affine(seed, flip, size):
    image, fill = noise(seed, size), (9, 114, 200)
    zoom = v2.RandomAffine(0, (0.3, 0.2), (0.4, 2), interpolation=v2.InterpolationMode.BILINEAR, fill=fill)
    program = Program.compile([v2.RandomHorizontalFlip(flip), zoom])
    _, _, _, _, top, left, pitch, _, _ = (
        program.pipelines[0].head.draw.one(size[::-1], seed).windows[0, 1] / 2**32
    ).tolist()
    shifts = [round((side / 2 - start) / pitch - side / 2) for side, start in zip(size, (left, top), strict=True)]
    assert abs(shifts[0]) <= 0.3 * size[0] + 0.5
    assert abs(shifts[1]) <= 0.2 * size[1] + 0.5
    theirs = v2.functional.affine(
        v2.RandomHorizontalFlip(flip)(image), 0, shifts, 1 / pitch, 0, zoom.interpolation, list(fill)
    )
    assert gap(program(image, seed), theirs).max() <= 1
