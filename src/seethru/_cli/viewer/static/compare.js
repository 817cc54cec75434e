// The compare tool: a before/after wipe across the visible part of the image.

import { getById } from "./dom.js";
import { buildLayerPlan } from "./layers.js";
import { render } from "./state.js";
import { getImageRect, isZoomed, stageSize } from "./viewport.js";

const wipeSlider = getById("wipe");
const divider = getById("divider");

function getVisibleSpan() {
  const { left, width } = getImageRect();
  return { left: Math.max(left, 0), width: Math.min(width, stageSize.width) };
}

function moveWipe(point) {
  const { left, width } = getVisibleSpan();
  wipeSlider.value = (point.left - left) / width;
  render();
}

export const compare = {
  buildPlan(result) {
    const { left, width } = getVisibleSpan();
    const dividerLeft = left + width * wipeSlider.value;
    const showRemoved = getById("show-removed").checked;
    divider.style.left = `${dividerLeft}px`;
    getById("after-label").textContent = showRemoved ? "Removed" : "After";
    return { ...buildLayerPlan(result, { isFinal: true, showRemoved }), wipeLeft: dividerLeft };
  },
  drag(point, event) {
    if (isZoomed() && !divider.contains(event.target)) return null;
    const previousValue = wipeSlider.value;
    moveWipe(point);
    return { move: moveWipe, cancel: () => (wipeSlider.value = previousValue) };
  },
};

wipeSlider.oninput = render;
