// Counts, alerts and times as text.

const UNITS = [["days", 86400], ["h", 3600], ["min", 60]];
const RECEIVER_NAMES = { webhook: "The webhook", mqtt: "The MQTT broker" };

const number = (value) => value.toLocaleString("en");
const scored = ({ label, confidence }) => `${label} ${Math.round(100 * confidence)}%`;

export function duration(seconds) {
  const [unit, length] = UNITS.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(1, Math.floor(seconds / length))} ${unit}`;
}

export function countLines(counts) {
  const zones = Object.entries(counts?.zones ?? {});
  const lines = Object.entries(counts?.lines ?? {});
  return [
    ...zones.map(([name, zone]) => `${name}: ${number(zone.inside)} inside, ${number(zone.entered)} entered`),
    ...lines.map(([name, line]) => `${name}: ${number(line.in)} in, ${number(line.out)} out`),
  ];
}

export function alertText({ type, label, zone, line, direction }) {
  return {
    enter: `${label} entered ${zone}`,
    leave: `${label} left ${zone}`,
    cross: `${label} crossed ${line}, going ${direction}`,
    camera_down: "the camera is down",
    camera_up: "the camera is back",
  }[type];
}

export function alertDetail(alert) {
  if (!alert.label) return alert.error ?? "";
  const children = alert.children?.length ? `, with ${alert.children.map(scored).join(", ")}` : "";
  return `#${alert.track_id} ${scored(alert)}${children}`;
}

/** Empty if all is well. */
export function receiverFault({ receiver, waiting, lost, error }) {
  if (!error && !lost) return "";
  const fault = error ? `fails: ${error}` : "works again";
  return `${RECEIVER_NAMES[receiver]} ${fault}. Alerts waiting: ${number(waiting)}. Lost: ${number(lost)}.`;
}
