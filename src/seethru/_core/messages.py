"""The message of every diagnostic. A result's verdict is the messages of its diagnostics, in order.

A template may use the diagnostic's `value`, `threshold` and `subject`, `percentage` (the value as a percentage),
`capture` (the subject as a capture type) and `option` (the suggested option, as the calling interface spells it).
"""

from collections.abc import Iterable

from seethru._core.diagnostics import Diagnostic, DiagnosticCode, format_percentage
from seethru._core.errors import OptionFormatter, format_keyword

_CAPTURE_DESCRIPTIONS = {
    "fixed": "a set of photos from a fixed camera",
    "flash": "a flash pair",
    "mosaic": "a polarization sensor's frame",
    "two-sided": "the two sides of a page",
    "moving": "a handheld sweep",
    "light-field": "a light field",
}

MESSAGE_TEMPLATES: dict[DiagnosticCode, str] = {
    # Pipeline
    DiagnosticCode.CAPTURE_CLASSIFIED: "The input is {capture}.",
    DiagnosticCode.NO_FRAME_FOUND: (
        "No frame or page was found, so the image is not rectified. Give its four corners ({option})."
    ),
    DiagnosticCode.LAYERS_SWAPPED: ("The scene and the reflection are swapped, as requested."),
    DiagnosticCode.LAYER_ORDER_AMBIGUOUS: (
        "Either layer could be the scene. If the wrong one was kept, swap them ({option})."
    ),
    # Photos from a fixed camera
    DiagnosticCode.LAYERS_SEPARATED: ("Separated {value:.0f} layers."),
    DiagnosticCode.SAVED_MIXING_APPLIED: ("Applied a saved mixing."),
    DiagnosticCode.SAVED_MIXING_MISMATCH: (
        "The saved mixing does not fit these photos. Give photos from the same rig in the same order, or fit again."
    ),
    DiagnosticCode.LAYERS_CORRELATED: (
        "Traces of one layer remain in another (correlation {value:.2g}, limit {threshold:.2g})."
    ),
    DiagnosticCode.MIXING_RESIDUAL_HIGH: ("The layers leave {percentage} of the photos unexplained."),
    DiagnosticCode.LAYERS_NOISY: (
        "The photos differ little compared with their noise, so the layers are noisy. Make the reflection change more"
        " between photos."
    ),
    DiagnosticCode.LAYERS_EMPTY: ("Only noise is left for {value:.0f} of the layers. Ask for fewer layers."),
    DiagnosticCode.MIXING_INEXACT: (
        "No single mixing explains the photos exactly, so compare the scene with the cleanest photo."
    ),
    DiagnosticCode.MIXING_NEGATIVE: (
        "The mixing subtracts light, which glass cannot do. Something may have moved between the photos."
    ),
    DiagnosticCode.PIXELS_CLIPPED: ("In at least one photo, {percentage} of the pixels are clipped or missing."),
    DiagnosticCode.IMPROVEMENT_SMALL: ("The scene may be only slightly cleaner than {subject}."),
    DiagnosticCode.IMPROVEMENT_NEGLIGIBLE: (
        "Little reflection could be removed, so the scene is nearly the same as {subject}."
    ),
    DiagnosticCode.REFLECTION_REMAINS: ("Traces of the reflection remain."),
    DiagnosticCode.FALLBACK_TO_INPUT: (
        "No single mixing explains the photos, so they have {percentage} of the weight in the scene. The cleanest is "
        "{subject}."
    ),
    DiagnosticCode.ONLY_LIGHTING_CHANGED: (
        "Only the lighting changed between the photos, so {subject} is returned unchanged."
    ),
    DiagnosticCode.ONLY_TRANSIENT_CHANGED: (
        "Something passed through the scene but no reflection changed, so {subject} is returned unchanged."
    ),
    DiagnosticCode.ONLY_DETAIL_CHANGED: (
        "The photos differ only in focus or by small movements, so {subject} is returned unchanged."
    ),
    DiagnosticCode.REFLECTION_CONSTANT: (
        "If it has a reflection, turn a polarizer or change the lighting between photos."
    ),
    DiagnosticCode.FLASH_TOO_WEAK: ("If it has a reflection, move closer so that the flash lights the scene."),
    DiagnosticCode.FLASH_ASSUMED: ("{subject} looks lit by a flash. If it was not, say so ({option})."),
    DiagnosticCode.COULD_BE_FLASH: ("The brighter photo could also be lit by a flash. If it was, say so ({option})."),
    DiagnosticCode.CAMERA_MOVED: (
        "The camera moved by {value:.0f} pixels. If this is a handheld sweep, say so ({option})."
    ),
    DiagnosticCode.COLOR_PATTERN_AMBIGUOUS: (
        "The frame was cropped across its colour filters. If red and blue are swapped, give their order ({option})."
    ),
    DiagnosticCode.CHANNELS_UNMIXED: ("Unmixed {value:.0f} layers, in the order of their channels: {subject}."),
    DiagnosticCode.SHOW_THROUGH_REMOVED: ("Removed show-through of {percentage} from {subject}."),
    DiagnosticCode.SHOW_THROUGH_REMAINS: ("Traces of the other side remain."),
    DiagnosticCode.PAGE_MISALIGNED: ("Much of the other side remains. Scan the page again, pressed flat."),
    # Handheld sweeps
    DiagnosticCode.REFLECTION_REMOVED: ("Removed a reflection from {subject}."),
    DiagnosticCode.OCCLUDER_REMOVED: ("Removed an occluder that covered {percentage} of {subject}."),
    DiagnosticCode.TRANSIENTS_REMOVED: ("Removed passers-by that covered {percentage} of {subject}."),
    DiagnosticCode.MASKED_PIXELS_REPLACED: ("Replaced the masked {percentage} of {subject}."),
    DiagnosticCode.NO_OBSTRUCTION_FOUND: (
        "Nothing moved relative to the scene, so {subject} is returned unchanged. If something is in the way, stand "
        "closer to it and sweep again."
    ),
    DiagnosticCode.FRAMES_INCONSISTENT: (
        "The frames differ, but no obstruction explains the difference, so {subject} is returned unchanged. Sweep "
        "sideways past a still scene."
    ),
    DiagnosticCode.MOVING_OBJECT_NOT_REMOVABLE: (
        "A moving object covers the same area in every frame, so {subject} is returned unchanged. Take more photos "
        "over a longer time."
    ),
    DiagnosticCode.MOVING_OBJECT_REMAINS: ("A moving object remains, because it covers the same area in every frame."),
    DiagnosticCode.OBSTRUCTION_TRACES_REMAIN: ("Some traces of it may remain."),
    DiagnosticCode.RESULT_INCONSISTENT: (
        "The frames are inconsistent with the result (relative error {value:.2f}, limit {threshold:.2f}), so compare "
        "it with the original."
    ),
    DiagnosticCode.SINGLE_FRAME_SUPPORT: (
        "Most of the replaced area comes from a single frame, which may also show a passer-by."
    ),
    DiagnosticCode.FRAMES_DROPPED: (
        "Some frames had too little in common with the reference frame, and were not used."
    ),
    DiagnosticCode.PIXELS_INPAINTED: (
        "In {percentage} of the image the scene was hidden in every capture, so those pixels are filled in."
    ),
    DiagnosticCode.COULD_BE_OCCLUDER: ("The obstruction could also be opaque. If it is, say so ({option})."),
    DiagnosticCode.COULD_BE_REFLECTION: ("The obstruction could also be a reflection. If it is, say so ({option})."),
    # Light fields
    DiagnosticCode.NO_OCCLUDER_FOUND: ("Nothing was found in the way."),
    DiagnosticCode.NOTHING_REMOVED: ("Nothing was removed."),
    DiagnosticCode.FOCUSED_THROUGH_DENSE_OCCLUDER: ("Focused on one plane behind a dense occluder, such as foliage."),
    DiagnosticCode.SCENE_DISTANCE: ("The scene is {value:,.1f} mm away."),
    DiagnosticCode.ALL_PIXELS_SEEN: ("Every pixel was seen by at least one view."),
    DiagnosticCode.APERTURE_TOO_SMALL: ("To see more of the scene, spread the views further apart."),
    DiagnosticCode.FOREGROUND_OBJECT_RETAINED: (
        "The nearest object seems to be the subject, so it was kept. To remove it, give a cut behind it ({option})."
    ),
    DiagnosticCode.TOO_FEW_VIEWS: ("With only {value:.0f} views, an occluder can go undetected. Use more views."),
    DiagnosticCode.OCCLUSION_TOO_DENSE: (
        "A dense occluder, such as foliage, seems to fill the views, and no scene was found behind it. More views may"
        " help."
    ),
    DiagnosticCode.DEPTH_CUT_AMBIGUOUS: (
        "Parts of the scene are as near as the occluder, so some occluder may remain or some scene may be missing. To"
        " choose, give a cut: everything nearer is removed ({option})."
    ),
    DiagnosticCode.HIDDEN_SCENE_INCONSISTENT: (
        "The views disagree about what is behind the occluder, so parts of the result may be wrong."
    ),
    DiagnosticCode.OCCLUDER_HAZE_REMAINS: (
        "The occluder hides most of every view, so it remains as a haze where few views see through it."
    ),
    DiagnosticCode.OCCLUDER_TOO_FINE: (
        "The occluder is too fine to locate, so it is blurred into a haze rather than removed, and every pixel counts"
        " as seen."
    ),
    DiagnosticCode.VIEWS_UNMATCHED: (
        "The views have too little detail in common. Check {subject}, that nothing moved, and that the views are not "
        "too noisy."
    ),
    DiagnosticCode.VIEWS_UNMATCHED_THROUGH_OCCLUDER: (
        "The views have little detail in common. If no dense occluder explains that, check {subject}."
    ),
    DiagnosticCode.NO_PARALLAX: (
        "The views show no parallax: they were taken too close together, or everything is at one depth."
    ),
    DiagnosticCode.SCENE_PLANAR: ("Everything in the views is at one depth."),
    DiagnosticCode.VIEW_POSITIONS_INCONSISTENT: (
        "The motion between the views does not match their positions, so check {subject}."
    ),
    DiagnosticCode.POSE_ERROR_HIGH: (
        "The poses were off by {value:.0f} pixels (limit {threshold:.0f}), so distances may be wrong: check {subject}."
    ),
    DiagnosticCode.POSES_CORRECTED: ("The poses were off by {value:.1f} pixels, which was corrected."),
    DiagnosticCode.GRID_AXES_SWAPPED: (
        "The grid's axes are swapped: its first index moves the scene sideways. This result allows for that, but "
        "exchange the rows and columns before you refocus."
    ),
    DiagnosticCode.POSE_DIRECTION_REVERSED: (
        "The poses move the wrong way, so they were reversed. They should map world coordinates to camera coordinates."
    ),
    DiagnosticCode.SURFACE_NOT_OPAQUE: (
        "No single opaque surface explains the views. There may be a reflection, haze or strong noise."
    ),
    DiagnosticCode.PLANE_NOT_IN_FOCUS: (
        "Nothing is in focus at the requested distance. Omit the distance to have it estimated."
    ),
    DiagnosticCode.SOLID_OBJECT_REMOVED: (
        "A solid object at {value:.4g} mm was treated as the occluder. To see it instead, give its distance ({option})."
    ),
    DiagnosticCode.FARTHER_PLANE_FOUND: (
        "There is another surface behind the object, at {value:.4g} mm. To see it instead, give its distance "
        "({option})."
    ),
    DiagnosticCode.VISIBLE_RAYS_INCONSISTENT: (
        "The views disagree about the object, so part of an occluder may remain. If none does, check the geometry."
    ),
    DiagnosticCode.DISPARITY_ESTIMATED: (
        "Estimated the disparity. {value:.0%} of the pixels have enough detail for a reliable value."
    ),
    DiagnosticCode.NEAREST_DISPARITY: ("The nearest surface moves {value:.3g} pixels per view."),
    DiagnosticCode.FARTHEST_DISPARITY: ("The farthest surface moves {value:.3g} pixels per view."),
    DiagnosticCode.NEAREST_DISTANCE: ("The nearest surface is {value:,.1f} mm away."),
    DiagnosticCode.FARTHEST_DISTANCE: ("The farthest surface is {value:,.1f} mm away."),
    DiagnosticCode.DISPARITY_MATCHES_FEW: (
        "The views agree on the depth of only {percentage} of the pixels that have detail, so the map may be wrong."
    ),
    DiagnosticCode.DISPARITY_MOSTLY_INTERPOLATED: (
        "Most of the map is interpolated from the few pixels that have detail."
    ),
    # Recognition
    DiagnosticCode.OBJECT_RECOGNIZED: (
        "The object is {subject!r} (score {value:.2f}, at least {threshold:.2f} needed)."
    ),
    DiagnosticCode.OBJECT_UNKNOWN: (
        "The object is unknown. The nearest in the gallery is {subject!r} (score {value:.2f}, at least "
        "{threshold:.2f} needed)."
    ),
    DiagnosticCode.OBJECT_DISTANCE: ("Its distance is {value:,.1f} mm."),
    DiagnosticCode.OBJECT_VISIBILITY: ("The views show {percentage} of the object."),
    DiagnosticCode.OBJECT_IN_GALLERY: ("The object is {subject!r}, from the gallery."),
    DiagnosticCode.OBJECT_NOT_IN_GALLERY: (
        "The object is not in the gallery, so the restored pixels resemble other objects."
    ),
    DiagnosticCode.OBJECT_MOSTLY_HIDDEN: (
        "A reliable match needs at least {threshold:.0%} of the object to be visible."
    ),
    DiagnosticCode.MATCH_AMBIGUOUS: (
        "The match is ambiguous: the best score is close to the second best or to the threshold."
    ),
    DiagnosticCode.GALLERY_FIT_POOR: (
        "The gallery's principal components do not explain the visible pixels, so the restored pixels are unreliable."
    ),
    DiagnosticCode.GALLERY_FIT_LOOSE: (
        "The gallery's principal components fit the visible pixels only loosely. The default method needs no gallery."
    ),
}


def format_diagnostic(diagnostic: Diagnostic, format_option: OptionFormatter = format_keyword) -> str:
    """Return the message of `diagnostic`, with its suggested option as `format_option` renders it."""
    return MESSAGE_TEMPLATES[diagnostic.code].format(
        value=diagnostic.value,
        threshold=diagnostic.threshold,
        subject=diagnostic.subject,
        capture=_CAPTURE_DESCRIPTIONS.get(diagnostic.subject or ""),
        percentage=format_percentage(diagnostic.value or 0),
        option=format_option(*diagnostic.suggested_option) if diagnostic.suggested_option else "",
    )


def format_verdict(diagnostics: Iterable[Diagnostic], format_option: OptionFormatter = format_keyword) -> str:
    """Return the messages of `diagnostics` as one line."""
    return " ".join(format_diagnostic(diagnostic, format_option) for diagnostic in diagnostics)
