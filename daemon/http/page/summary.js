// The top of the page: the three assessments, and the metrics of the last minute.

import { createHtml } from "./dom.js";
import { formatBytes, formatCount, formatDuration, formatIdentifier, formatPercent, sumValues } from "./format.js";

const ASSESSMENT_TITLES = { working: "Is it working?", worse: "Is it getting worse?", changed: "What changed?" };

export function renderAssessments(assessments) {
  return Object.entries(assessments).map(([key, { level, answer: headline, details }]) =>
    createHtml(
      "section",
      { id: key, class: `card ${level}` },
      createHtml("h2", {}, ASSESSMENT_TITLES[key]),
      createHtml("strong", { title: headline }, headline),
      details.map((detail) => createHtml("p", {}, detail)),
    ),
  );
}

function renderMetric(title, value, caption) {
  return createHtml(
    "div",
    {},
    createHtml("h2", {}, title),
    createHtml("strong", {}, value),
    createHtml("p", { title: caption }, caption),
  );
}

export function renderMetrics({ traffic, buffer, sessionCount, revision }) {
  const { requests: requestLag, train: trainingLag } = traffic.lag;
  const predictionRate = traffic.prediction_rate;
  const rate = predictionRate < 100 ? predictionRate.toFixed(1) : formatCount(Math.round(predictionRate));
  const bufferUsage = `${formatPercent(buffer.bytes / buffer.limit, 0)} of ${formatBytes(buffer.limit)}`;
  const deadLetterCount = sumValues(Object.values(traffic.dead_letters));
  const deadLetterKinds = Object.entries(traffic.dead_letters)
    .map(([kind, count]) => `${formatCount(count)} ${formatIdentifier(kind)}`)
    .join(", ");
  return [
    renderMetric("Predictions per second", rate, `${formatCount(traffic.errors)} failed in the last minute`),
    renderMetric("Latency", formatDuration(traffic.latency), "mean, request to prediction"),
    renderMetric(
      "Pending requests",
      requestLag ? formatCount(requestLag.messages) : "–",
      trainingLag ? `and ${formatCount(trainingLag.messages)} training messages` : "on the requests topic",
    ),
    renderMetric("Active sessions", formatCount(sessionCount), `at revision ${formatCount(revision)}`),
    renderMetric("Buffer", formatBytes(buffer.bytes), bufferUsage),
    renderMetric("Dead letters", formatCount(deadLetterCount), deadLetterKinds || "since the daemons started"),
  ];
}
