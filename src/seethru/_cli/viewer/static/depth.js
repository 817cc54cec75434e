// The focus and cut tools, which each select a disparity of a light field.

import { clamp, getById } from "./dom.js";
import {
  bindControl, fetchApi, isEditing, getResultPath, onRender, render, sendAction, sendEdit, setControlValue, state,
  waitForRequests, withErrorNotice,
} from "./state.js";
import { toImagePoint } from "./viewport.js";

const [focusSlider, aperture, cutSlider] = ["focus", "aperture", "cut"].map(getById);
let pendingCut = { run_id: null }; // a cut disparity that has not been applied

function getSliderDisparity(slider) {
  const { far_disparity, near_disparity } = state.result.light_field;
  return Number((far_disparity + (near_disparity - far_disparity) * slider.value).toFixed(3));
}

function renderDisparity(slider, disparity) {
  const { far_disparity, near_disparity, depth_scale } = state.result.light_field;
  const depthMm = depth_scale && depth_scale.gain / (disparity - depth_scale.offset);
  const distance = depthMm >= 1000 ? `${(depthMm / 1000).toFixed(2)} m` : `${depthMm?.toFixed(1)} mm`;
  setControlValue(slider, (disparity - far_disparity) / (near_disparity - far_disparity));
  slider.ariaValueText = depthMm > 0 ? distance : `${disparity.toFixed(2)} px per view`;
  getById(`${slider.id}-value`).value = slider.ariaValueText;
}

export const focus = {
  buildPlan({ light_field }) {
    const disparity = isEditing(focusSlider) ? getSliderDisparity(focusSlider) : light_field.focus_disparity;
    renderDisparity(focusSlider, disparity);
    setControlValue(aperture, light_field.aperture);
    getById("focus-foreground").hidden = light_field.foreground_disparity === null;
    return { image: { kind: "focused", disparity, aperture: aperture.value } };
  },
  click: withErrorNotice(async (point) => {
    const { x, y } = toImagePoint(point);
    if (x !== clamp(x) || y !== clamp(y)) return;
    await waitForRequests();
    await sendEdit({ focus_disparity: await (await fetchApi(getResultPath(`disparity?x=${x}&y=${y}`))).json() });
  }),
};

const getCutDisparity = () =>
  pendingCut.run_id === state.run_id ? pendingCut.disparity : Number(state.result.light_field.cut_disparity.toFixed(3));

// A lens array or dense occlusion has no disparity map for the overlay, so the image is refocused at the cut instead.
export const cut = {
  buildPlan({ light_field }) {
    const disparity = getCutDisparity();
    renderDisparity(cutSlider, disparity);
    getById("uncut").hidden = state.options.cut_disparity === null;
    getById("cut-legend").hidden = !light_field.has_disparity_map;
    if (!light_field.has_disparity_map) return { image: { kind: "focused", disparity } };
    return { image: { kind: "before" }, overlays: [getResultPath(`foreground?disparity=${disparity}`)] };
  },
};

// Calls `onDone` once a cut has succeeded. After a rejected cut, the tool stays active for another attempt.
export function bindCutButtons(onDone) {
  let isApplying = false;
  const applyCut = async (cut_disparity) => {
    await sendAction("options", { cut_disparity });
    isApplying = true;
    render();
  };
  onRender(({ phase, error }) => {
    if (!isApplying || phase === "running") return;
    isApplying = false;
    if (phase === "done" && !error) onDone();
  });
  getById("apply-cut").onclick = () => applyCut(getCutDisparity());
  getById("uncut").onclick = () => applyCut(null);
}

bindControl(focusSlider, () => sendEdit({ focus_disparity: getSliderDisparity(focusSlider) }));
bindControl(aperture, () => sendEdit({ aperture: aperture.valueAsNumber }));
for (const name of ["scene", "foreground"]) {
  getById(`focus-${name}`).onclick = () => sendEdit({ focus_disparity: state.result.light_field[`${name}_disparity`] });
}
cutSlider.oninput = () => {
  pendingCut = { run_id: state.run_id, disparity: getSliderDisparity(cutSlider) };
  render();
};
