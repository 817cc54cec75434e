// Draws the stage. As in `Cleared.adjusted`, `topLayer` is blended over `baseLayer` with weight strength * mask.
// Compositing runs at screen resolution, and layers are rescaled only when the viewport changes, so its cost does not
// depend on the image size. Where that blend is approximate, the server's `exactLayer` replaces it once it has loaded.

import { getById } from "./dom.js";
import { evictBitmapsExcept, getBitmap, loadBitmap } from "./loading.js";
import { render, showNotice } from "./state.js";
import { getImageRect, isZoomed, setImageSize, stageSize } from "./viewport.js";

const FEATHER_FRACTION = 0.5; // the outer fraction of the brush radius, over which a stroke fades
const FEATHER_STEPS = 5;
const MIN_PIXELATED_SCALE = 4; // screen pixels per image pixel
const STALE_RESULT_STATUS = 410;
const stage = getById("stage");
const screenContext = getById("image-canvas").getContext("2d");
const [baseContext, topContext, maskContext] = [0, 1, 2].map(() => document.createElement("canvas").getContext("2d"));
const scaledLayerKeys = new Map();
let latestPlan = null;
let drawnKey = "";
let isLoading = false;
let isLoadingExactLayer = false;
let isScheduled = false;
let failedPathsKey = "";

const getLayerPaths = ({ baseLayer, topLayer, mask, overlays = [] }) =>
  [baseLayer, topLayer, mask, ...overlays].filter(Boolean);

const getCachedPaths = (plan) => [...getLayerPaths(plan), plan.exactLayer, ...(plan.prefetchPaths ?? [])];
const isAwaitingExactLayer = ({ exactLayer }) => Boolean(exactLayer) && !getBitmap(exactLayer);

// `plan` is null, or the paths { baseLayer, topLayer, mask, exactLayer, overlays, prefetchPaths } with
// { run_id, strength, strokes, wipeLeft, hasBlackBackground }.
export function displayPlan(plan) {
  latestPlan = plan;
  if (!plan) {
    evictBitmapsExcept([]);
    screenContext.reset();
    drawnKey = failedPathsKey = "";
    stage.ariaBusy = "true";
    return;
  }
  if (getBitmap(plan.baseLayer)) setImageSize(getBitmap(plan.baseLayer));
  stage.ariaBusy = !getLayerPaths(plan).every(getBitmap) || isAwaitingExactLayer(plan);
  if (!isScheduled) requestAnimationFrame(drawLatestPlan);
  isScheduled = true;
}

// Loads one batch of layers at a time, always for the latest plan, so that dragging does not queue requests.
async function drawLatestPlan() {
  isScheduled = false;
  if (!latestPlan) return;
  const [plan, paths] = [latestPlan, getLayerPaths(latestPlan)];
  if (paths.every(getBitmap)) {
    drawPlan(plan);
    if (!isLoading) evictBitmapsExcept(getCachedPaths(plan));
    if (isAwaitingExactLayer(plan)) loadExactLayer(plan.exactLayer);
    for (const path of plan.prefetchPaths ?? []) loadBitmap(path).catch(() => {});
  } else if (!isLoading && failedPathsKey !== String(paths)) {
    isLoading = true;
    try {
      await Promise.all(paths.map(loadBitmap));
      if (latestPlan?.run_id === plan.run_id && paths.every(getBitmap)) {
        drawPlan(getLayerPaths(latestPlan).every(getBitmap) ? latestPlan : plan);
      }
      const latestPaths = latestPlan ? getCachedPaths(latestPlan) : [];
      evictBitmapsExcept([...paths, ...latestPaths]);
    } catch (error) {
      failedPathsKey = String(paths);
      screenContext.reset();
      drawnKey = "";
      reportLoadError(error);
    }
    isLoading = false;
    render();
  }
}

async function loadExactLayer(path) {
  if (isLoadingExactLayer || failedPathsKey === path) return;
  isLoadingExactLayer = true;
  await loadBitmap(path).catch((error) => {
    failedPathsKey = path;
    reportLoadError(error);
  });
  isLoadingExactLayer = false;
  render();
}

function reportLoadError(error) {
  if (error.status !== STALE_RESULT_STATUS) showNotice(`The picture cannot be shown: ${error.message}`);
}

function clearCanvas(context) {
  const [width, height] = [stageSize.width, stageSize.height].map((side) => Math.round(side * devicePixelRatio));
  const { canvas } = context;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  context.reset();
}

function drawLayer(context, path, rect, isSmooth = false) {
  context.imageSmoothingEnabled = isSmooth || !isZoomed() || rect.width < MIN_PIXELATED_SCALE * getBitmap(path).width;
  context.imageSmoothingQuality = isSmooth ? "low" : "medium";
  context.drawImage(getBitmap(path), rect.left, rect.top, rect.width, rect.height);
}

function getScaledLayer(context, path, rect) {
  const key = JSON.stringify([path, rect, stageSize]);
  if (scaledLayerKeys.get(context) !== key) {
    clearCanvas(context);
    drawLayer(context, path, rect);
  }
  scaledLayerKeys.set(context, key);
  return context.canvas;
}

// Draws a stroke that is not yet in the server's mask. Passes of decreasing width produce its feathered edge.
function drawStroke({ points, radius, removes }, rect) {
  const line = new Path2D();
  for (const [x, y] of [points[0], ...points]) line.lineTo(rect.left + x * rect.width, rect.top + y * rect.height);
  maskContext.lineCap = maskContext.lineJoin = "round";
  maskContext.globalCompositeOperation = removes ? "source-over" : "destination-out";
  for (let step = 0; step < FEATHER_STEPS; step++) {
    maskContext.lineWidth = 2 * radius * rect.width * (1 - (FEATHER_FRACTION * (step + 0.5)) / FEATHER_STEPS);
    maskContext.globalAlpha = 1 / (FEATHER_STEPS - step);
    maskContext.stroke(line);
  }
  maskContext.globalAlpha = 1;
}

function applyMask(layer, { mask, strokes = [] }, rect) {
  if (!mask && !strokes.length) return layer;
  clearCanvas(maskContext);
  if (mask) drawLayer(maskContext, mask, rect, true);
  else maskContext.fillRect(rect.left, rect.top, rect.width, rect.height);
  for (const stroke of strokes) drawStroke(stroke, rect);
  maskContext.globalCompositeOperation = "source-in";
  maskContext.drawImage(layer, 0, 0);
  return maskContext.canvas;
}

function drawPlan(requestedPlan) {
  const exactLayers = { topLayer: requestedPlan.exactLayer, mask: null, strength: 1 };
  const plan = getBitmap(requestedPlan.exactLayer) ? { ...requestedPlan, ...exactLayers } : requestedPlan;
  setImageSize(getBitmap(plan.baseLayer));
  const cssEntries = Object.entries(getImageRect());
  const rect = Object.fromEntries(cssEntries.map(([name, value]) => [name, value * devicePixelRatio]));
  const key = JSON.stringify([plan, rect, stageSize]);
  if (key === drawnKey) return;
  drawnKey = key;
  clearCanvas(screenContext);
  screenContext.drawImage(getScaledLayer(baseContext, plan.baseLayer, rect), 0, 0);
  screenContext.beginPath();
  const wipeLeft = Math.round((plan.wipeLeft ?? 0) * devicePixelRatio);
  screenContext.rect(wipeLeft, 0, screenContext.canvas.width, screenContext.canvas.height);
  screenContext.clip();
  if (plan.hasBlackBackground) screenContext.fillRect(rect.left, rect.top, rect.width, rect.height);
  screenContext.globalAlpha = plan.strength ?? 1;
  if (plan.topLayer) {
    const topLayer = getScaledLayer(topContext, plan.topLayer, rect);
    screenContext.drawImage(applyMask(topLayer, plan, rect), 0, 0);
  }
  screenContext.globalAlpha = 1;
  for (const path of plan.overlays ?? []) drawLayer(screenContext, path, rect, true);
  stage.dispatchEvent(new CustomEvent("drawn", { detail: plan }));
}
