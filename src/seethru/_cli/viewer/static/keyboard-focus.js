// Keeps the keyboard focus on the page when a render hides or replaces the focused element.

import { queryAll } from "./dom.js";

// The first visible match takes the focus. During a run it is the section, so that a repeated key does not cancel.
const FALLBACK_SELECTORS = [
  "#running",
  "#prompt-controls :is(input, select)",
  "#error button:not(.link)",
  "#start",
  "#tools [aria-pressed=true]",
  "[data-pick=files]",
];
let userTarget = null; // the element that the user last focused
let fileButtonIndex = -1; // its index in the file list, if it is there
let isRestoring = false;

const canFocus = (element) => element?.isConnected && element !== document.body && element.checkVisibility();
const getFileButtons = () => queryAll("#files button");

// Returns the button of the same file, or else of the file that took its index.
function findFileButton() {
  if (fileButtonIndex < 0) return null;
  const buttons = getFileButtons();
  const sameFileButton = buttons.find((button) => button.value === userTarget.value);
  return sameFileButton ?? buttons[Math.min(fileButtonIndex, buttons.length - 1)];
}

export function restoreKeyboardFocus() {
  if (!userTarget || canFocus(document.activeElement)) return;
  const fileButton = findFileButton();
  if (!fileButton) fileButtonIndex = -1;
  const target = [userTarget, fileButton, ...FALLBACK_SELECTORS.flatMap(queryAll)].find(canFocus);
  isRestoring = target !== fileButton;
  target?.focus({ preventScroll: true });
  isRestoring = false;
}

document.addEventListener("focusin", ({ target }) => {
  if (isRestoring) return;
  userTarget = target;
  fileButtonIndex = getFileButtons().indexOf(target);
});
// A click on the background removes the focus on purpose.
document.addEventListener("pointerdown", ({ target }) => {
  if (!document.activeElement?.contains(target) || document.activeElement === document.body) userTarget = null;
});
