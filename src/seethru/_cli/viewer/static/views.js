// The views tool: selects one view of a light field, with a map on which the views lie as the cameras did.

import { getById } from "./dom.js";
import { render, state } from "./state.js";

const [row, column, map] = ["row", "column", "view-map"].map(getById);
let renderedRunId = null;

// Converts between a view's index and its cell's index on the map, in either direction.
const convertIndex = ({ grid: [rows, columns], is_reversed }, index) =>
  is_reversed ? rows * columns - 1 - index : index;

function positionMarker(id, cellIndex, columns) {
  getById(id).style.gridArea = `${Math.floor(cellIndex / columns) + 1} / ${(cellIndex % columns) + 1}`;
}

function initializeControls(lightField) {
  const [rows, columns] = lightField.grid;
  const referenceCell = convertIndex(lightField, lightField.reference);
  Object.assign(row, { max: rows - 1, value: Math.floor(referenceCell / columns) });
  Object.assign(column, { max: columns - 1, value: referenceCell % columns });
  row.labels[0].hidden = rows === 1;
  column.labels[0].hidden = columns === 1;
  column.previousSibling.data = lightField.is_grid ? "Left" : "First";
  column.nextSibling.data = lightField.is_grid ? "Right" : "Last";
  map.style.setProperty("--rows", rows);
  map.style.setProperty("--columns", columns);
  positionMarker("view-reference", referenceCell, columns);
}

export const views = {
  buildPlan({ light_field }) {
    if (renderedRunId !== state.run_id) initializeControls(light_field);
    renderedRunId = state.run_id;
    const [rows, columns] = light_field.grid;
    const cellIndex = row.valueAsNumber * columns + column.valueAsNumber;
    const columnText = `${column.valueAsNumber + 1} of ${columns}`;
    const rowText = `${row.valueAsNumber + 1} of ${rows}`;
    getById("view-value").value = rows > 1 ? `Row ${rowText}, column ${columnText}` : `View ${columnText}`;
    positionMarker("view-selected", cellIndex, columns);
    return { image: { kind: "view", view_index: convertIndex(light_field, cellIndex) } };
  },
};

map.onpointerdown = map.onpointermove = (event) => {
  if (!event.buttons) return;
  const { left, top, width, height } = map.getBoundingClientRect();
  const [rows, columns] = state.result.light_field.grid;
  map.setPointerCapture(event.pointerId);
  column.value = Math.floor(((event.clientX - left) / width) * columns);
  row.value = Math.floor(((event.clientY - top) / height) * rows);
  render();
};
row.oninput = column.oninput = render;
