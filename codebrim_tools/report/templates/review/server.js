// The connection to `codebrim review`: sending the outbox, receiving other tabs' changes, and running commands.

import { showToast } from "./controls.js";
import { requestRender } from "./dom.js";
import { isEqual } from "./fields.js";
import { outbox, removeBatch } from "./outbox.js";
import { embeddedData, isServed, loadChanges, loadIndex, overlayReview, survey } from "./survey.js";

const POLL_INTERVAL_MS = 1000;
const STALL_TIMEOUT_MS = 8000;
// `problem` says why decisions are not being saved. `refusals` holds the reason for each batch that is invalid.
export const connection = { problem: "", refusals: new Map(), runningJobs: new Set() };

const detailsByNumber = new Map(
  Object.entries(embeddedData?.details ?? {}).map(([key, value]) => [Number(key), value]),
);
const detailRequests = new Map(); // by digest, while its details are current
let lastSynchronization = Promise.resolve();

export async function sendRequest(path, body) {
  const options = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server is not running.");
  });
  if (response.ok) return response;
  const message = response.status === 403
    ? "The server was restarted: use the address that it printed."
    : await response.json().catch(() => `The server failed with status ${response.status}.`);
  throw Object.assign(new Error(message), { isRefusal: response.status === 400 });
}

export const fetchJson = async (path, body) => (await sendRequest(path, body)).json();

async function receiveChanges() {
  const changes = await fetchJson(`changes/${survey.revision}`);
  if (changes.layout !== survey.layout) {
    loadIndex(await fetchJson("index"));
    detailRequests.clear();
  } else if (changes.review) {
    loadChanges(changes);
    survey.revision = changes.revision;
    for (const { digest } of changes.images) detailRequests.delete(digest);
  } else return;
  outbox.batches.forEach(overlayReview);
  requestRender();
}

function reportProblem(problem) {
  if (problem === connection.problem) return;
  connection.problem = problem;
  requestRender();
}

async function exchangeChanges() {
  const timer = setTimeout(reportProblem, STALL_TIMEOUT_MS, "The server does not answer.");
  try {
    for (const [key, batch] of outbox.batches) {
      if (connection.refusals.has(key)) continue;
      try {
        await sendRequest("review", batch);
        removeBatch(key);
      } catch (error) {
        if (!error.isRefusal) throw error;
        connection.refusals.set(key, error.message);
      }
      requestRender();
    }
    await receiveChanges();
    reportProblem("");
  } catch (error) {
    reportProblem(error.message);
  } finally {
    clearTimeout(timer);
  }
}

// Resolves once the outbox has been sent, or could not be.
export function synchronize() {
  if (isServed) lastSynchronization = lastSynchronization.then(exchangeChanges);
  return lastSynchronization;
}

export async function startPolling() {
  await synchronize();
  setTimeout(startPolling, POLL_INTERVAL_MS);
}

export function discardRefusedBatches() {
  for (const key of connection.refusals.keys()) removeBatch(key);
  connection.refusals.clear();
  survey.layout = null;
  synchronize();
}

// Rejects with the server's message.
export async function sendCommand(type, fields = {}) {
  await synchronize();
  await sendRequest("command", { type, ...fields });
  await synchronize();
}

// Runs `action` unless a job of that `name` is running. A failure is shown, and resolves to undefined.
export async function runJob(name, action) {
  if (connection.runningJobs.has(name)) return;
  connection.runningJobs.add(name);
  requestRender();
  try {
    await synchronize();
    return await action();
  } catch (error) {
    showToast(error.message, true);
  } finally {
    connection.runningJobs.delete(name);
    requestRender();
  }
}

export const runCommand = (type, fields) => runJob(Symbol(type), () => sendCommand(type, fields));

export function requestDetails({ digest }) {
  if (!isServed || connection.problem) return Promise.resolve();
  if (!detailRequests.has(digest)) {
    const request = fetchJson(`details/${digest}`).then((details) => {
      if (detailRequests.get(digest) !== request) return;
      for (const [number, entry] of Object.entries(details)) detailsByNumber.set(Number(number), entry);
      requestRender();
    }, () => setTimeout(() => detailRequests.delete(digest), POLL_INTERVAL_MS));
    detailRequests.set(digest, request);
  }
  return detailRequests.get(digest);
}

// The stored mask and sizes of `finding`. `isCurrent` is false if it has been edited since they were measured.
export function getDetails(finding) {
  if (!finding.number) return null;
  requestDetails(finding.image);
  const details = detailsByNumber.get(finding.number);
  return details &&
    { ...details, isCurrent: ["xyxy", "shape", "labels"].every((name) => isEqual(details[name], finding[name])) };
}
