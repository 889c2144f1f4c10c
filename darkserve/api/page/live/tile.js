// One source on the page. Its pictures are fetched one by one, and only while it is in view: a browser opens
// six connections to a host at most, and an <img> of MJPEG would hold one and could not send the key.

import { getBlob } from "../client.js";
import { byId, imageOf, showText } from "../dom.js";
import * as enlarged from "./enlarged.js";
import { forget, inView, observer, showPicture } from "./screen.js";
import { countLines, duration } from "./wording.js";

const MOST_FPS = 30;
const MOST_PAGE_FPS = 120; // of all the tiles together
const IDLE_MS = 250;
const TIMEOUT_MS = 10000;
const STALE_SECONDS = 3;
const WIDTH_STEP = 80; // so that viewers with like screens share an encoding
const STATE_NAMES = { connecting: "Connecting", live: "Live", ended: "Ended", unknown: "Unknown" };

export class Tile {
  element = byId("tile").content.firstElementChild.cloneNode(true);
  #screen = this.element.querySelector(".screen");
  #stream = null;
  #removed = false;
  #shown = ""; // which frame, and how wide
  #newestAt = null; // when the source's last frame came, by Date.now, which counts the time that a laptop sleeps
  #shownAt = null; // the same, for the picture that is shown

  constructor() {
    this.#screen.onclick = () => enlarged.open(this, this.#name, this.#screen, Boolean(this.#stream.name));
    observer.observe(this.element);
    setTimeout(() => this.#play());
  }

  get #name() {
    return this.#stream.name ?? this.#stream.source;
  }

  update(stream) {
    this.#stream = stream;
    const { name, source, model, fps, frames, dropped, decoder, age, counts } = stream;
    const totals = `${frames.toLocaleString("en")} run · ${dropped.toLocaleString("en")} dropped`;
    this.#newestAt = age === null ? null : Date.now() - 1000 * age;
    this.#screen.ariaLabel = `Enlarge ${this.#name}`;
    this.#say("h2", this.#name);
    this.#say(".source", name ? `${source} · ${model}` : "");
    this.#say(".rate", `${fps.toFixed(1)} fps · ${totals} · ${decoder.toUpperCase()} decoding`);
    this.#say(".counts", countLines(counts).join("\n"));
    this.#showState();
  }

  showUnknown() {
    this.#stream = { ...this.#stream, state: "unknown", error: null };
    this.#say(".rate", "");
    this.#showState();
  }

  remove() {
    this.#removed = true;
    if (enlarged.shows(this)) enlarged.close();
    forget(this.element);
    this.element.remove();
  }

  #say(selector, text) {
    const part = this.element.querySelector(selector);
    if (part.textContent !== text) part.textContent = text;
    part.hidden = !text;
  }

  #showState() {
    const { state, error } = this.#stream;
    this.element.dataset.state = state;
    this.#say(".state", STATE_NAMES[state]);
    this.#say(".notice", error ?? "");
  }

  #showAge() {
    const takenAt = this.#shownAt ?? this.#newestAt;
    const seconds = (Date.now() - takenAt) / 1000;
    const isStale = takenAt !== null && (this.#stream.state !== "live" || seconds > STALE_SECONDS);
    const text = this.#shownAt ? `This picture is ${duration(seconds)} old` : `Last frame ${duration(seconds)} ago`;
    this.#say(".age", isStale ? text : "");
    if (enlarged.shows(this)) showText("large-age", isStale ? text : "");
  }

  async #play() {
    const ageTimer = setInterval(() => this.#showAge(), IDLE_MS); // also while a request hangs
    while (!this.#removed) {
      const started = performance.now();
      const shown = await this.#showNewest(); // the list's poll reports what is wrong
      const playing = enlarged.shows(this) ? 1 : inView.size;
      const fps = Math.min(MOST_FPS, MOST_PAGE_FPS / playing, Math.max(1, 1.5 * this.#stream.fps));
      await new Promise((done) => setTimeout(done, shown ? started + 1000 / fps - performance.now() : IDLE_MS));
    }
    clearInterval(ageTimer);
  }

  /** Where its pictures go now; null if nobody would see them. */
  #visibleScreen() {
    if (document.hidden) return null;
    if (enlarged.isOpen()) return enlarged.shows(this) ? enlarged.screen : null;
    return inView.has(this.element) ? this.#screen : null;
  }

  async #showNewest() {
    const { id, name, state, frames } = this.#stream;
    const screen = this.#visibleScreen();
    if (!screen || this.#newestAt === null || state === "unknown") return false;
    const width = shownWidth(screen);
    const wanted = `${frames} ${width} ${screen.id}`;
    if (state !== "live" && wanted === this.#shown) return false;
    const takenAt = this.#newestAt;
    const route = `streams/${encodeURIComponent(name ?? id)}.jpg?width=${width}`;
    const blob = await getBlob(route, AbortSignal.timeout(TIMEOUT_MS)).catch(({ code }) => {
      if (code === "not_ready") this.#shown = wanted; // a camera that is down has no picture to ask for again
    });
    const image = blob && (await imageOf(blob));
    if (!image || screen !== this.#visibleScreen()) return false;
    showPicture(screen, image, this.#name);
    this.#shown = wanted;
    this.#shownAt = takenAt;
    return true;
  }
}

/** As the picture is shown, since the server sizes the labels for that. */
function shownWidth({ clientWidth, clientHeight, firstElementChild: last }) {
  const shown = Math.min(clientWidth, (clientHeight * last.naturalWidth) / last.naturalHeight || Infinity);
  return WIDTH_STEP * Math.ceil((shown * Math.min(devicePixelRatio, 1.5)) / WIDTH_STEP);
}
