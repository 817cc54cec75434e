// The flatten tool: four draggable corners for perspective rectification.

import { clamp, getById, queryAll } from "./dom.js";
import { getArrowDirection } from "./gestures.js";
import { buildLayerPlan } from "./layers.js";
import { fetchApi, render, getResultPath, onCaptureChange, sendEdit, state, withErrorNotice } from "./state.js";
import { getImageRect, toImagePoint, toStagePoint } from "./viewport.js";

const DEFAULT_CORNERS = [[0.1, 0.1], [0.9, 0.1], [0.9, 0.9], [0.1, 0.9]];
const handles = queryAll(".corner");
let suggestion = { run_id: null };
let pendingCorners = null; // the edited corners, until the server has confirmed them

function toImageFractions(pixels) {
  const [width, height] = state.result.size;
  return [0, 2, 4, 6].map((i) => [clamp((pixels[i] + 0.5) / width), clamp((pixels[i + 1] + 0.5) / height)]);
}

const getCorners = () =>
  pendingCorners ?? (state.result.corners ? toImageFractions(state.result.corners) : suggestion.corners);

const detectCorners = withErrorNotice(async () => {
  const request = (suggestion = { run_id: state.run_id, corners: DEFAULT_CORNERS, hint: "Looking for a frame…" });
  const detectedCorners = await (await fetchApi(getResultPath("corners"))).json();
  if (state.run_id !== request.run_id) return;
  request.corners = detectedCorners ? toImageFractions(detectedCorners.flat()) : DEFAULT_CORNERS;
  request.hint = detectedCorners ? "A frame was found." : "No frame was found.";
  render();
});

function moveCorner(index, { x, y }) {
  pendingCorners = getCorners().with(index, [clamp(x), clamp(y)]);
  render();
}

function discardPendingCorners() {
  pendingCorners = null;
  render();
}

async function commitCorners() {
  const sentCorners = getCorners();
  await sendEdit({ corners: sentCorners });
  if (pendingCorners === sentCorners) discardPendingCorners();
}

export const flatten = {
  buildPlan(result) {
    if (suggestion.run_id !== state.run_id) detectCorners();
    const points = getCorners().map(([x, y]) => toStagePoint({ x, y }));
    points.forEach(({ left, top }, index) => (handles[index].style.translate = `${left}px ${top}px`));
    getById("outline").firstChild.setAttribute("points", points.map(({ left, top }) => `${left},${top}`).join(" "));
    const hint = result.corners ? "" : suggestion.hint;
    getById("flatten-hint").textContent = `${hint} Drag the corners on to those of the picture or page.`;
    getById("unflatten").hidden = !result.corners;
    return buildLayerPlan(result);
  },
  drag(start, event) {
    const index = handles.indexOf(event.target);
    if (index < 0) return null;
    const [x, y] = getCorners()[index];
    const origin = toStagePoint({ x, y });
    const move = ({ left, top }) =>
      moveCorner(index, toImagePoint({ left: origin.left + left - start.left, top: origin.top + top - start.top }));
    return { move, end: () => pendingCorners && commitCorners(), cancel: discardPendingCorners };
  },
};

export function bindFlattenButtons(onDone) {
  getById("flatten").onclick = () => commitCorners().then(onDone);
  getById("unflatten").onclick = () => sendEdit({ corners: [] }).then(onDone);
}

onCaptureChange(() => (pendingCorners = null));

handles.forEach((handle, index) => {
  handle.onkeydown = (event) => {
    const [dx, dy] = getArrowDirection(event) ?? [];
    if (dx === undefined) return;
    event.preventDefault();
    const [x, y] = getCorners()[index];
    const { width, height } = getImageRect();
    const step = event.shiftKey ? 20 : 2; // CSS pixels
    moveCorner(index, { x: x + (dx * step) / width, y: y + (dy * step) / height });
  };
  handle.onkeyup = handle.onblur = () => pendingCorners && state.result && commitCorners();
});
