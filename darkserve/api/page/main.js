// The page's state, and what each control does to it.

import { openCamera } from "./camera.js";
import * as client from "./client.js";
import { checkConnection, connection, watchConnection } from "./connection.js";
import { byId, enableCopyButtons, imageOf, showText } from "./dom.js";
import * as messages from "./messages.js";
import * as view from "./view.js";

const RETRY_MS = 1000;
const SETTLE_MS = 200; // a slider that is still moving uploads nothing
const PASSING_CODES = ["unreachable", "not_ready", "overloaded", "unauthorized", "unknown_model", "wrong_task"];
const MOST_BREAKS = 5;

// `checked` once the image is known to lie as the server sees it; `unsaved` if the user has no such file.
let photo = null; // { file, image, checked, unsaved }
let camera = null;
let pickedName = null; // of the model that the user picked. It outlasts any gap in the server's list.
let sliderMoved = -Infinity;
const thresholds = new Map(); // by model, once its slider has been moved; until then the model's own holds
const secondModels = new Map(); // likewise: a name, or "off"
let modelInUse; // all that the results depend on, of the chosen model
let sourceError = ""; // it stands until the next photo or camera is tried
let requestError = "";
let breaks = 0; // requests in a row that were lost, though the server could be reached
let outdated = false;
let inFlight = null; // the request's AbortController
let retry;

/** The picked model. Another stands in for it only on a server that is ready without it. */
function chosenModel() {
  const { models, state } = connection;
  const picked = models.find(({ name }) => name === pickedName);
  if (picked || (pickedName !== null && state !== "ready")) return picked;
  return models.find((model) => model.default) ?? models.find((model) => model.state !== "failed") ?? models[0];
}

const ownSecond = (model) => model?.then ?? "off";
const chosenSecond = (model) => secondModels.get(model?.name) ?? ownSecond(model);

const isConnected = () => ["ready", "not_ready"].includes(connection.state);
// Until a model has loaded, nobody knows which route takes it. A request to one that has failed gets the reason.
const isLoading = (model) => model?.state === "loading";
const canSend = () => isConnected() && Boolean(chosenModel()) && !isLoading(chosenModel());

function showNotice() {
  const loading = isConnected() && isLoading(chosenModel()) ? messages.MODEL_LOADING : "";
  showText("notice", messages.STATES[connection.state].notice || sourceError || loading || requestError);
}

/** After each check of the connection, and each change of a control. */
function refresh() {
  view.showConnection(connection);
  view.showKeyForm(connection.state === "unauthorized", client.hasKey());
  const model = chosenModel();
  view.showModels(connection.models, model?.name ?? pickedName);
  showText("model-stand-in", pickedName !== null && model && model.name !== pickedName ? messages.gone(pickedName) : "");
  const threshold = thresholds.get(model?.name) ?? model?.threshold;
  view.showSettings(model, threshold);
  const secondName = chosenSecond(model);
  view.showSecondModels(model, connection.models, secondName);
  showNotice();
  const second = connection.models.find(({ name }) => name === secondName);
  const versions = [model, second].map((each) => [each?.name, each?.model_version, each?.labels, each?.error]);
  const current = JSON.stringify([versions, secondName, threshold]);
  if (current !== modelInUse) {
    outdated = true;
    if (!camera) inFlight?.abort(); // a camera's next frame comes soon enough
    if (photo && isLoading(model)) view.clearReply("Waiting for the model…");
  }
  modelInUse = current;
  if (connection.failures > 1) inFlight?.abort(); // one failure may come of a slow upload
  send();
}

function resend() {
  outdated = true;
  send();
}

/** Brings the results up to date. One request is out at a time, and the latest wish goes next. */
async function send() {
  document.body.ariaBusy = String(Boolean(photo && !camera && (outdated || inFlight)));
  if (inFlight || !outdated || !(photo || camera) || !canSend()) return;
  clearTimeout(retry);
  inFlight = new AbortController();
  outdated = false;
  try {
    await (camera ? takeFrame() : untilSliderSettles());
    if (photo && canSend()) await analyse(photo, chosenModel(), inFlight.signal);
    else outdated = Boolean(photo);
    requestError = "";
    breaks = 0;
    outdated ||= Boolean(camera);
  } catch (error) {
    if (!outdated) await report(error);
  }
  inFlight = null;
  showNotice();
  send();
}

async function untilSliderSettles() {
  const wait = sliderMoved + SETTLE_MS - performance.now();
  if (wait > 0) await new Promise((done) => setTimeout(done, wait));
}

async function report(error) {
  const passing = PASSING_CODES.includes(error.code);
  if (passing) await checkConnection();
  if (outdated) return;
  view.clearReply();
  breaks = error.code === "unreachable" && canSend() ? breaks + 1 : 0;
  sourceError = "";
  requestError = messages.explain(error, photo?.file);
  if (passing && !canSend()) {
    requestError = "";
    outdated = true; // it goes again as soon as the connection is back
  } else if (passing && breaks < MOST_BREAKS && chosenModel().state !== "failed") {
    retry = setTimeout(resend, RETRY_MS);
  } else {
    if (passing) requestError = breaks ? messages.CONNECTION_BREAKS : error.message;
    closeCamera();
    if (error.reply) showExchange(error.request, error.reply, photo);
  }
}

function requestFor(file, model) {
  const { name, task } = model;
  if (task === "classify") return { route: "classify", options: { model: name }, file };
  const moved = thresholds.has(name) && { threshold: thresholds.get(name) };
  const second = chosenSecond(model) !== ownSecond(model) && { then: chosenSecond(model) };
  return { route: "detect", options: { model: name, ...moved, ...second }, file };
}

async function analyse(subject, model, signal) {
  const request = requestFor(subject.file, model);
  const started = performance.now();
  const reply = await client.post(request, signal).catch((error) => {
    throw Object.assign(error, { request });
  });
  const roundTrip = performance.now() - started;
  if (!subject.checked) await checkImage(subject, reply, model, signal);
  const image = await subject.image;
  if (subject !== photo) return;
  view.showPicture(image, reply);
  view.showReply(reply, roundTrip);
  showExchange(request, reply, subject);
}

function showExchange(request, reply, { file, unsaved }) {
  view.showExchange(client.curlLine(request), reply, unsaved ? file : null);
}

// Browsers show few formats, and agree on EXIF orientation only in JPEGs. For the rest the server gives the picture.
async function checkImage(subject, { width, height }, model, signal) {
  const image = await subject.image;
  const [first, second] = new Uint8Array(await subject.file.slice(0, 2).arrayBuffer());
  const fits = image?.naturalWidth === width && image?.naturalHeight === height;
  const detector = [model, ...connection.models].find(({ task }) => task === "detect");
  if (detector && !(fits && first === 0xff && second === 0xd8)) {
    const decoded = client.decodedByServer(subject.file, detector, signal);
    const shown = await decoded.then(imageOf, () => (fits ? image : null));
    signal.throwIfAborted(); // the next request checks again
    subject.image = shown;
  } else if (!fits) {
    subject.image = null;
  }
  subject.checked = true;
}

function choose(file, { caption, unsaved } = {}) {
  if (!file) return;
  closeCamera();
  sourceError = "";
  requestError = "";
  breaks = 0;
  const chosen = { file, image: imageOf(file), unsaved };
  photo = chosen;
  byId("file-name").textContent = file.name;
  showText("caption", caption);
  view.clearReply("Looking…");
  chosen.image.then((image) => chosen === photo && view.showPicture(image));
  showNotice();
  inFlight?.abort();
  resend();
}

function complain(message) {
  sourceError = message;
  showNotice();
}

async function takeFrame() {
  const file = await camera.frame();
  if (camera) photo = { file, image: imageOf(file), checked: true, unsaved: true };
}

function showCamera() {
  byId("camera").textContent = camera ? "Stop camera" : "Camera";
  byId("summary").ariaLive = camera ? "off" : "polite";
}

function closeCamera() {
  camera?.close();
  camera = null;
  showCamera();
}

async function toggleCamera() {
  if (camera) return closeCamera();
  if (!navigator.mediaDevices) {
    // A phone can still take one photo. A computer would only open a file dialog.
    if (matchMedia("(pointer: coarse)").matches) byId("snapshot").click();
    return complain(messages.NO_LIVE_CAMERA);
  }
  const opened = await openCamera(closeCamera);
  closeCamera(); // of a second click while this one waited
  camera = opened;
  sourceError = "";
  byId("file-name").textContent = "";
  showText("caption");
  showCamera();
  resend();
}

async function chooseSample() {
  try {
    choose(await client.sample(), { caption: messages.SAMPLE_CAPTION });
  } catch (error) {
    await checkConnection();
    if (connection.state !== "unreachable") complain(`The sample could not be fetched. ${error.message}`);
  }
}

byId("pick").onclick = () => byId("file").click();
byId("sample").onclick = chooseSample;
byId("camera").onclick = () => toggleCamera().catch(({ message }) => complain(message));
byId("model").onchange = ({ target }) => {
  pickedName = target.value;
  refresh();
};
byId("then").onchange = ({ target }) => {
  secondModels.set(chosenModel().name, target.value);
  refresh();
};
byId("threshold").oninput = ({ target }) => {
  thresholds.set(chosenModel().name, target.valueAsNumber);
  sliderMoved = performance.now();
  refresh();
};
byId("file").onchange = byId("snapshot").onchange = ({ target }) => {
  choose(target.files[0], { unsaved: target.id === "snapshot" });
  target.value = ""; // so that the same file can be chosen again
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  client.useKey(byId("key").value);
  byId("key").select();
  checkConnection({ tryKey: true });
};

document.onpaste = ({ clipboardData }) => choose(clipboardData.files[0], { unsaved: true });
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const [file] = event.dataTransfer.files;
  if (file) choose(file);
  else complain(messages.NOT_A_FILE);
};

enableCopyButtons();
watchConnection(refresh);
