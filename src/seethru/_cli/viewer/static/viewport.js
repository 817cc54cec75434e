// The image's position and zoom on the stage. Image points are { x, y }, in fractions of its width and height.

import { clamp, getById } from "./dom.js";
import { onCaptureChange, render } from "./state.js";

const ZOOM_STEP = 1.5;
const MAX_PIXEL_SIZE = 24; // CSS pixels per image pixel
const stage = getById("stage");
const view = { zoom: 1, x: 0.5, y: 0.5 }; // zoom 1 fits the image; (x, y) is the image point at the stage's center
let imageSize = { width: 1, height: 1 };
export let stageSize = { width: 1, height: 1 };

const getFitScale = () => Math.min(stageSize.width / imageSize.width, stageSize.height / imageSize.height);
export const isZoomed = () => view.zoom > 1;

// Returns CSS pixels relative to the stage. Panning is clamped so that the image covers as much of the stage as it can.
export function getImageRect() {
  const [width, height] = [imageSize.width, imageSize.height].map((side) => side * getFitScale() * view.zoom);
  const clampCenter = (fraction, visibleFraction) =>
    visibleFraction >= 1 ? 0.5 : clamp(fraction, visibleFraction / 2, 1 - visibleFraction / 2);
  view.x = clampCenter(view.x, stageSize.width / width);
  view.y = clampCenter(view.y, stageSize.height / height);
  return { left: stageSize.width / 2 - view.x * width, top: stageSize.height / 2 - view.y * height, width, height };
}

export function setImageSize({ width, height }) {
  const hasNewAspectRatio = Math.abs((width * imageSize.height) / (height * imageSize.width) - 1) > 0.05;
  if (hasNewAspectRatio) view.zoom = 1;
  imageSize = { width, height };
  stage.style.setProperty("--aspect", width / height);
  getById("zoom-fit").textContent = isZoomed() ? "Fit" : "Close up";
}

export function getStagePoint({ clientX, clientY }) {
  const { left, top } = stage.getBoundingClientRect();
  return { left: clientX - left, top: clientY - top };
}

export function toImagePoint(point) {
  const { left, top, width, height } = getImageRect();
  return { x: (point.left - left) / width, y: (point.top - top) / height };
}

export function toStagePoint({ x, y }) {
  const { left, top, width, height } = getImageRect();
  return { left: left + x * width, top: top + y * height };
}

export function pan(dx, dy) {
  const { width, height } = getImageRect();
  view.x -= dx / width;
  view.y -= dy / height;
  render();
}

export function zoomBy(factor, point = { left: stageSize.width / 2, top: stageSize.height / 2 }) {
  const anchor = toImagePoint(point);
  view.zoom = clamp(view.zoom * factor, 1, Math.max(MAX_PIXEL_SIZE / getFitScale(), 4));
  const movedAnchor = toStagePoint(anchor);
  pan(point.left - movedAnchor.left, point.top - movedAnchor.top);
}

export const zoomIn = () => zoomBy(ZOOM_STEP);
export const zoomOut = () => zoomBy(1 / ZOOM_STEP);

onCaptureChange(() => Object.assign(view, { zoom: 1, x: 0.5, y: 0.5 }));

getById("zoom-in").onclick = zoomIn;
getById("zoom-out").onclick = zoomOut;
getById("zoom-fit").onclick = () => zoomBy(isZoomed() ? 0 : Math.max(1 / getFitScale() / devicePixelRatio, 2));
new ResizeObserver(([{ contentRect: { width, height } }]) => {
  if (!width || !height) return;
  stageSize = { width, height };
  requestAnimationFrame(render);
}).observe(stage);
