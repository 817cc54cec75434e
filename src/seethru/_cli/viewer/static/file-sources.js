// Reads files from a drop or a file input as { name, file }, where `name` is the relative path.

const SYSTEM_FILE_PATTERN = /^(\..*|thumbs\.db|desktop\.ini|__macosx)$/i;
const isUserFile = ({ name }) => !name.split("/").some((part) => SYSTEM_FILE_PATTERN.test(part));

export function getSelectedFiles(input) {
  const files = [...input.files].map((file) => ({ name: file.webkitRelativePath || file.name, file }));
  input.value = "";
  return files.filter(isUserFile);
}

export async function readDroppedFiles(transfer) {
  // The items are invalid after the first await, so they are all read synchronously.
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const fileLists = items.map((item) => {
    const entry = item.webkitGetAsEntry();
    const file = item.getAsFile();
    return entry?.isDirectory ? readEntryRecursively(entry) : [{ name: file.name, file }];
  });
  return (await Promise.all(fileLists)).flat().filter(isUserFile);
}

async function readEntryRecursively(entry) {
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  const reader = entry.createReader();
  const files = [];
  // Each call of readEntries returns at most 100 entries.
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length; ) {
    files.push(...(await Promise.all(batch.map(readEntryRecursively))).flat());
  }
  return files;
}
