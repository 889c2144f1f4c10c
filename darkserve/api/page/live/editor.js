// Clicks on the enlarged picture become a zone or a line, as TOML for the cameras file.

import { byId, say } from "../dom.js";

const SNAP_PIXELS = 12; // a click this near the picture's border means the border
const MOST_CORNERS = 100;
const KINDS = {
  zone: { table: "zones", least: 3, hint: "Click the zone's corners in order, at least three. An object counts where it stands." },
  line: { table: "lines", least: 2, hint: "Click the two ends of the line, on the ground that objects cross." },
};

let kind = null;
let points = [];

export const isDrawing = () => kind !== null;

export function reset(newKind = null) {
  kind = newKind;
  points = [];
  byId("shape-name").placeholder = kind ?? "";
  show();
}

export function addPoint({ clientX, clientY }, { left, top, width, height }) {
  const point = [fraction(clientX - left, width), fraction(clientY - top, height)];
  if (String(point) === String(points.at(-1)) || points.length === MOST_CORNERS) return;
  if (kind === "line" && points.length === 2) points = [];
  points.push(point);
  show();
}

function fraction(pixels, length) {
  if (pixels < SNAP_PIXELS) return 0;
  if (pixels > length - SNAP_PIXELS) return 1;
  return Number((pixels / length).toFixed(3));
}

function toml() {
  const name = byId("shape-name").value.trim() || kind;
  const key = /^[\w-]+$/.test(name) ? name : JSON.stringify(name);
  return `${KINDS[kind].table}.${key} = [${points.map((point) => `[${point.join(", ")}]`).join(", ")}]`;
}

function show() {
  const isComplete = isDrawing() && points.length >= KINDS[kind].least;
  for (const each in KINDS) byId(`draw-${each}`).ariaPressed = String(kind === each);
  byId("enlarged").classList.toggle("drawing", isDrawing());
  byId("drawing").hidden = !isDrawing();
  byId("undo").disabled = points.length === 0;
  byId("drawing").querySelector("[data-copies]").disabled = !isComplete;
  say("toml", isComplete ? toml() : "");
  say("drawing-hint", isComplete ? pastingHint() : (KINDS[kind]?.hint ?? ""));
  showShape();
}

function pastingHint() {
  const { table } = KINDS[kind];
  return `Paste this under the camera's heading in the cameras file. If it has ${table} = {…}, put it within the braces, without “${table}.”`;
}

function showShape() {
  byId("outline").setAttribute("points", points.join(" "));
  byId("corners").replaceChildren(...points.map(corner));
  const isLine = kind === "line" && points.length === 2;
  byId("in-side").style.display = isLine ? "" : "none";
  if (isLine) markInSide(...points);
}

function corner([x, y]) {
  const circle = document.createElementNS(byId("shape").namespaceURI, "circle");
  circle.setAttribute("cx", `${100 * x}%`);
  circle.setAttribute("cy", `${100 * y}%`);
  circle.setAttribute("r", 5);
  return circle;
}

/** For a line that is drawn from top to bottom, that is the right side. */
function markInSide([x1, y1], [x2, y2]) {
  const { clientWidth, clientHeight } = byId("large");
  const angle = Math.atan2((y2 - y1) * clientHeight, (x2 - x1) * clientWidth);
  const mark = byId("in-side");
  mark.setAttribute("x", `${50 * (x1 + x2)}%`);
  mark.setAttribute("y", `${50 * (y1 + y2)}%`);
  mark.setAttribute("dx", 20 * Math.sin(angle));
  mark.setAttribute("dy", -20 * Math.cos(angle));
}

for (const each in KINDS) byId(`draw-${each}`).onclick = () => reset(kind === each ? null : each);
byId("shape-name").oninput = show;
byId("undo").onclick = () => {
  points.pop();
  show();
};
