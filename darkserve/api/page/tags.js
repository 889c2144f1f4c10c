// Puts each box's labels where they cover no other label, and little of the box itself.

const BORDER = 3; // of a box, as in style.css
const ROUNDING = 0.1;
const MOST_COVERED = 0.25; // of a box, by its own labels

const sharedWidth = (a, b) => Math.max(0, Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x));
const sharedHeight = (a, b) => Math.max(0, Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y));
const overlap = (a, b) => Math.min(sharedWidth(a, b), sharedHeight(a, b)) > ROUNDING;
const hides = (place, box) => sharedWidth(place, box) * sharedHeight(place, box) > MOST_COVERED * box.width * box.height;
const clamp = (value, most) => Math.max(0, Math.min(value, most));

/** At the box's corners, outside or inside, then beside it, and then further in. The first is the best. */
function places(box, { width, height }, photo) {
  const right = box.x + box.width;
  const bottom = box.y + box.height;
  const atBothSides = (y) => [[box.x, y], [right - width, y]];
  const inward = [1, 2, 3].map((rows) => box.y + rows * height).filter((y) => y < bottom);
  const corners = [
    ...[box.y - height, box.y, bottom, bottom - height].flatMap(atBothSides),
    [right, box.y],
    [box.x - width, box.y],
    ...inward.flatMap(atBothSides),
  ];
  return corners.map(([x, y]) => ({ x: clamp(x, photo.width - width), y: clamp(y, photo.height - height), width, height }));
}

/** The layer's last box is the best, and chooses first. Labels with no room show when their box is pointed at. */
export function placeTags(layer) {
  const photo = layer.getBoundingClientRect();
  // All are measured before any moves, for one layout.
  const measured = [...layer.children].reverse().map((element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    const tags = element.firstChild;
    return { tags, box: { x: x - photo.x, y: y - photo.y, width, height }, size: tags.getBoundingClientRect() };
  });
  const taken = [];
  for (const { tags, box, size } of measured) {
    const all = places(box, size, photo);
    const clear = all.filter((place) => !hides(place, box));
    const free = clear.find((place) => !taken.some((other) => overlap(place, other)));
    if (free) taken.push(free);
    const { x, y } = free ?? clear[0] ?? all[0];
    tags.classList.toggle("crowded", !free);
    tags.style.translate = `${x - box.x - BORDER}px ${y - box.y - BORDER}px`;
  }
}
