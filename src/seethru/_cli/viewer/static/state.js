// A copy of the server's state. Requests are serialized, so an older response never overwrites a newer one.

const BUSY_POLL_MS = 200;
const IDLE_POLL_MS = 1000;
const NO_RESPONSE_MESSAGE = "seethru is not responding. Check that it is still running in its terminal.";

export let state = { phase: "unknown", files: [], frame_names: [], options: {}, result: null };
// State that is local to this tab: the latest request error, and any upload in progress.
export const tabState = { notice: "", upload: null };

const renderers = [];
const captureChangeHandlers = [];
const editingControls = new Set();
let queue = Promise.resolve();
let stateText = "";

export const onRender = (renderer) => renderers.push(renderer);
export const render = () => renderers.forEach((renderer) => renderer(state));
// Registers a handler that resets this tab's own settings when other files replace the capture.
export const onCaptureChange = (handler) => captureChangeHandlers.push(handler);
export const getResultPath = (relativePath) => `results/${state.run_id}/${relativePath}`;
// `image` holds the fields of `ImageRequest` in models.py. Its preview, downloads and command differ only in `route`.
export const getImagePath = (image, route = "image") =>
  getResultPath(`${route}?${new URLSearchParams({ ...image, edit_id: state.result.edit_id })}`);
export const waitForRequests = () => queue;

export async function fetchApi(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error(NO_RESPONSE_MESSAGE);
  });
  if (response.ok) return response;
  const isJson = response.headers.get("content-type")?.includes("json");
  const message = isJson ? (await response.json()).error : await response.text();
  throw Object.assign(new Error(message), { status: response.status });
}

export function showNotice(message) {
  tabState.notice = message;
  render();
}

// Wraps an event handler so that its errors are shown as a notice.
export const withErrorNotice = (handler) => async (...args) => {
  try {
    await handler(...args);
  } catch (error) {
    showNotice(error.message);
  }
};

function requestState(path, options) {
  const request = queue.then(async () => {
    const text = await (await fetchApi(path, options)).text();
    if (text === stateText && tabState.notice !== NO_RESPONSE_MESSAGE) return;
    if (tabState.notice === NO_RESPONSE_MESSAGE) tabState.notice = "";
    const previousCaptureId = state.capture_id;
    [stateText, state] = [text, JSON.parse(text)];
    if (previousCaptureId && previousCaptureId !== state.capture_id) captureChangeHandlers.forEach((reset) => reset());
    render();
  });
  queue = request.catch(() => {});
  return request;
}

export const postJson = (path, body = {}) =>
  requestState(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

// Sends a user action. It clears the previous notice, and shows a new one if the request fails.
export const sendAction = withErrorNotice((path, body) => {
  if (tabState.notice) showNotice("");
  return postJson(path, body);
});
export const sendEdit = (editRequest) => sendAction(getResultPath("edits"), editRequest);

// A bound control keeps the user's value from the first input event until the server has confirmed it.
export function bindControl(control, commit) {
  control.addEventListener("input", () => {
    editingControls.add(control);
    render();
  });
  control.addEventListener("blur", () => {
    if (!control.dataset.sending) editingControls.delete(control);
  });
  control.addEventListener("change", async () => {
    const sentValue = (control.dataset.sending = control.value || " ");
    editingControls.add(control);
    await withErrorNotice(commit)();
    if (sentValue !== (control.value || " ")) return;
    delete control.dataset.sending;
    editingControls.delete(control);
    render();
  });
}

onCaptureChange(() => editingControls.clear());

export const isEditing = (control) => editingControls.has(control);

export function setControlValue(control, value) {
  if (!editingControls.has(control)) control[control.type === "checkbox" ? "checked" : "value"] = value ?? "";
}

export async function pollState() {
  const refresh = withErrorNotice(() => document.hidden && stateText ? null : requestState("state"));
  document.addEventListener("visibilitychange", refresh);
  for (let elapsedMs = IDLE_POLL_MS; ; elapsedMs += BUSY_POLL_MS) {
    if (state.phase === "running" || elapsedMs >= IDLE_POLL_MS) {
      elapsedMs = 0;
      await refresh();
    }
    await new Promise((resolve) => setTimeout(resolve, BUSY_POLL_MS));
  }
}
