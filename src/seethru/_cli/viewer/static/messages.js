// Renders the server's messages, with each suggested option as a link to its control.

import { createElement, getById, updateChildren } from "./dom.js";
import { getChoiceLabel, getControl, getControlLabel } from "./options.js";
import { sendAction, sendEdit, state } from "./state.js";

// The output of `format_control` in messages.py.
const CONTROL_PATTERN = String.raw`\x00(?<name>\w+)(?:=(?<value>[^\x00]*))?\x00`;
// Errors that the command layer raises name command-line flags.
const FLAG_VALUE_PATTERN = String.raw`(?<=--(?:capture|obstruction|scene)) (?<value>[\w-]+)`;
const FLAG_PATTERN = String.raw`(?<![^\s(])--(?<name>[a-z][a-z-]*)(?:${FLAG_VALUE_PATTERN})?`;
const ONE_CLICK_OPTIONS = ["capture", "obstruction"];
const referencedControls = new WeakMap(); // by message container

const createLink = (text, onclick) => createElement("button", { className: "link", onclick }, text);
const escapeRegExp = (text) => text.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&");

// Focuses the control's copy under the message, if there is one.
function focusControl(control) {
  const target = getById("prompt-form").elements.namedItem(control.name) ?? control;
  const details = target.closest("details");
  if (details) details.open = true;
  target.focus();
}

// Returns the node for one option.
// Appends { control, suggestedValue } to `controls` if the user has to enter its value.
function renderOption(name, value, controls) {
  if (name === "scene") return createLink("Swap scene and reflection", () => sendEdit({ swapped: true }));
  if (value && ONE_CLICK_OPTIONS.includes(name)) {
    return createLink(`choose “${getChoiceLabel(name, value)}”`, () => sendAction("options", { [name]: value }));
  }
  const control = getControl(name);
  if (!control) return `${name.replaceAll("_", " ")}, which only the terminal can set`;
  controls.push({ control, suggestedValue: value });
  const choice = value && control.options ? `: “${getChoiceLabel(name, value)}”` : "";
  return createLink(`“${getControlLabel(control)}”${choice}`, () => focusControl(control));
}

// Renders `message` into `container`, and returns the controls whose values it requests.
export function renderMessage(container, message) {
  updateChildren(container, message, () => {
    const files = state.files.flatMap((file) => [file, ...file.children]);
    const fileNames = files.map(({ name }) => name.replace(/\/$/, ""));
    const startsWithName = ["seethru", ...fileNames].some((name) => message.startsWith(name));
    const text = startsWithName ? message : message.charAt(0).toUpperCase() + message.slice(1);
    // File names that contain "--" are matched first, so that they are not parsed as flags.
    const filePattern = fileNames.filter((name) => name.includes("--")).map(escapeRegExp).join("|") || "(?!)";
    const nodes = [];
    const controls = [];
    let offset = 0;
    for (const match of text.matchAll(new RegExp(`${filePattern}|${CONTROL_PATTERN}|${FLAG_PATTERN}`, "g"))) {
      const { name, value } = match.groups;
      if (!name) continue;
      nodes.push(text.slice(offset, match.index), renderOption(name.replaceAll("-", "_"), value, controls));
      offset = match.index + match[0].length;
    }
    referencedControls.set(container, controls);
    return [...nodes, text.slice(offset)];
  });
  return referencedControls.get(container);
}
