// Uploads files as one transaction: if it is cancelled or interrupted, none of its files is added.

import { fetchApi, postJson, render, showNotice, tabState } from "./state.js";

const INTERRUPTION_KEY = "isUploading"; // in sessionStorage, which survives a reload
const CANCELLED_MESSAGE = "The upload was cancelled, so no file was added.";
const queue = [];

const discardUpload = (path) => fetchApi(path, { method: "DELETE", keepalive: true }).catch(() => {});

// Sends the queued files. Returns their number, and a message for each file whose name the server rejected.
async function sendQueuedFiles(path, signal) {
  const rejections = [];
  let fileCount = 0;
  while (queue.length) {
    tabState.upload.progress = fileCount / (fileCount + queue.length);
    render();
    const { name, file, role } = queue.shift();
    try {
      await fetchApi(`${path}/${role}?${new URLSearchParams({ name })}`, { method: "PUT", body: file, signal });
      fileCount++;
    } catch (error) {
      const isFatal = error.status !== 400;
      if (isFatal) throw new Error(`The upload stopped at ${name}, so no file was added: ${error.message}`);
      rejections.push(`${name} was not added: ${error.message}`);
    }
  }
  return { fileCount, rejections };
}

// Files that are added during an upload join it, so a single run starts after the last one.
export async function uploadFiles(files, role = "capture") {
  if (!files.length) return showNotice("The selection contains no files.");
  queue.push(...files.map((entry) => ({ role, ...entry })));
  if (tabState.upload) return;
  const path = `uploads/${crypto.randomUUID()}`;
  const abortController = new AbortController();
  tabState.notice = "";
  tabState.upload = { path, progress: 0, stop: () => abortController.abort() };
  sessionStorage.setItem(INTERRUPTION_KEY, "true");
  try {
    const { fileCount, rejections } = await sendQueuedFiles(path, abortController.signal);
    tabState.notice = rejections[0] ?? "";
    if (rejections.length > 1) tabState.notice += ` (nor were ${rejections.length - 1} more files)`;
    await postJson(`${path}/commit`, { file_count: fileCount }).catch((error) => (tabState.notice = error.message));
  } catch (error) {
    queue.length = 0;
    tabState.notice = abortController.signal.aborted ? CANCELLED_MESSAGE : error.message;
    await discardUpload(path);
  }
  sessionStorage.removeItem(INTERRUPTION_KEY);
  tabState.upload = null;
  render();
  if (queue.length) await uploadFiles(queue.splice(0)); // added during the commit
}

if (sessionStorage.getItem(INTERRUPTION_KEY)) {
  sessionStorage.removeItem(INTERRUPTION_KEY);
  tabState.notice = "The upload was interrupted by leaving the page, so no file was added.";
}
window.onbeforeunload = (event) => void (tabState.upload && event.preventDefault());
window.onpagehide = () => void (tabState.upload && discardUpload(tabState.upload.path));
