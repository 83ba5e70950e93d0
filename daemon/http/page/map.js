// Scatter plot of the routing centroids. Images of domains that overlap here may be routed to each other.

import { createPlaceholder, createSvg, getColorAttributes } from "./dom.js";
import { formatCount, sumValues } from "./format.js";

const WIDTH = 400;
const HEIGHT = 300;
const MARGIN = 28;
const CHARACTER_WIDTH = 6.6;
const LINE_HEIGHT = 15;
const MAX_LABEL_LENGTH = 18;
const MAX_LABEL_COUNT = 14;

// Returns a function that maps a point [x, y, memberCount] into the viewBox.
// Both axes have the same scale, so that distances are comparable.
function createViewTransform(points) {
  const xValues = points.map(([x]) => x);
  const yValues = points.map(([, y]) => y);
  const minX = Math.min(...xValues);
  const maxX = Math.max(...xValues);
  const minY = Math.min(...yValues);
  const maxY = Math.max(...yValues);
  const scale = Math.min((WIDTH - 2 * MARGIN) / (maxX - minX || 1e-9), (HEIGHT - 2 * MARGIN) / (maxY - minY || 1e-9));
  return ([x, y, memberCount]) => ({
    x: WIDTH / 2 + scale * (x - (minX + maxX) / 2),
    y: HEIGHT / 2 - scale * (y - (minY + maxY) / 2),
    memberCount,
  });
}

// Labels the newest sessions first, above or below their centroids.
// A label that would cover another label or a centroid is omitted.
function renderLabels(sessions) {
  const labels = [];
  const allPoints = sessions.flatMap(({ points }) => points);
  for (const { domain, points } of [...sessions].reverse()) {
    const characters = [...domain];
    const isTruncated = characters.length > MAX_LABEL_LENGTH;
    const text = isTruncated ? `${characters.slice(0, MAX_LABEL_LENGTH - 1).join("")}…` : domain;
    const halfWidth = (CHARACTER_WIDTH * Math.min(MAX_LABEL_LENGTH, characters.length)) / 2 + 3;
    const meanX = sumValues(points.map((point) => point.x)) / points.length;
    const x = Math.min(WIDTH - halfWidth, Math.max(halfWidth, meanX));
    const yValues = points.map((point) => point.y);
    const isUnoccupied = (y) =>
      labels.every((label) => Math.abs(label.x - x) > label.halfWidth + halfWidth || Math.abs(label.y - y) > LINE_HEIGHT) &&
      allPoints.every((point) => Math.abs(point.x - x) > halfWidth || Math.abs(point.y - y + 4) > LINE_HEIGHT / 2);
    const y = [Math.min(...yValues) - 11, Math.max(...yValues) + 19].find(isUnoccupied);
    if (y !== undefined && labels.length < MAX_LABEL_COUNT) labels.push({ x, y, halfWidth, text, domain });
  }
  return labels.map(({ x, y, text, domain }) => createSvg("text", { x, y, ...getColorAttributes(domain) }, text));
}

// `sessions` is from map.json, or undefined until that has loaded.
export function renderCentroidMap(sessions, matchesFilter) {
  if (!sessions) return createPlaceholder("Loading…");
  if (!sessions.length) return createPlaceholder("No session is active.");
  const allPoints = sessions.flatMap(({ points }) => points);
  const transformPoint = createViewTransform(allPoints);
  const maxMemberCount = Math.max(...allPoints.map(([, , memberCount]) => memberCount));
  const baseRadius = Math.max(2, Math.min(5, 50 / Math.sqrt(allPoints.length)));
  const plottedSessions = sessions.map((session) => ({ ...session, points: session.points.map(transformPoint) }));
  const renderCentroid = ({ x, y, memberCount }) =>
    createSvg("circle", { cx: x, cy: y, r: baseRadius * (0.5 + Math.sqrt(memberCount / maxMemberCount)) });
  const renderSession = (session) =>
    createSvg(
      "g",
      { class: matchesFilter(session) ? "" : "dimmed", ...getColorAttributes(session.domain) },
      createSvg("title", {}, `${session.domain}: session ${session.id}, ${formatCount(session.points.length)} centroids`),
      session.points.map(renderCentroid),
    );
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Centroids of each domain" };
  const labels = renderLabels(plottedSessions.filter(matchesFilter));
  return createSvg("svg", attributes, plottedSessions.map(renderSession), labels);
}
