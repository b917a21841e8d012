"""Colour steps, warps and policies against their libraries: the same pixels, and the same distributions."""

import random

import numpy as np
import PIL
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from scipy import stats
from timm.data import auto_augment, create_transform, random_erasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, autoaugment, v2
from torchvision.transforms.v2 import functional as reference

from datamodules.kernel import edits, warp
from datamodules.system.seeding import reseed
from datamodules.transforms.program import Program
from tests.data import TO_FLOAT, gap, noise, photo

NEAREST, BILINEAR, BICUBIC = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
BY_TYPE = {Image.Image: 30, tv_tensors.Image: (60, 70, 80), "others": 90}
NORMALISE = v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.25, 0.3])

libraries, seeds, factors = st.sampled_from([v1, v2]), st.integers(0, 2**64 - 1), st.floats(0, 3)
filters, fills = st.sampled_from([NEAREST, BILINEAR, BICUBIC]), st.integers(0, 255)


@st.composite
def images(draw, least=1):
    size = draw(st.integers(least, 70)), draw(st.integers(least, 70))
    image = draw(st.sampled_from([noise, photo]))(draw(st.integers(0, 9)), size)
    image = image.point(lambda level: 60 + level // 2) if draw(st.booleans()) else image
    return image.convert(draw(st.sampled_from(["RGB", "RGB", "L"])))


def fused(transform):
    program = Program.compile(transform)
    assert not program.user_code
    return program


def warp_arguments(program, image, seed):
    actions = program.pipelines[0].head.draw.one(image.size[::-1], seed).actions
    return actions[0, 0, edits.ARGUMENTS + warp.STYLE + 1 :].tolist()


@st.composite
def colour_steps(draw):
    library, factor = draw(libraries), draw(factors)
    options = [
        library.ColorJitter(brightness=(factor, factor)),
        library.ColorJitter(contrast=(factor, factor)),
        library.ColorJitter(saturation=(factor, factor)),
        library.RandomAdjustSharpness(factor, 1),
        library.RandomSolarize(draw(st.floats(0, 256)), 1),
        library.RandomPosterize(draw(st.integers(1, 8)), 1),
        library.RandomAutocontrast(1),
        library.RandomEqualize(1),
        library.RandomInvert(1),
        library.RandomGrayscale(1),
    ]
    return draw(st.sampled_from(options))


@settings(max_examples=500)
@given(images(), colour_steps())
def test_colour_steps_give_pillows_pixels_for_the_same_parameters(image, step):
    # A blend rounds down, as on tensors and in older Pillows. Pillow 13.1 rounds to the nearest.
    blends = type(step).__name__ in ("ColorJitter", "RandomAdjustSharpness")
    excess = np.asarray(step(image), int) - np.asarray(fused(step)(image, 0))
    # Older Pillows reckon autocontrast in floats, which may fall just short of a whole level.
    falls_short = type(step).__name__ == "RandomAutocontrast" and int(PIL.__version__.split(".")[0]) < 13
    assert -falls_short <= excess.min() <= excess.max() <= blends


@given(images(), st.floats(-0.5, 0.5))
def test_hue_gives_the_pixels_of_tensors_for_the_same_parameters(image, turn):
    steps = v2.Compose([v2.PILToTensor(), v2.ColorJitter(hue=(turn, turn))])
    assert gap(fused(steps)(image, 0), steps(image)).max() <= 1


@given(images(least=12), libraries, st.floats(0.1, 5), st.tuples(*[st.sampled_from([1, 3, 9, 23])] * 2))
def test_blur_gives_torchvisions_pixels_for_the_same_parameters(image, library, sigma, size):
    step = library.GaussianBlur(size, sigma)
    assert gap(fused(step)(image, 0), step(image)).max() <= 1


@settings(max_examples=200)
@given(images(), st.floats(0, 6))
def test_pillows_blur_is_exact_for_the_same_parameters(image, sigma):
    from lightly.transforms import GaussianBlur

    step = GaussianBlur(prob=1, sigmas=(sigma, sigma))
    assert gap(fused(step)(image, 0), step(image)).max() == 0


@given(images(), colour_steps())
def test_colour_steps_on_floats_are_within_a_level_for_the_same_parameters(image, step):
    assume(type(step).__name__ in ("ColorJitter", "RandomInvert", "RandomGrayscale", "RandomAutocontrast"))
    steps = v2.Compose([*TO_FLOAT, step])
    assert gap(fused(steps)(image, 0), steps(image)).max() * 255 <= 2.01  # Pillow also rounds the grey that it blends


def assert_warped_alike(actual, expected):
    """A place that is on the very edge of a pixel, or of the image, may fall to either side."""
    wrong = (gap(actual, expected) > 1).reshape(actual.height * actual.width, -1).any(1)
    assert wrong.sum() <= 1


@settings(max_examples=300)
@given(images(), libraries, st.integers(-3600, 3600), filters, fills, st.sampled_from([None, [3, 5]]))
def test_rotation_gives_pillows_pixels_for_the_same_parameters(image, library, tenths, filter, fill, centre):
    angle = float(np.float32(tenths / 10.01))
    step = library.RandomRotation((angle, angle), filter, center=centre, fill=fill)
    assert_warped_alike(fused(step)(image, 0), step(image))


@given(images(), st.sampled_from([0, 90, 180, 270]), filters)
def test_right_angles_are_exact_for_the_same_parameters(image, angle, filter):
    step = v2.RandomRotation((angle, angle), filter)
    image = image.crop((0, 0, min(image.size), min(image.size)))
    assert gap(fused(step)(image, 0), step(image)).max() == 0


@settings(max_examples=300)
@given(images(), libraries, seeds, filters, fills)
def test_affine_warps_give_pillows_pixels_for_the_same_parameters(image, library, seed, filter, fill):
    program = fused(library.RandomAffine(180, (0.3, 0.2), (0.5, 2), (-30, 30, -20, 20), filter, fill))
    angle, across, down, scale, *shear = warp_arguments(program, image, seed)[:6]
    shift = [round(across * image.width), round(down * image.height)]
    assert_warped_alike(program(image, seed), reference.affine(image, angle, shift, scale, shear, filter, fill))


@settings(max_examples=200)
@given(images(least=16), libraries, seeds, st.sampled_from([BILINEAR, BICUBIC]), fills)
def test_perspective_gives_pillows_pixels_for_the_same_parameters(image, library, seed, filter, fill):
    program = fused(library.RandomPerspective(0.5, 1, filter, fill))
    width, height = image.size
    reach = np.array([int(0.5 * (side // 2)) + 1 for side in image.size])
    moves = (np.reshape(warp_arguments(program, image, seed)[1:], (4, 2)) * reach).astype(int)
    corners = np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]])
    moved = corners + moves * [[1, 1], [-1, 1], [-1, -1], [1, -1]]
    arguments = corners.tolist(), moved.tolist(), filter
    # Whole-numbered corners put many places on the fill's very edge, where torchvision's single precision decides.
    inside = (
        np.asarray(reference.perspective(Image.new("L", image.size, 255), *arguments).filter(ImageFilter.MinFilter(3)))
        > 0
    )
    assert gap(program(image, seed), reference.perspective(image, *arguments, fill))[inside].max() <= 1


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}))
@settings(max_examples=15)
@given(images(), st.sampled_from([0, 2.7, 5, 9.3, 10, 13]), st.sampled_from([0, 2, 3]), seeds)
def test_timms_operations_give_its_pixels_for_the_same_parameters(name, image, magnitude, filter, seed):
    fill = (124, 116, 104) if image.mode == "RGB" else 9
    settings = {"interpolation": filter, "img_mean": fill, "translate_const": 21, "magnitude_max": 12}
    operation = auto_augment.AugmentOp(name, 1, magnitude, settings)
    actual, either_sign = fused(operation)(image, seed), []
    for sign_seed in (0, 1):
        random.seed(sign_seed)
        either_sign.append(operation(image))
    assert_warped_alike(actual, min(either_sign, key=lambda each: gap(actual, each).sum()))


def outcomes(policy, image):
    """Every result of one of torchvision's policies that takes one operation."""
    bins = policy.num_magnitude_bins
    if isinstance(policy, v2.Transform):
        space = {
            name: (make(bins, *image.size[::-1]), signed) for name, (make, signed) in policy._AUGMENTATION_SPACE.items()
        }
    else:
        space = policy._augmentation_space(bins, *([image.size[::-1]] if hasattr(policy, "magnitude") else []))
    for name, (magnitudes, signed) in space.items():
        values = [0.0] if magnitudes is None or not magnitudes.ndim else magnitudes.tolist()
        values = values[policy.magnitude :][:1] or values if hasattr(policy, "magnitude") else values
        for value in (*values, *(-each for each in values if signed)):
            if isinstance(policy, v2.Transform):
                yield policy._apply_image_or_video_transform(image, name, value, policy.interpolation, policy._fill)
            else:
                yield autoaugment._apply_op(image, name, value, policy.interpolation, policy.fill)


@pytest.mark.parametrize("filter", [NEAREST, BILINEAR, BICUBIC])
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_policies_give_all_of_torchvisions_results_and_no_other_for_the_same_parameters(name, library, filter):
    options = {"num_ops": 1, "magnitude": 4} if name == "RandAugment" else {}
    policy = getattr(library, name)(num_magnitude_bins=8, interpolation=filter, fill=77, **options)
    image, program = photo(0, (47, 38)).point(lambda level: 20 + level * 3 // 4), fused(policy)
    theirs = np.stack([np.asarray(each, np.int16).ravel() for each in outcomes(policy, image)])
    ours = np.stack(
        [np.frombuffer(each, np.uint8) for each in {program(image, seed).tobytes() for seed in range(3000)}]
    )
    matches = np.stack([(np.abs(theirs - each) > 1).sum(1) <= 3 for each in ours])
    assert matches.any(1).all()
    assert matches.any(0).all()


def timm_policy(config):
    make = auto_augment.rand_augment_transform if config.startswith("rand") else auto_augment.auto_augment_transform
    return make(config, {"translate_const": 9, "img_mean": (124, 116, 104)})


def both(make):
    return [make(v1), make(v2)]


RANDOM = [
    *both(lambda library: [library.PILToTensor(), library.ColorJitter(0.8, 0.8, 0.8, 0.3)]),
    *both(lambda library: [library.ColorJitter((0.3, 0.4), (3, 3), (0, 4))]),
    *both(lambda library: [library.RandomGrayscale(0.3), library.RandomSolarize(99, 0.2), library.GaussianBlur(9)]),
    *both(lambda library: [library.RandomRotation((-10, 70))]),
    *both(lambda library: [library.RandomAffine(5, (0.4, 0.1), (0.7, 1.1), 30)]),
    *both(lambda library: [library.RandomPerspective(0.7, 0.8)]),
    *both(lambda library: [library.RandAugment(3, 20)]),
    *both(lambda library: [library.TrivialAugmentWide()]),
    *both(lambda library: [library.AutoAugment()]),
    [v2.AutoAugment(v2.AutoAugmentPolicy.SVHN)],
    *both(lambda library: [library.RandomApply([library.RandomInvert(0.8), library.RandomVerticalFlip()], 0.7)]),
    *both(
        lambda library: [
            library.RandomChoice(
                [library.RandomInvert(1), library.Grayscale(3), library.RandomHorizontalFlip(1)], [1, 2, 5]
            )
        ]
    ),
    *both(
        lambda library: [
            library.RandomOrder([library.RandomInvert(1), library.RandomPosterize(1, 1), library.RandomRotation(40)])
        ]
    ),
    *both(lambda library: [library.ToTensor(), NORMALISE, library.RandomErasing(0.7, value="random")]),
    *both(
        lambda library: [library.ToTensor(), library.RandomErasing(0.7, (0.3, 0.9), (0.2, 1), (0, 1, 0.5)), NORMALISE]
    ),
    [v2.RandomErasing(0.9, value=200)],
    [v2.PILToTensor(), v2.RandomPhotometricDistort(hue=(-0.2, 0.1), p=0.6)],
    [v2.RandomChannelPermutation()],
    [v2.PILToTensor(), v2.GaussianNoise(0.1, 0.3)],
    [*TO_FLOAT, v2.RandomApply([v2.GaussianNoise(-0.1, 0.5)]), NORMALISE, v2.GaussianNoise(clip=False)],
    [v2.RandomZoomOut(99, (1, 3), 0.7), v2.Resize((12, 12))],
    [v2.RandomResize(10, 14), v2.CenterCrop(16)],
    [v2.RandomShortestSize([8, 11, 14], 15), v2.CenterCrop(16)],
    [v2.ScaleJitter((20, 12), (0.4, 1.5)), v2.CenterCrop(16)],
    [RandomResizedCropAndInterpolation(30, (0.05, 0.1), interpolation="random")],
    *([timm_policy(each)] for each in ("rand-m9-mstd0.5-inc1", "rand-m7-mstd101-n3", "rand-m9-mstd4-mmax12-p0.8")),
    *([timm_policy(each)] for each in ("rand-m9-n3-tweights-p1", "rand-m6-t3aw", "v0", "original-mstd1", "3a")),
    *(
        [v1.ToTensor(), random_erasing.RandomErasing(0.8, mode=each, max_count=3, device="cpu")]
        for each in ("const", "rand", "pixel")
    ),
    [
        create_transform(
            16, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25, re_mode="pixel"
        )
    ],
]


def least_p_value(ours, theirs):
    """Of tests that two lists of images come from one distribution, by their moments and along random directions."""
    generator, summaries = np.random.default_rng(0), []
    directions = generator.normal(size=(np.asarray(ours[0]).size, 6))
    for results in (ours, theirs):
        values = np.stack([np.asarray(each, np.float64).ravel() for each in results])
        summaries.append(
            np.column_stack([values @ directions, values.mean(1), values.std(1), np.abs(np.diff(values)).mean(1)])
        )
    # Outcomes that recur may be a grey level apart, which a little blur hides.
    level = 1 if np.asarray(ours[0]).dtype == np.uint8 else 1 / 255
    blur = level * np.array([len(directions) ** 0.5 * 2] * 6 + [1] * 3)
    first, second = (each + blur * generator.normal(size=each.shape) for each in summaries)
    return stats.ks_2samp(first, second).pvalue.min()


def library_results(steps, image, count=1000):
    reseed(0)
    return [v1.Compose(steps)(image) for _ in range(count)]


@pytest.mark.parametrize("steps", RANDOM, ids=lambda steps: "-".join(type(each).__name__ for each in steps))
def test_results_follow_the_librarys_distribution(steps):
    image, program = photo(3, (24, 20)), fused(steps)
    assert least_p_value([program(image, seed) for seed in range(3000)], library_results(steps, image)) > 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (v2.RandomRotation(30), v2.RandomRotation((-25, 35))),
        (v2.RandAugment(2, 9), v2.RandAugment(2, 14)),
        (v2.ColorJitter(0.4), v2.ColorJitter(0.6)),
        (timm_policy("rand-m9-p0.5"), timm_policy("rand-m9-p0.7")),
    ],
)
def test_that_comparison_tells_settings_apart(ours, theirs):
    image, program = photo(3, (24, 20)), fused(ours)
    assert least_p_value([program(image, seed) for seed in range(3000)], library_results([theirs], image)) < 1e-4


@given(st.integers(20, 3000), st.integers(20, 3000), st.integers(200, 900), st.floats(0.5, 2))
def test_drawn_sizes_are_torchvisions_for_the_same_parameters(width, height, side, factor):
    image = torch.empty(3, height, width, device="meta")
    for step in (v2.RandomShortestSize(side, 1000), v2.ScaleJitter((side, 640), (factor, factor))):
        ours = fused(step).pipelines[0].head.draw.one((height, width), 0).sizes_after(0)[0]
        assert ours.tolist() == [max(1, each) for each in step.make_params([image])["size"]]


def test_noise_is_normal_and_independent():
    values = fused([*TO_FLOAT, v2.GaussianNoise(0, 1, clip=False)])(Image.new("RGB", (201, 200)), 5).numpy()
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.001
    for axis in range(3):
        assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.015


def test_a_fill_of_floats_is_in_their_scale():
    steps = v2.Compose([*TO_FLOAT, v2.Pad(2, 1), v2.RandomRotation((90, 90), fill=0.2)])
    torch.testing.assert_close(fused(steps)(photo(0), 0), steps(photo(0)).as_subclass(torch.Tensor))


def test_an_erased_box_is_exactly_its_value():
    erased = fused([*TO_FLOAT, NORMALISE, v2.RandomErasing(1)])(Image.new("RGB", (40, 30), "white"), 0)
    assert 0.01 < (erased == 0).float().mean() < 0.4


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Grayscale(), v2.RandomEqualize(1), v2.Pad(2), v2.RandomInvert(1), v2.RGB()],
        [v2.RandomEqualize(1), v2.Grayscale(3), v2.RandomRotation((9, 9), fill=7), v2.RandomHorizontalFlip(1)],
        [v2.RandomSolarize(99, 1), v2.Grayscale()],
        [v2.Pad(2, BY_TYPE), v2.PILToTensor(), v2.Pad(2, BY_TYPE), v2.ToImage(), v2.Pad(2, BY_TYPE), v2.ToPureTensor()],
        [v2.RandomAutocontrast(1), v2.CenterCrop(20), v2.RandomAutocontrast(1), v2.Pad(3, 9)],
        [v2.Pad(5), v2.RandomEqualize(1), v2.RandomApply([v2.Compose([v2.RandomInvert(1)])], 1)],
    ],
)
def test_edits_and_moves_keep_their_order(steps):
    image = photo(1).convert("L").convert("RGB") if isinstance(steps[1], v2.RandomEqualize) else photo(1)
    steps = v2.Compose([*steps, v2.ToImage(), v2.ToPureTensor()])
    torch.testing.assert_close(fused(steps)(image, 0), steps(image), atol=1, rtol=0)


EXTREME = [
    v2.ColorJitter(100, 100, 100, 0.5),
    v2.GaussianBlur(301, (1e-9, 200)),
    v2.RandomAffine(1e6, (1, 1), (1e-9, 1e9), (-90, 90, -90, 90), BICUBIC),
    v2.RandomAffine(180, scale=(1e-300, 1e-299)),
    v2.RandomRotation(360, BILINEAR, center=[1e12, -1e12]),
    v2.RandomPerspective(1, 1, BICUBIC),
    v2.RandomPerspective(1, 1, NEAREST),
    v2.RandAugment(9, 30),
    v2.RandomErasing(1, (0, 1), (1e-6, 1e6)),
    [*TO_FLOAT, v2.RandomErasing(1, (0, 1), value="random"), v2.GaussianNoise(0, 1e9)],
    [v2.RandomZoomOut(side_range=(1, 9)), v2.ScaleJitter((3, 3), (1e-3, 9))],
    [v2.RGB(), timm_policy("rand-m30-mmax30-n9-t3aw-mstd9")],
]


@pytest.mark.parametrize("steps", EXTREME)
@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 1), (2, 2), (3, 3), (33, 2), (31, 65)])
def test_extreme_sizes_and_parameters_give_the_same_result_twice(steps, size):
    program = fused(steps)
    for seed in range(20):
        image = noise(seed, size).convert("RGB" if seed % 2 else "L")
        assert np.array_equal(program(image, seed), program(image, seed))
