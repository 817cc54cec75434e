// Entry point. Each module renders one part of the server's state.

import "./downloads.js";
import "./files.js";
import "./options.js";
import "./status.js";
import "./tools.js";
import { restoreKeyboardFocus } from "./keyboard-focus.js";
import { onRender, pollState } from "./state.js";

// Ignore the second click of a double click, which would hit whichever button the first click moved under the pointer.
document.addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest("button:not([data-repeats])") && event.stopPropagation(),
  { capture: true },
);

onRender(restoreKeyboardFocus); // after the other modules have updated the page
pollState();
