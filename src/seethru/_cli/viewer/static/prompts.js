// Shows clones of the controls whose values a message requests. They are submitted together, so only one run starts.

import { getById, updateChildren } from "./dom.js";
import { getControl, getControlValue } from "./options.js";
import { onCaptureChange, sendAction, withErrorNotice } from "./state.js";

const form = getById("prompt-form");
let clones = new Map();

function cloneControl({ control, suggestedValue }) {
  const clone = (control.labels[0] ?? control).cloneNode(true);
  if (control.type === "button") clone.onclick = () => control.click();
  else clone.control.value = control.value || (suggestedValue ?? "");
  return clone;
}

// A clone that is still requested keeps its value and the keyboard focus when the message changes.
export function renderPrompts(requests) {
  const getKey = ({ control: { name, value } }) => `${name}=${value}`;
  const focusedElement = document.activeElement;
  clones = new Map(requests.map((request) => [getKey(request), clones.get(getKey(request)) ?? cloneControl(request)]));
  updateChildren(getById("prompt-controls"), [...clones.keys()], () => clones.values());
  form.hidden = !clones.size;
  if (focusedElement !== document.activeElement && form.contains(focusedElement)) focusedElement.focus();
}

onCaptureChange(() => renderPrompts([]));

form.onsubmit = withErrorNotice((event) => {
  event.preventDefault();
  const controls = [...getById("prompt-controls").querySelectorAll("input, select")];
  const entries = controls.map((control) => [control.name, getControlValue(control)]);
  // Light-field options are ignored while another capture type is selected.
  const lightFieldOptions = getById("light-field-options");
  if (lightFieldOptions.hidden && controls.some(({ name }) => lightFieldOptions.contains(getControl(name)))) {
    entries.push(["capture", "light-field"]);
  }
  return sendAction("options", Object.fromEntries(entries));
});
