"""Every interface classifies and reconstructs a capture in the same way."""

import inspect
import json
import logging
import typing

import numpy as np
import pytest
from helpers.diagnostics import get_codes
from PIL import Image

import seethru
from seethru import Diagnostic, DiagnosticCode
from seethru._core.messages import MESSAGE_TEMPLATES, format_diagnostic
from seethru._pipeline import classify
from seethru.simulation import glass_photos, handheld_sweep, picture

SHAPE = (144, 192)


@pytest.fixture(scope="module")
def frames():
    return handheld_sweep("reflection", shape=SHAPE, seed=1).frames


@pytest.mark.parametrize("scene", [1, 2])
@pytest.mark.slow
def test_explicit_scene_resolves_layer_order_in_clear_and_separate(scene):
    first, second = (picture(name, (SHAPE[0], SHAPE[1] + 40)) for name in ("motorcycle", "astronaut"))
    tied = np.stack([0.5 * first[:, 20:-20] + 0.5 * second[:, 8 * n : 8 * n + SHAPE[1]] for n in range(5)])
    options = {"capture": "moving"}
    assert DiagnosticCode.LAYER_ORDER_AMBIGUOUS in get_codes(seethru.separate(tied, **options))
    cleared = seethru.clear(tied, obstruction="reflection", scene=scene, **options)
    separation = seethru.separate(tied, scene=scene, **options)
    assert DiagnosticCode.LAYER_ORDER_AMBIGUOUS not in get_codes(cleared) | get_codes(separation)
    assert cleared.trust == separation.trust
    np.testing.assert_array_equal(cleared.image, separation.layers[0])


def test_verdict_names_the_reference_file(frames, tmp_path):
    for index, frame in enumerate(frames):
        Image.fromarray(np.uint8(255 * frame.clip(0, 1))).save(tmp_path / f"IMG_{index + 101}.png")
    assert "IMG_104.png" in seethru.clear(tmp_path, reference=3).verdict


@pytest.mark.slow
def test_verdict_does_not_number_frames_of_an_array(frames):
    assert "frame 4" not in seethru.clear(frames, reference=3).verdict


def test_input_error_during_classification_is_not_swallowed(frames, monkeypatch):
    def raise_input_error(*_):
        raise seethru.InputError("unreadable")

    monkeypatch.setattr(classify, "analyze_motion", raise_input_error)
    with pytest.raises(seethru.InputError, match="unreadable"):
        seethru.clear(frames)


def test_report_holds_the_diagnostics_as_json():
    cleared = seethru.clear(glass_photos(shape=SHAPE).photos, flatten=False)
    report = json.loads(json.dumps(cleared.report()))
    assert [entry["code"] for entry in report["diagnostics"]] == ["capture_classified", "layers_separated"]
    assert (report["trust"], report["verdict"]) == ("good", cleared.verdict)


def test_each_stage_logs_its_decision(caplog):
    with caplog.at_level(logging.INFO, "seethru"):
        seethru.clear(glass_photos(shape=SHAPE).photos)
    assert "rule='fixed camera'" in caplog.text
    assert "method=separate_photos" in caplog.text


@pytest.mark.parametrize("code", DiagnosticCode)
def test_every_code_has_a_message_without_flags(code):
    message = format_diagnostic(Diagnostic(code, "fair", 0.5, 0.25, ("scene", 2), "fixed"))
    assert message.endswith(".") and "--" not in message and "None" not in message
    assert ("scene=2" in message) == ("{option}" in MESSAGE_TEMPLATES[code])


@pytest.mark.parametrize("module", [seethru, seethru.paper, seethru.simulation], ids=lambda module: module.__name__)
def test_public_signatures_resolve(module):
    members = [getattr(module, name) for name in module.__all__]
    classes = [member for member in members if inspect.isclass(member) and not issubclass(member, Exception)]
    methods = [
        method for cls in classes for name, method in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"
    ]
    callables = [*filter(inspect.isfunction, members), *classes, *methods]
    assert callables
    for function in callables:
        inspect.signature(function)
        typing.get_type_hints(function)
