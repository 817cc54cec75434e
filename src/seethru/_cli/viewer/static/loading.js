// A cache of decoded images from the server, by path.

import { fetchApi } from "./state.js";

const requests = new Map();
const bitmaps = new Map();

export const getBitmap = (path) => bitmaps.get(path);

export function loadBitmap(path) {
  if (!requests.has(path)) {
    const request = fetchApi(path)
      .then((response) => response.blob())
      .then(createImageBitmap)
      .then((bitmap) => (requests.get(path) === request ? bitmaps.set(path, bitmap) : bitmap.close()));
    requests.set(path, request);
  }
  return requests.get(path);
}

export function evictBitmapsExcept(paths) {
  for (const path of requests.keys()) {
    if (paths.includes(path)) continue;
    bitmaps.get(path)?.close();
    bitmaps.delete(path);
    requests.delete(path);
  }
}
