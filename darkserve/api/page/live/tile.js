// One source on the page. Its pictures are fetched one by one, and only while it is on the screen: a browser opens
// six connections to a host at most, and an <img> of MJPEG would hold one and could not send the key.

import { getBlob } from "../client.js";
import { byId, imageOf } from "../dom.js";

const MOST_FPS = 30;
const MOST_PAGE_FPS = 120; // of all the tiles together
const IDLE_MS = 250;
const TIMEOUT_MS = 10000;
const WIDTH_STEP = 80; // so that viewers with like screens share an encoding
const STATE_NAMES = { connecting: "Connecting", live: "Live", ended: "Ended", unknown: "Unknown" };

const onScreen = new Set();
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) onScreen[isIntersecting ? "add" : "delete"](target);
});

export class Tile {
  #element = byId("tile").content.firstElementChild.cloneNode(true);
  #screen = this.#element.querySelector(".screen");
  #shown = ""; // which frame, and how wide

  constructor(stream, parent) {
    this.stream = stream;
    this.#screen.onclick = () => {
      this.#screen.ariaPressed = String(this.#screen.ariaPressed !== "true");
      this.#element.scrollIntoView({ block: "nearest" });
    };
    parent.append(this.#element);
    observer.observe(this.#element);
    this.#play();
  }

  update(stream) {
    const { source, state, fps, frames, dropped, decoder, error } = (this.stream = stream);
    const counts = `${frames.toLocaleString("en")} run · ${dropped.toLocaleString("en")} dropped`;
    this.#element.dataset.state = state;
    this.#say("h2", source);
    this.#say(".state", STATE_NAMES[state]);
    this.#say(".rate", `${fps.toFixed(1)} fps · ${counts} · ${decoder.toUpperCase()} decoding`);
    this.#say(".notice", error ?? "");
  }

  remove() {
    observer.unobserve(this.#element);
    onScreen.delete(this.#element);
    this.#element.remove();
  }

  #say(selector, text) {
    const part = this.#element.querySelector(selector);
    if (part.textContent !== text) part.textContent = text;
    part.hidden = !text;
  }

  async #play() {
    while (this.#element.isConnected) {
      const started = performance.now();
      const shown = await this.#showNewest().catch(() => false); // the list's poll reports what is wrong
      const fps = Math.min(MOST_FPS, MOST_PAGE_FPS / onScreen.size, Math.max(1, 1.5 * this.stream.fps));
      await new Promise((done) => setTimeout(done, shown ? started + 1000 / fps - performance.now() : IDLE_MS));
    }
  }

  /** As the picture is shown, since the server sizes the labels for that. */
  #width() {
    const { clientWidth, clientHeight, firstChild: last } = this.#screen;
    const shown = Math.min(clientWidth, (clientHeight * last.naturalWidth) / last.naturalHeight || Infinity);
    return WIDTH_STEP * Math.ceil((shown * Math.min(devicePixelRatio, 1.5)) / WIDTH_STEP);
  }

  async #showNewest() {
    const { id, source, state, frames } = this.stream;
    if (document.hidden || !onScreen.has(this.#element) || !frames || state === "unknown") return false;
    const width = this.#width();
    const wanted = `${frames} ${width}`;
    if (state !== "live" && wanted === this.#shown) return false;
    const image = await imageOf(await getBlob(`streams/${id}.jpg?width=${width}`, AbortSignal.timeout(TIMEOUT_MS)));
    if (!image) return false;
    image.alt = source;
    this.#screen.replaceChildren(image);
    this.#shown = wanted;
    return true;
  }
}
