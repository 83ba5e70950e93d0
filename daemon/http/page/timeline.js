// The session timeline: one row per domain, with its sessions in training order.
// Sessions are spaced by index instead of by time, so that those created in quick succession do not overlap.

import { createDomainName, createHtml, createPlaceholder, getColorAttributes } from "./dom.js";
import { formatCount, formatDateTime, formatIdentifier, sumValues } from "./format.js";

const SESSION_STATUSES = ["active", "replaced", "held", "rejected", "rolled_back", "deleted"];

export function renderLegend({ countByStatus, shownCount }) {
  const items = SESSION_STATUSES.filter((status) => countByStatus[status]).map((status) =>
    createHtml(
      "span",
      {},
      createHtml("i", { class: `session-icon ${status}` }),
      `${formatCount(countByStatus[status])} ${formatIdentifier(status)}`,
    ),
  );
  const isTruncated = shownCount < sumValues(Object.values(countByStatus));
  return [...items, isTruncated && `The latest ${shownCount} are shown.`];
}

function renderSessionIcon({ id, status, samples, parent, created, reason, position }) {
  const lines = [
    `Session ${id}: ${formatIdentifier(status)}`,
    `${formatCount(samples)} samples${parent ? `, parent session ${parent}` : ""}`,
    formatDateTime(created),
    reason,
  ];
  const title = lines.filter(Boolean).join("\n");
  const attributes = { class: `session-icon ${status}`, "--position": position, title, role: "img", "aria-label": title };
  return createHtml("i", attributes);
}

function renderRow([domain, sessions]) {
  const latestSession = sessions.at(-1);
  const hasActiveSession = sessions.some(({ status }) => status === "active");
  const line = createHtml("hr", {
    "--position": sessions[0].position,
    "--end-position": hasActiveSession ? 1 : latestSession.position,
  });
  const latestText = `${latestSession.id} ${formatIdentifier(latestSession.status)}`;
  return createHtml(
    "div",
    { class: "timeline-row", ...getColorAttributes(domain) },
    createDomainName(domain),
    createHtml("div", { class: "track" }, line, sessions.map(renderSessionIcon)),
    createHtml("span", { class: `latest-session ${latestSession.status}` }, latestText),
  );
}

// The ticks show the creation times of the first, middle and last session.
function renderAxis(sessions) {
  const tickSessions = new Set([0, 0.5, 1].map((fraction) => sessions[Math.round(fraction * (sessions.length - 1))]));
  const ticks = [...tickSessions].map(({ position, created }) =>
    createHtml("span", { "--position": position }, formatDateTime(created)),
  );
  return createHtml(
    "div",
    { class: "timeline-row axis" },
    createHtml("span", {}, "Domain"),
    createHtml("div", { class: "track" }, ticks),
    createHtml("span", { class: "latest-session" }, "Latest"),
  );
}

export function renderTimeline(sessions) {
  if (!sessions.length) return createPlaceholder("No session to show.");
  const lastIndex = Math.max(1, sessions.length - 1);
  const positionedSessions = sessions.map((session, index) => ({ ...session, position: index / lastIndex }));
  const sessionsByDomain = new Map();
  for (const session of positionedSessions) {
    sessionsByDomain.set(session.domain, [...(sessionsByDomain.get(session.domain) ?? []), session]);
  }
  const newestFirst = [...sessionsByDomain].sort(([, first], [, second]) => second.at(-1).id - first.at(-1).id);
  return [renderAxis(positionedSessions), ...newestFirst.map(renderRow)];
}
