// The lists of batches, events and daemons.

import { createBadge, createDomainName, createHtml, createPlaceholder } from "./dom.js";
import { formatBytes, formatCount, formatDateTime, formatIdentifier, formatPercent } from "./format.js";

const BATCH_STATUS_ORDER = ["learning", "failed", "rejected", "held", "complete", "open"];
const BATCH_LEVELS = { learning: "good", failed: "bad", rejected: "bad", held: "warning" };
const EVENT_LEVELS = {
  "session.activated": "good",
  "session.failed": "bad",
  "session.rejected": "bad",
  "session.held": "warning",
  "session.rolled_back": "warning",
  "novelty.detected": "warning",
  "drift.detected": "bad",
  "data.lost": "bad",
};

function createListItem(title, ...children) {
  return createHtml("div", { class: "list-item" }, createHtml("div", { class: "title-row" }, title), children);
}

// Joins the non-empty `details` into one line.
function createDetailLine(...details) {
  const text = details.filter(Boolean).join(" · ");
  return text && createHtml("p", { class: "muted" }, text);
}

// Returns the fraction trained or received, or null if the batch has no progress bar.
function getBatchProgress({ status, samples, refused, expected, progress }) {
  if (status === "learning") return progress ?? 0;
  return status === "open" && expected ? (samples + refused) / expected : null;
}

function renderBatch(batch) {
  const { id, domain, status, samples, refused, expected, reason, bytes } = batch;
  const progress = getBatchProgress(batch);
  const statusText = status === "learning" ? `learning ${formatPercent(progress, 0)}` : status;
  const expectedText = status === "open" && expected ? ` of ${formatCount(expected)}` : "";
  return createListItem(
    [createDomainName(domain), createBadge(BATCH_LEVELS[status] ?? "", statusText)],
    progress !== null && createHtml("progress", { class: status, value: progress, "aria-label": status }),
    createDetailLine(
      `Batch ${id}`,
      `${formatCount(samples)}${expectedText} samples`,
      formatBytes(bytes),
      refused && `${formatCount(refused)} refused`,
    ),
    createDetailLine(reason),
  );
}

export function renderBatches(batches) {
  if (!batches.length) return createPlaceholder("No batch is pending.");
  const getRank = ({ status }) => BATCH_STATUS_ORDER.indexOf(status);
  return [...batches].sort((first, second) => getRank(first) - getRank(second)).map(renderBatch);
}

function getEventSubject(event) {
  if (event.session) return `Session ${event.session}`;
  return event.batch ? `Batch ${event.batch}` : event.topic;
}

function getEventDetail(event) {
  switch (event.type) {
    case "drift.detected":
      return `accuracy fell from ${formatPercent(event.before)} to ${formatPercent(event.accuracy)}`;
    case "novelty.detected":
      return `${formatPercent(event.share, 0)} of its images are novel; the baseline is ${formatPercent(event.usual, 0)}`;
    case "session.activated":
      return `${formatCount(event.samples)} samples, revision ${event.revision}`;
    default:
      return event.reason;
  }
}

function renderEvent(event) {
  const badge = createBadge(EVENT_LEVELS[event.type] ?? "", formatIdentifier(event.type));
  const description = [getEventSubject(event), getEventDetail(event)].filter(Boolean).join(": ");
  return createHtml(
    "tr",
    {},
    createHtml("td", { class: "muted compact", title: formatDateTime(event.time) }, event.age),
    createHtml("td", { class: "compact" }, badge),
    createHtml("td", {}, event.domain && createDomainName(event.domain)),
    createHtml("td", { class: "description" }, description),
  );
}

export function renderEvents(events) {
  if (!events.length) return createPlaceholder("No events yet.");
  return createHtml("table", {}, createHtml("tbody", {}, events.map(renderEvent)));
}

function renderDaemon({ host, pid, roles, device, revision, trouble: lastError }) {
  const badge = lastError ? createBadge("bad", "unhealthy") : createBadge("good", "running");
  return createListItem(
    [createHtml("b", {}, roles.join(", ")), badge],
    createDetailLine(`${host}, process ${pid}`, device, revision && `revision ${revision}`),
    lastError && createHtml("p", {}, lastError),
  );
}

export function renderDaemons(daemons) {
  return daemons.length ? daemons.map(renderDaemon) : createPlaceholder("No daemon has sent a heartbeat.");
}
