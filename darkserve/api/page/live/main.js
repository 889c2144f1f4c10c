// The list of sources, which polling keeps true, and the key.

import { getJson, hasKey, useKey } from "../client.js";
import { byId, showText } from "../dom.js";
import { STATES } from "../messages.js";
import { Tile } from "./tile.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const GONE = "The run has ended, or cannot be reached. This page keeps trying.";

let tiles = [];
let timer;

function showStreams(streams) {
  const sources = (list) => JSON.stringify(list.map(({ source }) => source));
  if (sources(streams) !== sources(tiles.map(({ stream }) => stream))) {
    for (const tile of tiles) tile.remove();
    tiles = streams.map((stream) => new Tile(stream, byId("streams")));
  }
  for (const stream of streams) tiles[stream.id].update(stream);
}

async function poll() {
  let [state, badge] = ["ready", ""];
  try {
    const { streams } = await getJson("streams", AbortSignal.timeout(TIMEOUT_MS));
    showStreams(streams);
    badge = `${streams.filter((stream) => stream.state === "live").length} of ${streams.length} live`;
  } catch ({ code }) {
    state = code === "unauthorized" ? code : "unreachable";
    for (const tile of tiles) tile.update({ ...tile.stream, state: "unknown", fps: 0, error: null });
  }
  showText("server", badge || STATES[state].badge);
  byId("server").dataset.state = state;
  showText("notice", state === "unreachable" ? GONE : "");
  showText("key-hint", hasKey() ? "That is not this view's key." : "This view asks for its key.");
  byId("key-form").hidden = state !== "unauthorized";
  clearTimeout(timer);
  if (state === "unauthorized") byId("key").select();
  else timer = setTimeout(poll, POLL_MS);
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  poll();
};

poll();
