// Polls the daemon's JSON endpoints and renders each section of the page.

import { getColorAttributes, updateElement } from "./dom.js";
import { renderDomains } from "./domains.js";
import { formatAge, formatPercent } from "./format.js";
import { renderBatches, renderDaemons, renderEvents } from "./lists.js";
import { renderCentroidMap } from "./map.js";
import { renderAssessments, renderMetrics } from "./summary.js";
import { renderLegend, renderTimeline } from "./timeline.js";

const REFRESH_INTERVAL_MS = 2000;
const FETCH_TIMEOUT_MS = 10000;

const mainElement = document.querySelector("main");
const filterInput = document.querySelector("#filter");
const timeRangeSelect = document.querySelector("#time-range");
const updatedLabel = document.querySelector("#updated");

// The latest body of each endpoint: status, map, hour and week.
const responses = {};
let lastUpdateTime = null;

// A failure that is displayed in place of the daemon's assessments.
class StatusError extends Error {
  constructor(headline, ...details) {
    super(headline);
    this.assessments = { working: { level: "bad", answer: headline, details } };
  }
}

function describeUnready(reason) {
  return `This daemon is not ready: ${reason}`;
}

// Fetches `endpoint`.json into `responses`, or throws a StatusError.
async function loadEndpoint(endpoint) {
  let response;
  let text;
  try {
    // Built from `location`, because fetch rejects a URL that contains a password.
    const url = new URL(`${endpoint}.json`, location.origin + location.pathname);
    response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
    text = await response.text();
  } catch {
    throw new StatusError("The daemon does not respond", "It has stopped, or is unreachable from this browser.");
  }
  if (response.headers.get("Content-Type") !== "application/json") {
    throw new StatusError("The daemon's data is not available", `HTTP ${response.status}: ${text.slice(0, 200)}`);
  }
  const body = JSON.parse(text);
  if (!response.ok) {
    const daemonState = body.unready ? describeUnready(body.unready) : "This daemon is still running.";
    throw new StatusError("The registry cannot be read", body.error, daemonState);
  }
  responses[endpoint] = body;
}

function showAssessments(assessments) {
  updateElement("assessments", assessments, renderAssessments);
  const hasAlert = Object.values(assessments).some(({ level }) => level === "bad" || level === "warning");
  document.title = hasAlert ? "(!) sprompts" : "sprompts";
}

function matchesFilter({ domain }) {
  return domain.toLowerCase().includes(filterInput.value.trim().toLowerCase());
}

function describeDeployment({ identity, topic_prefix: topicPrefix }) {
  // For a backbone that is loaded from a directory, show only the directory's name.
  const backbone = identity?.backbone?.replace(/^\/.*\//, "");
  return [identity?.method, backbone, `topics ${topicPrefix}.*`].filter(Boolean).join(" · ");
}

function showSections() {
  const { status, map } = responses;
  if (!status) return;
  mainElement.hidden = false;
  // Assign the hues in the order in which the domains were first learned.
  for (const session of [...status.timeline, ...status.sessions]) getColorAttributes(session.domain);

  const { traffic, buffer, sessions, revision } = status;
  const filterText = filterInput.value;
  const fullSeries = responses[timeRangeSelect.value];
  const events = status.events.map((event) => ({ ...event, age: formatAge(event.time, status.now) }));
  const explainedVariance = map?.kept ? `explains ${formatPercent(map.kept, 0)} of the variance` : "";
  updateElement("identity", describeDeployment(status), String);
  updateElement("metrics", { traffic, buffer, sessionCount: sessions.length, revision }, renderMetrics);
  updateElement("domains", { sessions, fullSeries, filterText }, (data) => renderDomains(data, matchesFilter));
  updateElement("legend", { countByStatus: status.session_counts, shownCount: status.timeline.length }, renderLegend);
  updateElement("timeline", status.timeline.filter(matchesFilter), renderTimeline);
  updateElement("batches", status.batches, renderBatches);
  updateElement("events", events, renderEvents);
  updateElement("daemons", status.daemons, renderDaemons);
  updateElement("map", [map?.sessions, filterText], () => renderCentroidMap(map?.sessions, matchesFilter));
  updateElement("explained-variance", explainedVariance, String);
}

async function refreshPage() {
  try {
    await loadEndpoint("status");
    lastUpdateTime = new Date().toLocaleTimeString();
    const { verdict: assessments, unready: unreadyReason } = responses.status;
    // A daemon that is starting may not have written the reason to its heartbeat yet.
    if (unreadyReason && !assessments.working.details.includes(unreadyReason)) {
      assessments.working.details.unshift(describeUnready(unreadyReason));
    }
    showAssessments(assessments);
    mainElement.classList.remove("stale");
    updatedLabel.textContent = `Updated ${lastUpdateTime}`;
    // The assessments are shown first, so that a slow or failed chart request does not affect them.
    const isMapOutdated = responses.map?.revision !== responses.status.revision;
    await Promise.allSettled([loadEndpoint(timeRangeSelect.value), isMapOutdated && loadEndpoint("map")]);
    showSections();
  } catch (error) {
    const statusError = error instanceof StatusError ? error : new StatusError("This page failed", String(error));
    showAssessments(statusError.assessments);
    mainElement.classList.add("stale");
    updatedLabel.textContent = lastUpdateTime ? `Out of date since ${lastUpdateTime}; retrying` : "Retrying";
  }
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

filterInput.addEventListener("input", showSections);
timeRangeSelect.addEventListener("change", async () => {
  await Promise.allSettled([loadEndpoint(timeRangeSelect.value)]);
  showSections();
});
refreshPage();
