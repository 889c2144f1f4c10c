// Polls the server, which keeps the tiles and the alerts true, and asks for the key.

import { getJson, hasKey, useKey } from "../client.js";
import { byId, enableCopyButtons, showText } from "../dom.js";
import { STATES } from "../messages.js";
import { showReceivers, updateAlerts } from "./alerts.js";
import { Tile } from "./tile.js";

const POLL_MS = 1000;
const KEY_RETRY_MS = 10000; // each refusal is logged
const TIMEOUT_MS = 5000;
const GONE = "The run has ended, or cannot be reached. This page keeps trying.";

const tiles = new Map();
let state = "connecting";
let refusedAt = -Infinity;
let timer;
let latest = Promise.resolve();

/** A tile stays, with its picture, while other cameras come and go. */
function showStreams(streams) {
  const byKey = new Map(streams.map((stream) => [stream.name ?? `${stream.id} ${stream.source}`, stream]));
  for (const [key, tile] of tiles) {
    if (byKey.has(key)) continue;
    tile.remove();
    tiles.delete(key);
  }
  const grid = byId("streams");
  [...byKey].forEach(([key, stream], place) => {
    if (!tiles.has(key)) tiles.set(key, new Tile());
    const tile = tiles.get(key);
    tile.update(stream);
    if (grid.children[place] !== tile.element) grid.insertBefore(tile.element, grid.children[place] ?? null);
  });
}

function showReply({ streams, file_error: fileError, receivers }) {
  showStreams(streams);
  const count = (wanted) => streams.filter((stream) => stream.state === wanted).length;
  const health = count("live") === 0 ? "down" : count("connecting") ? "partly" : "ready";
  showState("ready", `${count("live")} of ${streams.length} live`, health);
  showText("file-error", fileError ? `The cameras file has a fault, so nothing was changed. ${fileError}` : "");
  byId("no-cameras").hidden = streams.length > 0;
  byId("alerts").hidden = !receivers;
  showReceivers(receivers ?? []);
}

function showFailure(code) {
  const failure = code in STATES ? code : "unreachable";
  showState(failure, STATES[failure].badge, failure);
  for (const tile of tiles.values()) tile.showUnknown();
}

function showState(newState, badge, health) {
  const startsAsking = newState === "unauthorized" && state !== newState;
  state = newState;
  showText("server", badge);
  byId("server").dataset.state = health;
  showText("notice", state === "unreachable" ? GONE : STATES[state].notice);
  showText("key-hint", hasKey() ? "That is not this view's key." : "This view asks for its key.");
  byId("key-form").hidden = state !== "unauthorized";
  if (startsAsking) byId("key").select();
}

async function check(tryKey) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  try {
    if (state === "unauthorized" && !tryKey && performance.now() < refusedAt + KEY_RETRY_MS) {
      await getJson("healthz", signal);
      return;
    }
    const reply = await getJson("streams", signal);
    showReply(reply);
    if (reply.receivers) await updateAlerts(signal).catch(() => {}); // the next poll tries again
  } catch ({ code }) {
    refusedAt = performance.now();
    showFailure(code);
  }
}

/** Checks now, or right after the check that is under way. */
function poll(tryKey = false) {
  latest = latest.then(async () => {
    await check(tryKey);
    clearTimeout(timer);
    timer = setTimeout(poll, POLL_MS);
  });
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  byId("key").select();
  poll(true);
};

enableCopyButtons();
poll();
