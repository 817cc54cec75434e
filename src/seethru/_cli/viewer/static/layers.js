// Builds the layer plan for `displayPlan`, and binds the controls that change it.

import { getById } from "./dom.js";
import {
  bindControl, getImagePath, getResultPath, isEditing, onRender, render, sendEdit, setControlValue, state,
} from "./state.js";

const strength = getById("strength");
const stretch = getById("stretch");
const OVERLAY_NAMES = ["occluded", "inpainted"];

// With `isFinal`, the layers are rectified to any corners, and the selected overlays are included.
export function buildLayerPlan(result, { isFinal = false, showRemoved = false, strokes = [] } = {}) {
  const image = { kind: showRemoved ? "removed" : "clear", rectified: isFinal };
  const cornerParameters = ((isFinal && result.corners) || []).map((coordinate) => ["corners", coordinate]);
  const getLayerPath = (name, parameters = cornerParameters) =>
    getResultPath(`layers/${name}?${new URLSearchParams([["stretched", result.stretched], ...parameters])}`);
  const [topName, alternateName] = result.swapped === showRemoved ? ["image", "removed"] : ["removed", "image"];
  const layerNames = ["before", "image", ...(result.can_swap ? ["removed"] : [])];
  const unrectifiedPaths = layerNames.map((name) => getLayerPath(name, []));
  const overlayNames = result.overlays.filter((name) => isFinal && getById(`show-${name}`).checked);
  const isApproximate = !result.is_blend_exact && (result.strength < 1 || result.mask_name);
  return {
    image,
    baseLayer: getLayerPath("before"),
    topLayer: getLayerPath(topName),
    mask: result.mask_name && getResultPath(`masks/${result.mask_name}?${new URLSearchParams(cornerParameters)}`),
    exactLayer: isApproximate && !isEditing(strength) && !strokes.length ? getImagePath(image) : null,
    overlays: overlayNames.map((name) => getLayerPath(name)),
    prefetchPaths: [...unrectifiedPaths, ...(result.can_swap ? [getLayerPath(alternateName)] : [])],
    strength: strength.valueAsNumber,
    strokes,
    hasBlackBackground: showRemoved,
  };
}

onRender(({ result }) => {
  if (!result) return;
  setControlValue(strength, result.strength);
  getById("strength-value").value = `${Math.round(100 * strength.value)}%`;
  setControlValue(stretch, result.stretched);
  stretch.labels[0].hidden = !result.can_stretch;
  getById("swap").hidden = !result.can_swap;
  getById("swap").ariaPressed = result.swapped;
  getById("undo").ariaDisabled = !result.can_undo;
  getById("redo").ariaDisabled = !result.can_redo;
  for (const name of OVERLAY_NAMES) getById(`show-${name}`).labels[0].hidden = !result.overlays.includes(name);
});

bindControl(strength, () => sendEdit({ strength: strength.valueAsNumber }));
bindControl(stretch, () => sendEdit({ stretched: stretch.checked }));
getById("swap").onclick = () => sendEdit({ swapped: !state.result.swapped });
for (const action of ["undo", "redo"]) getById(action).onclick = () => sendEdit({ history_action: action });
for (const name of ["removed", ...OVERLAY_NAMES]) getById(`show-${name}`).onchange = render;
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input[type=number], input:not([type])");
  const action = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  if (!(event.ctrlKey || event.metaKey) || !action || isTyping || !getById("undo").checkVisibility()) return;
  event.preventDefault();
  sendEdit({ history_action: action });
});
