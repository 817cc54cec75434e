"""Small photos of distinct scenes, saved as a camera would save them."""

from datetime import datetime, timedelta

import cv2
import numpy as np
from PIL import ExifTags, Image


def make_texture(seed, shape=(96, 128)):
    """Return (H, W, 3) floats with detail at every scale. Different seeds give unrelated scenes."""
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(side, side, 3)), shape[::-1], interpolation=cv2.INTER_CUBIC) / side**0.4
        for side in (4, 8, 16, 32, 64)
    ]
    return (0.5 + 0.2 * sum(octaves)).clip(0, 1)


def make_burst(seed, count=3, shape=(96, 128)):
    """Return `count` uint8 views of one scene from a camera that pans."""
    scene = make_texture(seed, (shape[0], shape[1] + 4 * count))
    return [np.uint8(255 * scene[:, 4 * index : 4 * index + shape[1]]) for index in range(count)]


def save_photo(path, pixels, *, seconds=None, rating=None):
    """Save a photo, with a capture time `seconds` after noon and a `rating` in EXIF and XMP."""
    exif, options = Image.Exif(), {}
    if seconds is not None:
        time = datetime(2026, 5, 1, 12) + timedelta(seconds=seconds)
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time.strftime("%Y:%m:%d %H:%M:%S")
    if rating is not None:
        exif[ExifTags.Base.Rating] = rating
        options["xmp"] = format_rating_xmp(rating)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif, quality=98, subsampling=0, **options)
    return path


def save_bursts(directory, bursts, suffix=".jpg"):
    """Save lists of photos under consecutive numbers, and return their paths in lists of the same lengths."""
    numbers = iter(range(1, 10_000))
    return [[save_photo(directory / f"IMG_{next(numbers):04}{suffix}", photo) for photo in burst] for burst in bursts]


def format_rating_xmp(rating):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="{rating}"/></rdf:RDF></x:xmpmeta>'
    ).encode()
