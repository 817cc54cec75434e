// The file list: adding and removing files.

import { createElement, getById, queryAll, updateChildren } from "./dom.js";
import { getSelectedFiles, readDroppedFiles } from "./file-sources.js";
import { onRender, sendAction, state, tabState, withErrorNotice } from "./state.js";
import { uploadFiles } from "./uploads.js";

const ROLE_LABELS = { gallery: "Gallery", rig: "Rig file", white: "White frame", dark: "Dark frame" };

function createFileRow({ path, name, role, children }) {
  const onclick = () => sendAction("remove", { path });
  const removeButton = createElement("button", { ariaLabel: `Remove ${name}`, value: path, onclick }, "×");
  const label = createElement("span", { title: name }, role in ROLE_LABELS ? `${ROLE_LABELS[role]}: ${name}` : name);
  const childLists = children.length ? [createElement("ul", {}, ...children.map(createFileRow))] : [];
  return createElement("li", {}, label, removeButton, ...childLists);
}

onRender(({ files }) => {
  updateChildren(getById("files"), files, () => files.map(createFileRow));
  getById("reset").hidden = !files.length;
  document.querySelector("aside").hidden = !files.length;
});

for (const button of queryAll("[data-pick]")) button.onclick = () => getById(`pick-${button.dataset.pick}`).click();
for (const input of queryAll("#pick-files, #pick-directory")) {
  input.onchange = withErrorNotice(() => uploadFiles(getSelectedFiles(input)));
}
for (const button of queryAll("[data-auxiliary]")) {
  button.onclick = () => {
    const input = getById("pick-auxiliary");
    input.onchange = withErrorNotice(() => uploadFiles(getSelectedFiles(input), button.name));
    input.click();
  };
}
for (const button of queryAll("[data-demo]")) button.onclick = () => sendAction(`demos/${button.dataset.demo}`);
getById("reset").onclick = () => {
  if (state.has_edits && !confirm("Start again, and lose your edits?")) return;
  tabState.upload?.stop();
  sendAction("reset");
};

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = withErrorNotice(async (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  await uploadFiles(await readDroppedFiles(event.dataTransfer));
});
