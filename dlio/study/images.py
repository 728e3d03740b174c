"""A folder of images as a network's input, and their labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dlio.compute.executor import MIDDLE_BYTE, Floats
from dlio.encoding import decode_text
from dlio.errors import DlioError, UsageError, failed, gist

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class ImageTransform:
    """How an image becomes a sample. With neither `resize` nor `crop`, it is stretched to the model's size."""

    resize: int | None = None  # the shorter side, before the model's size is cut from the centre
    crop: float | None = None  # the share of each side that is kept, before the rest is stretched
    mean: Sequence[float] = (MIDDLE_BYTE,)
    scale: Sequence[float] = (MIDDLE_BYTE,)
    bgr: bool = False

    def layout(self, shape: tuple[int, ...]) -> tuple[int, int, int, bool]:
        """Return a sample's channels, height and width, and whether the channels come first."""
        if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
            raise UsageError(f"the model takes samples of {list(shape)}, which are not images of 1 or 3 channels.")
        channels_first = shape[0] in (1, 3)
        channels, height, width = shape if channels_first else (shape[2], *shape[:2])
        for option, values in (("--mean", self.mean), ("--scale", self.scale)):
            if len(values) not in (1, channels):
                raise UsageError(
                    f"{option} has {len(values)} numbers. Give one, or one for each of {channels} channels."
                )
        if self.bgr and channels == 1:
            raise UsageError("the model takes grey images, so --bgr cannot apply.")
        if self.resize and self.resize < max(height, width):
            raise UsageError(f"--resize is {self.resize}, less than the model's {height} x {width}. Raise it.")
        return channels, height, width, channels_first

    def _sized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if self.resize:  # Sizes are rounded as torchvision's Resize and CenterCrop round them.
            across, down = (self.resize * side // min(image.size) for side in image.size)
            image = image.resize((across, down), Image.Resampling.BILINEAR)
            return _centre_crop(image, width, height)
        if self.crop:
            image = _centre_crop(image, *(max(1, round(side * self.crop)) for side in image.size))
        return image.resize((width, height), Image.Resampling.BILINEAR)

    def sample(self, path: Path, shape: tuple[int, ...]) -> Floats:
        channels, height, width, channels_first = self.layout(shape)
        try:
            with Image.open(path) as image:
                sized = self._sized(image.convert("RGB" if channels == 3 else "L"), height, width)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DlioError(f"cannot read the image {path}: {gist(error)}. Restore it or move it away.") from None
        pixels = np.asarray(sized, np.float32).reshape(height, width, channels)
        if self.bgr:
            pixels = pixels[..., ::-1]
        values = np.asarray((pixels - np.array(self.mean, np.float32)) / np.array(self.scale, np.float32), np.float32)
        return values.transpose(2, 0, 1) if channels_first else values

    def batches(self, paths: Sequence[Path], shape: tuple[int, ...], batch: int) -> Iterator[Floats]:
        for start in range(0, len(paths), batch):
            yield np.ascontiguousarray([self.sample(path, shape) for path in paths[start : start + batch]])


def _centre_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _image_files(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in above:  # A link leads back to a folder that is being listed.
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise failed("list", folder, error) from None
    for path in paths:
        if path.is_dir():
            yield from _image_files(path, above | {real})
        elif path.suffix.lower() in _SUFFIXES:
            yield path


def images_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give --images a folder of images.")
    if paths := list(_image_files(folder)):
        return paths
    raise UsageError(f"{folder} holds no images. Their names end in {', '.join(_SUFFIXES)}.")


def _read_labels(folder: Path, labels: Path) -> dict[Path, int]:
    try:
        lines = decode_text(labels.read_bytes()).splitlines()
    except OSError as error:
        raise UsageError(str(failed("read", labels, error))) from None
    found: dict[Path, int] = {}
    for number, line in enumerate(lines, 1):
        if not (words := line.strip().rsplit(None, 1)):
            continue
        if len(words) != 2 or not words[1].isdecimal() or len(words[1]) > 9:
            raise UsageError(f"line {number} of {labels} should be an image's path and its class, counted from 0.")
        path = folder / words[0]
        if path in found:
            raise UsageError(f"line {number} of {labels} names {path}, which came before.")
        if not path.is_file():
            raise UsageError(f"line {number} of {labels} names {path}, which is missing.")
        found[path] = int(words[1])
    if not found:
        raise UsageError(f"{labels} names no image.")
    return found


def labelled_images(folder: Path, labels: Path | None) -> tuple[list[Path], list[int] | None]:
    """Return the images and their classes: those of a file, or of the subfolders in order of name, or none."""
    if labels:
        found = _read_labels(folder, labels)
        return list(found), list(found.values())
    paths = images_in(folder)
    if loose := [path for path in paths if path.parent == folder]:
        if len(loose) == len(paths):
            return paths, None
        raise UsageError(f"{loose[0]} is in no class's subfolder. Move it to one, or give --labels.")
    names = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    numbers = {name: number for number, name in enumerate(names)}
    return paths, [numbers[path.relative_to(folder).parts[0]] for path in paths]


def evenly_spaced(total: int, count: int | None) -> list[int]:
    """Return `count` evenly spaced indexes, so that images sorted by class give some of each class."""
    count = min(total, count or total)
    return [number * total // count for number in range(count)]
