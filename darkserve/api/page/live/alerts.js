// The list of recent alerts, newest first, and the faults of their receivers.

import { getBlob, getJson } from "../client.js";
import { byId, imageOf, showText } from "../dom.js";
import * as enlarged from "./enlarged.js";
import { showPicture, showWords } from "./screen.js";
import { alertDetail, alertText, receiverFault } from "./wording.js";

const MOST_SHOWN = 50;
const TIMEOUT_MS = 10000;

const list = byId("alert-list");
let lastId = 0;
let loading = Promise.resolve(); // one snapshot at a time, which leaves the connections to the cameras

const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    loading = loading.then(() => target.isConnected && loadSnapshot(target));
  }
});

export async function updateAlerts(signal) {
  const { alerts } = await getJson(`alerts?after=${lastId}`, signal);
  lastId = alerts.at(-1)?.id ?? lastId;
  for (const alert of alerts.slice(-MOST_SHOWN)) list.prepend(itemOf(alert));
  while (list.children.length > MOST_SHOWN) {
    observer.unobserve(list.lastElementChild.querySelector(".screen"));
    list.lastElementChild.remove();
  }
  byId("no-alerts").hidden = list.children.length > 0;
}

export function showReceivers(receivers) {
  showText("receivers", receivers.map(receiverFault).filter(Boolean).join("\n"));
}

function itemOf(alert) {
  const item = byId("alert").content.firstElementChild.cloneNode(true);
  const moment = new Date(1000 * alert.timestamp);
  const title = `${alert.camera}: ${alertText(alert)}`;
  item.dataset.type = alert.type;
  item.querySelector(".what").textContent = title;
  item.querySelector(".detail").textContent = alertDetail(alert);
  Object.assign(item.querySelector("time"), { dateTime: moment.toISOString(), textContent: moment.toLocaleString() });
  if (alert.snapshot) {
    const screen = item.querySelector(".screen");
    screen.hidden = false;
    screen.dataset.id = alert.id;
    screen.ariaLabel = `Enlarge the snapshot of ${title}`;
    screen.onclick = () => enlarged.open(item, `${title}, ${moment.toLocaleString()}`, screen, false);
    observer.observe(screen);
  }
  return item;
}

async function loadSnapshot(screen) {
  const blob = await getBlob(`alerts/${screen.dataset.id}.jpg`, AbortSignal.timeout(TIMEOUT_MS)).catch(() => null);
  const image = blob && (await imageOf(blob));
  if (!image) showWords(screen, "No snapshot");
  else showPicture(enlarged.shows(screen.parentElement) ? enlarged.screen : screen, image, "Snapshot");
}
