// Singles out one box and shows its labels, even those with no room: by mouse, keyboard or touch.

import { byId } from "./dom.js";

const boxOfRow = new WeakMap();
let hovered = null; // a row

function update() {
  const box = boxOfRow.get(hovered) ?? boxOfRow.get(document.activeElement);
  for (const other of byId("boxes").querySelectorAll(".pointed")) other.classList.remove("pointed");
  box?.classList.add("pointed");
}

function hover(row) {
  hovered = row;
  update();
}

/** Makes a row of the results point at its box. */
export function link(row, box) {
  boxOfRow.set(row, box);
  row.tabIndex = 0;
  row.onpointerenter = () => hover(row);
  row.onpointerleave = () => hover(null);
  row.onfocus = () => hover(null);
  row.onblur = update;
  row.onclick = () => {
    row.focus();
    byId("frame").scrollIntoView({ block: "nearest" }); // on a phone, the list is below the photo
  };
}

/** A tap on the photo chooses the smallest box there, since a larger one may lie over it. */
byId("boxes").onclick = ({ clientX, clientY }) => {
  const area = (box) => box.offsetWidth * box.offsetHeight;
  const under = document.elementsFromPoint(clientX, clientY).filter((element) => element.matches(".box"));
  const [smallest] = under.sort((a, b) => area(a) - area(b));
  const row = [...byId("results").children].find((each) => smallest && boxOfRow.get(each) === smallest);
  if (row) row.focus({ preventScroll: true });
  else document.activeElement.blur();
};
