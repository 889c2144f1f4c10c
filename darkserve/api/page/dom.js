// What this page and the live view share.

export const byId = (id) => document.getElementById(id);

// A screen reader repeats a live region whenever it is written, even with the same words.
export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function showText(id, text = "") {
  say(id, text);
  byId(id).hidden = !text;
}

/** A blob as an image that is ready to show; null if the browser does not know its format. */
export async function imageOf(blob) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob), alt: "The photo", draggable: false });
  const shows = await image.decode().then(() => true, () => false);
  URL.revokeObjectURL(image.src);
  return shows ? image : null;
}

/** Each button with `data-copies` copies the text of the element that it names. */
export function enableCopyButtons() {
  for (const button of document.querySelectorAll("[data-copies]")) {
    button.onclick = () => {
      getSelection().selectAllChildren(byId(button.dataset.copies));
      // Not navigator.clipboard, which a page served over plain HTTP on a local network does not have.
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    };
  }
}
