// Selects the active tool, which determines what the stage shows and handles its input. The URL fragment stores it.
//
// A tool's `buildPlan` returns the `image` that it displays, which is also what is saved, and optionally its layers.

import { brush } from "./brush.js";
import { displayPlan } from "./canvas.js";
import { compare } from "./compare.js";
import { bindCutButtons, cut, focus } from "./depth.js";
import { getById, queryAll } from "./dom.js";
import { bindFlattenButtons, flatten } from "./flatten.js";
import { setActiveTool } from "./gestures.js";
import { getImagePath, onCaptureChange, onRender, render, state } from "./state.js";
import { views } from "./views.js";

const TOOLS = { compare, brush, flatten, focus, cut, views };
const LIGHT_FIELD_TOOLS = ["focus", "cut", "views"];
let renderedRunId = null;
let displayedImage = null;

function isToolAvailable(name) {
  const { light_field, obstruction } = state.result ?? {};
  if (name === "cut" && obstruction === "reflection") return false;
  return Object.hasOwn(TOOLS, name) && (Boolean(light_field) || !LIGHT_FIELD_TOOLS.includes(name));
}

export const getDisplayedImage = () => displayedImage;
const getActiveToolName = () => [location.hash.slice(1)].find(isToolAvailable) ?? "compare";

function selectTool(name) {
  history.replaceState(null, "", name === "compare" ? location.pathname : `#${name}`);
  render();
}

onCaptureChange(() => {
  history.replaceState(null, "", location.pathname);
  for (const input of queryAll("#result input")) {
    Object.assign(input, { value: input.defaultValue, checked: input.defaultChecked });
  }
});

onRender(({ result, run_id, phase }) => {
  if (!result || run_id !== renderedRunId) displayPlan(null);
  renderedRunId = run_id;
  if (phase === "empty" && location.hash) history.replaceState(null, "", location.pathname);
  if (!result) return;
  const name = getActiveToolName();
  getById("stage").dataset.tool = name;
  for (const button of getById("tools").children) {
    button.hidden = !isToolAvailable(button.dataset.tool);
    button.ariaPressed = button.dataset.tool === name;
  }
  for (const section of queryAll("[data-for]")) section.hidden = !section.dataset.for.split(" ").includes(name);
  setActiveTool(TOOLS[name]);
  const { image, ...plan } = TOOLS[name].buildPlan(result);
  displayedImage = image;
  displayPlan({ run_id, baseLayer: getImagePath(image), ...plan });
});

for (const button of getById("tools").children) button.onclick = () => selectTool(button.dataset.tool);
bindFlattenButtons(() => selectTool("compare"));
bindCutButtons(() => selectTool("compare"));
