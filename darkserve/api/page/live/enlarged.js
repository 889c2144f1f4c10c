// The dialog that shows one picture large: a camera's, or an alert's snapshot.

import { byId, showText } from "../dom.js";
import * as editor from "./editor.js";
import { showPicture, showWords } from "./screen.js";

const dialog = byId("enlarged");
export const screen = byId("large");

let owner = null;
let smallScreen = null;

export const isOpen = () => dialog.open;
export const shows = (candidate) => dialog.open && owner === candidate;

/** It borrows the picture of `small`, so that it needs no request, and gives its last one back. */
export function open(newOwner, title, small, canDraw) {
  owner = newOwner;
  smallScreen = small;
  showText("enlarged-title", title);
  showText("large-age", "");
  byId("editor").hidden = !canDraw;
  editor.reset();
  movePicture(small, screen);
  dialog.showModal();
  const viewport = byId("viewport");
  viewport.scrollLeft = (viewport.scrollWidth - viewport.clientWidth) / 2;
}

export function close() {
  dialog.close();
  movePicture(screen, smallScreen);
}

function movePicture(from, to) {
  const image = from.querySelector("img");
  if (!image) return;
  showWords(from, "No picture yet");
  showPicture(to, image, image.alt);
}

dialog.onclose = () => dialog.open || close(); // as after Escape
byId("close").onclick = close;
screen.onclick = (event) => {
  if (!editor.isDrawing()) close();
  else if (screen.querySelector("img")) editor.addPoint(event, screen.getBoundingClientRect());
};
