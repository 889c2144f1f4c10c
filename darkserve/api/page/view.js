// What the page shows. All that comes from a server or a file goes in as text, never as markup.

import { byId, say, showText } from "./dom.js";
import { STATES } from "./messages.js";
import { link } from "./pointing.js";
import { placeTags } from "./tags.js";

const GOLDEN_TURN = 0.381966; // as in the server's drawing, so that a class has one colour everywhere
const colour = (classId) => `hsl(${(classId * GOLDEN_TURN) % 1}turn 100% 71%)`;
const percent = (fraction) => `${100 * fraction}%`;
const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;
const milliseconds = (time) => `${time.toFixed(time < 100 ? 1 : 0)} ms`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function showConnection({ state, hardware }) {
  say("server", STATES[state].badge + (state === "ready" ? ` · ${hardware}` : ""));
  byId("server").dataset.state = state;
}

export function showKeyForm(needed, refused) {
  const form = byId("key-form");
  say("key-hint", refused ? "That is not this server's key." : "This server asks for its key.");
  byId("key-hint").className = refused ? "notice" : "hint";
  byId("key").ariaInvalid = String(refused);
  if (form.hidden !== needed) return;
  if (form.contains(document.activeElement)) byId("pick").focus();
  form.hidden = !needed;
  if (needed) byId("key").focus();
}

function showOptions(select, options, chosenValue) {
  const texts = (list) => JSON.stringify([...list].map(({ text }) => text));
  if (texts(options) !== texts(select.options)) select.replaceChildren(...options); // which would close an open list
  if (select.value !== chosenValue) select.value = chosenValue;
}

export function showModels(models, chosenName) {
  const select = byId("model");
  const options = models.map(({ name, task, state }) => new Option(task ? name : `${name} (${state})`, name));
  if (chosenName !== null && !models.some(({ name }) => name === chosenName)) {
    options.push(new Option(`${chosenName} (not served)`, chosenName));
  }
  showOptions(select, options, chosenName);
  select.disabled = !options.length;
}

/** `chosen` is a name or "off". It stays in the list even if it can no longer follow. */
export function showSecondModels(first, models, chosen) {
  const followers = models.filter((model) => model !== first && model.task && !model.then);
  const names = new Set(["off", ...followers.map(({ name }) => name), chosen]);
  showOptions(byId("then"), [...names].map((name) => new Option(name === "off" ? "Nothing" : name, name)), chosen);
  byId("then-field").hidden = first?.task !== "detect" || names.size === 1;
}

export function showSettings(model, threshold) {
  const kind = { detect: "Detector", classify: "Classifier" }[model?.task];
  const facts = kind && [kind, `${model.input[2]}×${model.input[1]}`, counted(model.labels.length, "class", "classes")];
  say("model-facts", facts?.join(" · ") ?? model?.error ?? "");
  byId("threshold-field").hidden = model?.task !== "detect";
  if (model?.task !== "detect") return;
  byId("threshold").value = threshold;
  say("threshold-value", threshold.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 }));
}

/** `size` is the server's, once it has answered. With neither, the stage asks for a photo. */
export function showPicture(image, size = image && { width: image.naturalWidth, height: image.naturalHeight }) {
  byId("frame").hidden = !size;
  byId("invitation").hidden = Boolean(size);
  if (!size) return;
  byId("frame").style.setProperty("--aspect", size.width / size.height);
  byId("picture").replaceChildren(image ?? "This browser cannot show the photo, but the server has read it.");
}

function scored(tag, className, { label, confidence, class_id }) {
  const score = element("span", "score", `${Math.round(100 * confidence)}%`);
  const made = element(tag, className, element("span", "label", label), " ", score);
  made.style.setProperty("--colour", colour(class_id));
  made.style.setProperty("--score", percent(confidence));
  return made;
}

function boxElement({ box, class_id }, { width, height }) {
  const [left, top, right, bottom] = [box.x1 / width, box.y1 / height, box.x2 / width, box.y2 / height];
  const made = element("div", "box", element("div", "tags"));
  made.style.setProperty("--colour", colour(class_id));
  made.style.inset = [top, 1 - right, 1 - bottom, left].map(percent).join(" ");
  return made;
}

/** A row, and then its children in its colour. Of a classifier's, the best is shown, as one more label of the row's box. */
function withChildren(row) {
  const shown = (row.children ?? []).filter((child, rank) => child.box || rank === 0);
  return [row, ...shown.map((child) => ({ box: row.box, ...child, class_id: row.class_id, isChild: true }))];
}

function showRows(rows, size) {
  const boxes = new Map(); // an object with several labels has a row for each, and one box
  const items = rows.flatMap(withChildren).map((row) => {
    const item = scored("li", row.isChild ? "child" : "", row);
    if (row.path) item.title = row.path.join(" › ");
    if (!row.box) return item;
    const corners = JSON.stringify(row.box);
    const box = boxes.get(corners) ?? boxes.set(corners, boxElement(row, size)).get(corners);
    box.firstChild.append(scored("span", "tag", row));
    link(item, box);
    return item;
  });
  byId("results").replaceChildren(...items);
  byId("boxes").replaceChildren(...[...boxes.values()].reverse()); // the best on top
  placeTags(byId("boxes"));
}

new ResizeObserver(([{ target }]) => placeTags(target)).observe(byId("boxes"));

function summary({ classes, detections, truncated }) {
  if (classes) return "Likeliest classes";
  if (!detections.length) return "Nothing found at this threshold";
  const count = counted(detections.length, "detection", "detections");
  if (!truncated) return count;
  return detections.some(({ children }) => children) ? `${count}, and more left out` : `The best ${count}`;
}

export function showReply(reply, roundTrip) {
  const facts = {
    Device: reply.device,
    Precision: reply.precision,
    "Round trip": milliseconds(roundTrip),
    Decode: milliseconds(reply.timing_ms.decode),
    Queue: milliseconds(reply.timing_ms.queue),
    Inference: milliseconds(reply.timing_ms.infer),
  };
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  byId("facts").replaceChildren(...Object.entries(facts).map(pair));
  showRows(reply.detections ?? reply.classes, reply);
  say("summary", summary(reply));
  showText("warnings", reply.warnings?.join("\n"));
}

function save(file) {
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: file.name });
  anchor.click();
  URL.revokeObjectURL(anchor.href);
}

/** `unsavedFile` is one that the curl line names, but that is not on the user's disk. */
export function showExchange(curl, reply, unsavedFile) {
  say("curl", curl);
  byId("unsaved").hidden = !unsavedFile;
  say("unsaved-name", unsavedFile?.name ?? "");
  byId("save").onclick = () => save(unsavedFile);
  say("json", JSON.stringify(reply, null, 2));
  byId("exchange").hidden = false;
}

export function clearReply(words = "No results yet") {
  showRows([]);
  say("summary", words);
  showText("warnings");
  byId("facts").replaceChildren();
  byId("exchange").hidden = true;
}
