// Renders the run's phase, progress, messages and assessment.

import { createElement, getById, queryAll, updateChildren } from "./dom.js";
import { renderMessage } from "./messages.js";
import { getChoiceLabel } from "./options.js";
import { renderPrompts } from "./prompts.js";
import { onRender, sendAction, showNotice, tabState } from "./state.js";

function renderPhase({ phase: serverPhase, stage, progress }) {
  const phase = tabState.upload ? "running" : serverPhase;
  const sectionPhases = { welcome: "empty", running: "running", idle: "idle", result: "done" };
  for (const [id, sectionPhase] of Object.entries(sectionPhases)) getById(id).hidden = phase !== sectionPhase;
  document.body.dataset.phase = phase;
  updateChildren(getById("stage-name"), tabState.upload ? "copying the files" : (stage ?? ""), (text) => [text]);
  getById("progress").value = tabState.upload?.progress ?? progress ?? 0;
}

function createRemoveButton({ path, name }) {
  return createElement("button", { onclick: () => sendAction("remove", { path }) }, `Remove ${name}`);
}

// Offers only the actions that can resolve the error.
function renderRemedies({ phase, error_files = [], can_retry, can_restore }, needsInput) {
  updateChildren(getById("error-files"), needsInput ? [] : error_files, (files) => files.map(createRemoveButton));
  getById("retry").hidden = !can_retry || needsInput;
  getById("dismiss-error").hidden = phase !== "done";
  for (const button of queryAll("[data-restore]")) button.hidden = !can_restore;
}

function renderMessages(state) {
  const { phase, error, option_hint } = state;
  const messages = { notice: tabState.notice, error: tabState.upload ? "" : error, hint: option_hint };
  const requestedControls = {};
  for (const [id, message] of Object.entries(messages)) {
    getById(id).hidden = !message;
    requestedControls[id] = renderMessage(getById(`${id}-text`) ?? getById(id), message ?? "");
  }
  if (phase === "done") requestedControls.error = []; // the change was reverted, so no value is missing
  renderPrompts([...requestedControls.error, ...requestedControls.hint]);
  const needsInput = requestedControls.error.length > 0;
  getById("error").classList.toggle("error", !needsInput);
  renderRemedies(state, needsInput);
  getById("capture-guide").hidden = tabState.upload || !(phase === "empty" || (phase === "failed" && !needsInput));
}

function describeOverrides(result, options) {
  const outcomes = { capture: "these files could only be used as", obstruction: "what was found is" };
  return Object.entries(outcomes)
    .filter(([name]) => !["auto", result[name]].includes(options[name]))
    .map(([name, outcome]) => {
      const [requested, actual] = [options[name], result[name]].map((value) => getChoiceLabel(name, value));
      return `You chose “${requested}”, but ${outcome} “${actual}”.`;
    })
    .join(" ");
}

function renderAssessment(result, options) {
  const { trust, verdict, capture, obstruction } = result;
  getById("assessment").dataset.trust = trust;
  getById("trust").textContent = `Trust: ${trust}`;
  renderMessage(getById("verdict"), verdict);
  const overridden = describeOverrides(result, options);
  getById("overridden").hidden = !overridden;
  updateChildren(getById("overridden"), overridden, (text) => [text]);
  getById("advice").hidden = trust !== "poor";
  const adviceKey = capture === "fixed" && obstruction === "occluder" ? "passers-by" : capture;
  const advice = document.querySelector(`[data-advice~="${adviceKey}"]`).textContent;
  updateChildren(getById("advice"), advice, () => [createElement("b", {}, "If you can shoot again: "), advice]);
}

function createMatchRow([name, score], matchedName) {
  const bar = createElement("progress", { value: Math.max(score, 0) });
  const cells = [createElement("span", {}, name), bar, createElement("data", {}, score.toFixed(2))];
  return createElement("li", { className: name === matchedName ? "matched" : "" }, ...cells);
}

onRender((state) => {
  renderPhase(state);
  renderMessages(state);
  if (state.result) renderAssessment(state.result, state.options);
  const match = state.result?.match;
  getById("matches").hidden = !match;
  if (!match) return;
  updateChildren(getById("ranking"), match, () => match.scores.map((entry) => createMatchRow(entry, match.name)));
});

getById("dismiss").onclick = () => showNotice("");
getById("start").onclick = getById("retry").onclick = () => sendAction("start");
for (const button of queryAll("[data-restore], #dismiss-error")) button.onclick = () => sendAction("restore");
getById("cancel").onclick = () => (tabState.upload ? tabState.upload.stop() : sendAction("cancel"));
