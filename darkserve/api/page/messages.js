// What the page says of each state and error. The server's own messages are for programmers, and name its flags.

const KEEPS_TRYING = "This page keeps trying.";

export const STATES = {
  connecting: { badge: "Connecting" },
  ready: { badge: "Ready" },
  not_ready: { badge: "Not ready", notice: `The server is starting, or recovering from a fault. ${KEEPS_TRYING}` },
  unauthorized: { badge: "Needs a key" },
  unreachable: { badge: "No connection", notice: `The server cannot be reached, or does not answer. ${KEEPS_TRYING}` },
};

export const SAMPLE_CAPTION =
  "The sample has a QR code and two barcodes, for the built-in model, codes. Other models may find nothing in it.";
export const NO_LIVE_CAMERA =
  "Browsers allow a live camera only over HTTPS, or at localhost, and this page came over plain HTTP. " +
  "You can still send one photo at a time.";
export const NOT_A_FILE = "That is a link or text, not a file. Save the photo first, or copy it and paste it here.";
export const MODEL_LOADING = `This model is not ready yet. ${KEEPS_TRYING}`;
export const gone = (name) => `The server does not have ${name} just now, so this model runs in its place.`;
export const CONNECTION_BREAKS = "The connection breaks each time that this photo is sent. It may be too large.";

export function explain(error, file) {
  switch (error.code) {
    case "too_large":
      return "This photo is too large for the server. Choose a smaller file, or one with fewer pixels.";
    case "bad_image":
      return /\.hei[cf]$/i.test(file.name)
        ? "The server cannot read this HEIF photo. Save it as a JPEG, and choose that."
        : "The server cannot read this file. It is damaged or cut off, or it is not a photo.";
    case "upload_timeout":
      return "The photo took too long to send. Choose a smaller one, or try a faster network.";
    case "deadline":
      return "The server took too long over this photo. Try again, or choose a smaller model.";
    case "overloaded":
      return `The server is busy. ${KEEPS_TRYING}`;
    case "not_ready":
      return MODEL_LOADING;
    case "unreachable":
      return `The photo did not reach the server. ${KEEPS_TRYING}`;
    case "unauthorized":
    case "unknown_model":
    case "wrong_task":
      return ""; // the key's form, or the new list of models, says it
    default:
      return error.message;
  }
}
