// What is in view, and putting a picture into an element of the class `screen`.

export const inView = new Set();
export const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
});

export function forget(element) {
  observer.unobserve(element);
  inView.delete(element);
}

/** In place of the last picture, or of the words that stood for it. */
export function showPicture(screen, image, name) {
  image.alt = name;
  screen.firstElementChild.replaceWith(image);
  screen.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
}

export function showWords(screen, text) {
  const words = Object.assign(document.createElement("span"), { className: "hint", textContent: text });
  screen.firstElementChild.replaceWith(words);
}
