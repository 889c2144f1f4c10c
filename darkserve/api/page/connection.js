// The one record of the server's state and models. Polling keeps it true.

import { getJson } from "./client.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 4000;

export const connection = {
  state: "connecting", // then ready, not_ready, unauthorized or unreachable
  failures: 0, // checks in a row that found it unreachable
  hardware: "",
  models: [],
};

let listener;
let timer;
let latest = Promise.resolve();

function unlessNotReady(error) {
  if (error.code !== "not_ready") throw error;
}

async function examine(tryKey) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const ready = await getJson("readyz", signal).catch(unlessNotReady);
  // A key that was refused is not sent again and again, since each refusal is logged.
  if (connection.state === "unauthorized" && !tryKey) return {};
  const { models } = (await getJson("models", signal).catch(unlessNotReady)) ?? {};
  if (!ready || !models) return { state: "not_ready", models: models?.length ? models : connection.models };
  return { state: "ready", models, hardware: `${ready.device} · ${ready.precision}` };
}

/** Checks now, or right after the check that is under way. */
export function checkConnection({ tryKey = false } = {}) {
  return (latest = latest.then(async () => {
    const failed = ({ code }) => ({ state: code === "unauthorized" ? code : "unreachable" });
    const found = await examine(tryKey).catch(failed);
    Object.assign(connection, found, { failures: found.state === "unreachable" ? connection.failures + 1 : 0 });
    clearTimeout(timer);
    timer = setTimeout(checkIfSeen, POLL_MS);
    listener();
  }));
}

function checkIfSeen() {
  if (!document.hidden) checkConnection();
}

/** `onCheck` is called after each check. */
export function watchConnection(onCheck) {
  listener = onCheck;
  document.addEventListener("visibilitychange", checkIfSeen);
  checkConnection();
}
