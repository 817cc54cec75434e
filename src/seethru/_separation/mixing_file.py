"""Reading and writing of mixing files, which hold a fitted model as versioned JSON. docs/glass.md has the format."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.layer_model import FitMetrics, LayerModel
from seethru._io.reading import check_format_version, read_json
from seethru._io.writing import format_json_object, write_bytes

_FORMAT_NAME = "seethru-mixing"
_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class MixingRecord:
    """The contents of a mixing file. The fields are those of the public `Mixing`."""

    model: LayerModel
    trust: FitMetrics
    capture: str
    settings: dict[str, Any]


def write_mixing(path: Path, record: MixingRecord, *, force: bool) -> None:
    """Write `record` to `path` atomically, one entry per line. An existing file is replaced only with `force`."""
    model = {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(record.model).items()
    }
    model["ceiling"] = [None if math.isinf(level) else level for level in model["ceiling"]]
    entries = {
        "format": _FORMAT_NAME,
        "version": _FORMAT_VERSION,
        "capture": record.capture,
        "settings": record.settings,
        "trust": asdict(record.trust),
        **model,
    }
    write_bytes(path, format_json_object(entries).encode(), force=force)


def read_mixing(path: Path) -> MixingRecord:
    """Read and validate the mixing file at `path`.

    Raises:
        InputError: The file is not a mixing file, has a newer version, or is damaged.
    """
    entries = read_json(path)
    if not isinstance(entries, dict) or entries.get("format") != _FORMAT_NAME:
        raise InputError(f"{path} is not a mixing file; give a file that Mixing.save or `seethru separate` wrote")
    check_format_version(path, "mixing file", entries.get("version"), _FORMAT_VERSION)
    try:
        capture = entries["capture"]
        settings = entries["settings"]
        _validate_entry(capture in ("fixed", "mosaic"), "capture")
        expected_keys = {"pattern", "black_level"} if capture == "mosaic" else set()
        _validate_entry(isinstance(settings, dict) and settings.keys() == expected_keys, "settings")
        return MixingRecord(_parse_model(entries), _parse_fit_metrics(entries["trust"]), capture, settings)
    except KeyError as error:
        raise InputError(
            f"{path} is a damaged mixing file: the entry {error} is missing; fit the mixing again"
        ) from error
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is a damaged mixing file: {error}; fit the mixing again") from error


def _parse_model(entries: dict[str, Any]) -> LayerModel:
    """Return the model in a file's top-level `entries`."""
    mixing = _parse_array_entry(entries, "mixing")
    _validate_entry(
        mixing.ndim == 5 and mixing.shape[2] in (1, 3) and 2 <= mixing.shape[4] <= mixing.shape[3], "mixing"
    )
    rows, columns, channel_count, image_count, layer_count = mixing.shape
    saturation_levels = np.array([math.inf if value is None else value for value in entries["ceiling"]], np.float64)
    white_level = float(_parse_array_entry(entries, "white", ()))
    noise_coefficients = _parse_array_entry(entries, "growth", (2,))
    _validate_entry(saturation_levels.shape == (image_count,) and bool((saturation_levels > 0).all()), "ceiling")
    _validate_entry(entries["tone"] in ("srgb", "linear"), "tone")
    _validate_entry(isinstance(entries["bounded"], bool), "bounded")
    tone_coefficients = _parse_array_entry(entries, "bend", (2,))
    _validate_entry(
        0 <= tone_coefficients[0] <= 1
        and abs(tone_coefficients[1]) < 1
        and (entries["tone"] == "srgb" or not tone_coefficients.any()),
        "bend",
    )
    _validate_entry(white_level > 0, "white")
    _validate_entry(noise_coefficients.min() >= 0, "growth")
    compression = None
    if entries["compression"] is not None:
        compression = _parse_array_entry(entries, "compression", (image_count, 8, 8))
    return LayerModel(
        mixing=mixing,
        unmixing=_parse_array_entry(entries, "unmixing", (rows, columns, channel_count, layer_count, image_count)),
        black=_parse_array_entry(entries, "black", (channel_count, layer_count)),
        tone=entries["tone"],
        bend=(float(tone_coefficients[0]), float(tone_coefficients[1])),
        white=white_level,
        ceiling=saturation_levels,
        noise=_parse_array_entry(entries, "noise", (image_count,)),
        growth=(float(noise_coefficients[0]), float(noise_coefficients[1])),
        compression=compression,
        bounded=entries["bounded"],
    )


def _parse_fit_metrics(entries: dict[str, Any]) -> FitMetrics:
    """Return the metrics in the `entries` of a file's "trust" object."""
    _validate_entry(entries["method"] in ("auto", "cyclic"), "method")
    metrics: dict[str, Any] = {
        "method": entries["method"],
        "history": tuple(_parse_array_entry(entries, "history").ravel().tolist()),
    }
    for field in fields(FitMetrics):
        if field.type in (float, int, bool):
            metrics[field.name] = field.type(_parse_array_entry(entries, field.name, ()))
    return FitMetrics(**metrics)


def _parse_array_entry(entries: dict[str, Any], name: str, shape: tuple[int, ...] | None = None) -> Array:
    """Return `entries[name]` as finite float64 values, of `shape` if that is not None."""
    values = np.array(entries[name], np.float64)
    _validate_entry(bool(np.isfinite(values).all()) and shape in (None, values.shape), name)
    return values


def _validate_entry(is_valid: bool, name: str) -> None:
    if not is_valid:
        raise ValueError(f"the entry {name!r} is invalid")
