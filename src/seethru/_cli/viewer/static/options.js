// The options form. Each control is named after the option that it sets, and a change starts a new run.

import { createElement, getById, updateChildren } from "./dom.js";
import { bindControl, onCaptureChange, onRender, sendAction, setControlValue } from "./state.js";

const form = getById("options");
const controls = [...form.elements].filter((control) => control.type !== "button");
const lightFieldOptions = getById("light-field-options");
const RESULT_ONLY_LABELS = { both: "Both kinds", none: "Nothing" }; // obstruction types that cannot be selected
let wasLightField = false;

export const getControl = (name) => form.elements.namedItem(name);

export function getControlLabel(control) {
  const label = control.labels[0] ?? control;
  return [...label.childNodes].find((node) => node.nodeType === Node.TEXT_NODE).data.trim();
}

const findChoice = (select, value) => [...select.options].find((option) => option.value === String(value));

export const getChoiceLabel = (name, value) =>
  findChoice(getControl(name), value)?.dataset.originalText ?? RESULT_ONLY_LABELS[value] ?? value;

export function getControlValue(control) {
  if (control.type === "checkbox") return control.checked;
  if (control.validity.badInput) throw new Error(`“${getControlLabel(control)}” takes a number.`);
  const text = control.value.trim();
  if (!text || !("numbers" in control.dataset)) return text || null;
  const numbers = text.split(/[\s,;x×()[\]]+/i).filter(Boolean).map(Number);
  if (!numbers.length || !numbers.every(Number.isFinite)) {
    throw new Error(`“${getControlLabel(control)}” takes only numbers.`);
  }
  return numbers;
}

function renderFrameChoices(frameNames, selectedFrame) {
  const entries = [["", "Work it out"], ...frameNames.map((name, index) => [String(index), name])];
  const isListed = entries.some(([value]) => value === selectedFrame);
  if (selectedFrame && !isListed) entries.push([selectedFrame, selectedFrame]);
  const createOption = ([value, name]) => createElement("option", { value }, name);
  updateChildren(form.reference, entries, () => entries.map(createOption));
  form.reference.labels[0].hidden = frameNames.length < 2 && !selectedFrame;
}

// Shows the detected value in the automatic choice.
function renderDetectedValue(select, detectedValue) {
  const name = findChoice(select, detectedValue)?.text ?? RESULT_ONLY_LABELS[detectedValue];
  select.options[0].text = name && select.selectedIndex === 0 ? `${name} (worked out)` : "Work it out";
}

onRender(({ options, frame_names, result }) => {
  renderFrameChoices(frame_names, options.reference);
  for (const control of controls) {
    const value = options[control.name];
    setControlValue(control, Array.isArray(value) ? value.join(control.name === "grid" ? " x " : " ") : value);
  }
  for (const name of ["capture", "obstruction", "reference"]) renderDetectedValue(getControl(name), result?.[name]);
  lightFieldOptions.hidden = !["auto", "light-field"].includes(options.capture);
  const hasLightFieldValue = controls.some((control) => lightFieldOptions.contains(control) && options[control.name]);
  const isLightField = options.capture === "light-field" || hasLightFieldValue;
  if (isLightField && !wasLightField) lightFieldOptions.open = true;
  wasLightField = isLightField;
});

onCaptureChange(() => (lightFieldOptions.open = wasLightField = false));

for (const option of form.querySelectorAll("option")) option.dataset.originalText = option.text;
for (const control of controls) {
  bindControl(control, () => sendAction("options", { [control.name]: getControlValue(control) }));
}
form.onsubmit = (event) => event.preventDefault();
