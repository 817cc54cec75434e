"""The files of a separation: its layers, its further maps and its summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from seethru._api.previews import render_preview, render_previews
from seethru._api.result_files import ResultWriter
from seethru._core.arrays import Array, quantize_image
from seethru._core.images import Encoding
from seethru._core.options import FORMAT_SUFFIXES, OutputFormat
from seethru._core.threads import map_threads
from seethru._io.image_writer import get_storage_dtype, select_lossless_suffix, write_image
from seethru._io.preview import render_polarization_angle

SEPARATION_FILE_STEM_PATTERN = r"layer-\d+|mixing|seen|(layers|seen)\.ome|(degree|angle)-of-polarization"
"""A regular expression for the names, without suffixes, of the files that may be written."""
MIXING_FILENAME = "mixing.json"
OME_LAYERS_FILENAME = "layers.ome.tif"
MAX_SUMMARY_INPUTS = 8


def name_layers(layers: Sequence[Array] | Array) -> dict[str, Array]:
    """Return each of `layers` by the stem of its file."""
    return {f"layer-{number}": layer for number, layer in enumerate(layers, 1)}


def label_inputs(names: Sequence[str]) -> list[str]:
    """Return a unique label for each input: its file name, numbered if two are equal."""
    labels = [Path(name).name for name in names]
    return labels if len(set(labels)) == len(labels) else [f"{n}: {label}" for n, label in enumerate(labels, 1)]


def write_layer_images(
    directory: Path, images: Mapping[str, Array], encoding: Encoding, format: OutputFormat | None
) -> list[Path]:
    """Write a separation's images, and return their paths in the same order.

    Args:
        directory: The staging directory.
        images: (H, W[, 3]) layers and maps, by the stems of their files.
        encoding: The encoding of the layers.
        format: The requested format, or None for a lossless one.
    """
    layer_suffix = FORMAT_SUFFIXES.get(format or "")
    # A map of fractions or angles is not a photo: it gets no colour profile, and is never a JPEG.
    map_encoding = Encoding(bits=encoding.bits, dpi=encoding.dpi)
    map_suffix = select_lossless_suffix(encoding) if layer_suffix in (None, ".jpg") else layer_suffix
    outputs = [
        (directory / f"{stem}{layer_suffix or map_suffix}", image, encoding)
        if stem.startswith("layer-")
        else (directory / f"{stem}{map_suffix}", image, map_encoding)
        for stem, image in images.items()
    ]
    map_threads(lambda arguments: write_image(*arguments), outputs)
    return [path for path, *_ in outputs]


def write_channel_file(directory: Path, layers: Array, names: tuple[str, ...], encoding: Encoding) -> list[Path]:
    """If the input declared a microscope's channels, write its (K, H, W) `layers` as one OME-TIFF, and list it."""
    if not encoding.channel_names or layers.ndim != 3:
        return []
    from seethru._io.formats.ome import ChannelLayout, write_ome_tiff

    path, pixels = directory / OME_LAYERS_FILENAME, quantize_image(layers, get_storage_dtype(encoding))
    write_ome_tiff(path, [pixels], ChannelLayout(names, dpi=encoding.dpi), pixels.shape[1:], pixels.dtype)
    return [path]


def write_separation_summary(
    writer: ResultWriter,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    encoding: Encoding,
    channel_names: Sequence[str] = (),
) -> None:
    """Write summary.png, from (H, W[, C]) `inputs` by label and `outputs` by file stem."""
    labels = {"layer-1": "Layer 1: the scene"}
    labels |= {f"layer-{number}": f"Layer {number}: {name}" for number, name in enumerate(channel_names, 1)}
    previews = render_previews(dict(list(inputs.items())[:MAX_SUMMARY_INPUTS]), encoding)
    input_count = len(previews) if len(previews) > 1 else 0
    for stem, image in outputs.items():
        if stem == "seen" and image.all():  # nothing was filled in
            continue
        label = labels.get(stem, stem.replace("-", " ").capitalize())
        if stem == "angle-of-polarization":
            previews[label] = render_polarization_angle(180 * image)
        else:
            previews[label] = render_preview(image, encoding if stem.startswith("layer-") else Encoding())
    writer.write_summary(previews, inputs=input_count)
