// The brush tool. The page draws each stroke until the server's mask includes it.

import { getById } from "./dom.js";
import { buildLayerPlan } from "./layers.js";
import { render, sendEdit } from "./state.js";
import { getImageRect, toImagePoint } from "./viewport.js";

const MAX_STROKE_POINTS = 20_000;
const sizeSlider = getById("brush-size");
const pendingStrokes = new Set();

function startStroke(point) {
  const radius = Math.min(sizeSlider.value / getImageRect().width, 1);
  const stroke = { removes: getById("brush-removes").checked, radius, points: [] };
  const discardStroke = () => {
    pendingStrokes.delete(stroke);
    render();
  };
  const move = (stagePoint) => {
    const { x, y } = toImagePoint(stagePoint);
    const roundedPoint = [x, y].map((fraction) => Number(fraction.toFixed(5)));
    if (stroke.points.length < MAX_STROKE_POINTS) stroke.points.push(roundedPoint);
    render();
  };
  pendingStrokes.add(stroke);
  move(point);
  return { move, end: () => sendEdit({ stroke }).then(discardStroke), cancel: discardStroke };
}

export const brush = {
  buildPlan(result) {
    getById("stage").style.setProperty("--brush", `${2 * sizeSlider.value}px`);
    return buildLayerPlan(result, { strokes: [...pendingStrokes] });
  },
  drag: startStroke,
  click: (point) => startStroke(point).end(),
};

sizeSlider.oninput = render;
getById("effect-everywhere").onclick = () => sendEdit({ stroke: { removes: true } });
getById("effect-nowhere").onclick = () => {
  getById("brush-removes").checked = true;
  sendEdit({ stroke: { removes: false } });
};
