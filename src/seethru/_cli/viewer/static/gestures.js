// Pointer, wheel and keyboard input on the stage. A pinch or the wheel zooms; other input goes to the active tool.
//
// A tool may define `click(point)`, and `drag(point, event)`, which returns { move, end, cancel }, or null to pan.
// Points are { left, top } in CSS pixels from the stage's top left corner.

import { clamp, getById } from "./dom.js";
import { getStagePoint, pan, stageSize, zoomBy, zoomIn, zoomOut } from "./viewport.js";

const CLICK_TOLERANCE_PX = 5;
const KEY_STEP_PX = 16;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const stage = getById("stage");
const cursor = getById("cursor");
const pointers = new Map();
let tool = {};
let gesture = null;
let cursorPoint = null;

export const getArrowDirection = (event) => ARROW_DIRECTIONS[event.key];

export function setActiveTool(newTool) {
  if (newTool !== tool) cursor.hidden = true;
  tool = newTool;
}

function moveCursor(point) {
  cursorPoint = { left: clamp(point.left, 0, stageSize.width), top: clamp(point.top, 0, stageSize.height) };
  cursor.style.translate = `${cursorPoint.left}px ${cursorPoint.top}px`;
  cursor.hidden = !tool.click;
}

function startPan(start) {
  let previous = start;
  let hasMoved = false;
  return {
    move(point) {
      hasMoved ||= Math.hypot(point.left - start.left, point.top - start.top) > CLICK_TOLERANCE_PX;
      pan(point.left - previous.left, point.top - previous.top);
      previous = point;
    },
    end: () => hasMoved || tool.drag || tool.click?.(start),
  };
}

function startPinch() {
  const measurePinch = () => {
    const [a, b] = pointers.values();
    const distance = Math.hypot(a.left - b.left, a.top - b.top) || 1;
    return { left: (a.left + b.left) / 2, top: (a.top + b.top) / 2, distance };
  };
  let previous = measurePinch();
  return {
    move() {
      const current = measurePinch();
      zoomBy(current.distance / previous.distance, previous);
      pan(current.left - previous.left, current.top - previous.top);
      previous = current;
    },
  };
}

stage.onpointerdown = (event) => {
  if (event.button > 1) return;
  const point = getStagePoint(event);
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, point);
  gesture?.cancel?.();
  const isPanOnly = event.button === 1 || event.shiftKey;
  gesture = pointers.size > 1 ? startPinch() : (!isPanOnly && tool.drag?.(point, event)) || startPan(point);
};
stage.onpointermove = (event) => {
  const point = getStagePoint(event);
  moveCursor(point);
  if (!pointers.has(event.pointerId)) return;
  pointers.set(event.pointerId, point);
  gesture?.move(point);
};
stage.onpointerup = stage.onpointercancel = (event) => {
  if (!pointers.delete(event.pointerId)) return;
  gesture?.[event.type === "pointerup" ? "end" : "cancel"]?.();
  gesture = null;
};
stage.onpointerleave = stage.onblur = () => (cursor.hidden = true);

stage.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    // A touchpad pinch arrives as small wheel steps with ctrlKey set.
    const pixels = event.deltaY * (event.deltaMode ? 32 : event.ctrlKey ? 5 : 1);
    zoomBy(2 ** (-clamp(pixels, -300, 300) / 300), getStagePoint(event));
  },
  { passive: false },
);

stage.onkeydown = (event) => {
  if (event.target !== stage || event.ctrlKey || event.metaKey || event.altKey) return;
  const [dx, dy] = getArrowDirection(event) ?? [];
  const origin = cursorPoint ?? { left: stageSize.width / 2, top: stageSize.height / 2 };
  const getTarget = () => ({ left: origin.left + dx * KEY_STEP_PX, top: origin.top + dy * KEY_STEP_PX });
  const move = () =>
    tool.click && !event.shiftKey ? moveCursor(getTarget()) : pan(-3 * KEY_STEP_PX * dx, -3 * KEY_STEP_PX * dy);
  const applyTool = () => tool.click?.(origin);
  const keyActions = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: () => zoomBy(0), Enter: applyTool, " ": applyTool };
  const action = dx === undefined ? keyActions[event.key] : move;
  if (!action) return;
  event.preventDefault();
  action();
};
