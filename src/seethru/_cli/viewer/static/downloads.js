// The download buttons and the command line. All of them refer to the image that the active tool displays.

import { createElement, getById, updateChildren } from "./dom.js";
import {
  fetchApi, getImagePath, onRender, render, state, tabState, waitForRequests, withErrorNotice,
} from "./state.js";
import { getDisplayedImage } from "./tools.js";

const BLOB_LIFETIME_MS = 60_000;
const COPIED_LABEL_MS = 1500;
const SAVE_LABELS = {
  clear: "Save picture",
  removed: "Save what was removed",
  focused: "Save this focus",
  before: "Save this view",
  view: "Save this view",
};
let describedPath = "";
let isDescribing = false;

// Returns { file_name, command }.
const fetchDescription = async (path) => (await fetchApi(path)).json();

function bindDownload(button, type, getFileName) {
  button.onclick = withErrorNotice(async () => {
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    try {
      const { run_id } = state;
      await waitForRequests();
      if (run_id !== state.run_id) return;
      const image = getDisplayedImage();
      const path = getImagePath(image, `downloads/${type}`);
      const download = await getFileName(image);
      const href = URL.createObjectURL(await (await fetchApi(path)).blob());
      createElement("a", { href, download }).click();
      setTimeout(() => URL.revokeObjectURL(href), BLOB_LIFETIME_MS);
    } finally {
      button.ariaBusy = "false";
    }
  });
}

// One request runs at a time, always for the latest image, so that dragging a slider does not queue requests.
async function renderCommand(path) {
  getById("command").ariaBusy = isDescribing || path !== describedPath;
  if (isDescribing || path === describedPath) return;
  [describedPath, isDescribing] = [path, true];
  const { command } = await fetchDescription(path).catch(() => ({ command: "" }));
  updateChildren(getById("command"), command, (text) => [text]);
  getById("terminal").hidden = !command;
  isDescribing = false;
  render();
}

function describeWorkingDirectory({ files, is_demo }) {
  const uploadedFile = files.find((file) => file.is_uploaded);
  if (is_demo) return "the captures folder that seethru demo writes";
  return uploadedFile ? `the folder that holds ${uploadedFile.name}` : "any folder";
}

onRender(({ result }) => {
  getById("downloads").hidden = !result || Boolean(tabState.upload);
  if (!result) return;
  const image = getDisplayedImage();
  const needsMask = result.mask_name && image.kind !== "focused";
  const omitsCorners = image.rectified === false && (result.corners || getById("stage").dataset.tool === "flatten");
  getById("save").textContent = omitsCorners ? "Save without flattening" : SAVE_LABELS[image.kind];
  getById("save-mask").hidden = !needsMask;
  const maskHint = needsMask ? " Save the brush mask there first." : "";
  getById("command-hint").textContent = `Run it in ${describeWorkingDirectory(state)}.${maskHint}`;
  renderCommand(getImagePath(image, "description"));
});

bindDownload(getById("save"), "image", async (image) => {
  return (await fetchDescription(getImagePath(image, "description"))).file_name;
});
bindDownload(getById("save-all"), "archive", () => "seethru-clear.zip");
bindDownload(getById("save-mask"), "mask", () => state.result.mask_name);
getById("copy").onclick = withErrorNotice(async () => {
  await waitForRequests();
  const { command } = await fetchDescription(getImagePath(getDisplayedImage(), "description"));
  await navigator.clipboard.writeText(command);
  getById("copy").textContent = "Copied";
  setTimeout(() => (getById("copy").textContent = "Copy command"), COPIED_LABEL_MS);
});
