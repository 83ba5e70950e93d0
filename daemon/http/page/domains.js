// The table of domains, with accuracy and traffic charts. Rows are sorted by alarm, then by prediction count.

import { createBadge, createDomainName, createHtml, createPlaceholder, createSvg, getColorAttributes } from "./dom.js";
import { formatCount, formatDateTime, formatPercent, sumValues } from "./format.js";

const CHART_WIDTH = 180;
const CHART_HEIGHT = 30;
// A point of the accuracy line includes earlier buckets until it covers this many predictions with feedback.
const MIN_FEEDBACK_PER_POINT = 20;
const MIN_BUCKET_COUNT = 12;

function createChart(domain, description, ...paths) {
  const attributes = {
    class: "chart",
    viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    ...getColorAttributes(domain),
  };
  return createSvg("svg", attributes, createSvg("title", {}, description), paths);
}

function computeAccuracyPoints({ judged: feedbackCounts, right: correctCounts }) {
  return feedbackCounts.flatMap((bucketFeedbackCount, bucketIndex) => {
    if (!bucketFeedbackCount) return [];
    let feedbackCount = 0;
    let correctCount = 0;
    for (let index = bucketIndex; index >= 0 && feedbackCount < MIN_FEEDBACK_PER_POINT; index--) {
      feedbackCount += feedbackCounts[index];
      correctCount += correctCounts[index];
    }
    return [{ x: ((bucketIndex + 0.5) * CHART_WIDTH) / feedbackCounts.length, accuracy: correctCount / feedbackCount }];
  });
}

function renderAccuracyChart(domain, counts) {
  const points = computeAccuracyPoints(counts);
  if (!points.length) return createHtml("span", { class: "muted" }, "no feedback");
  const accuracies = points.map(({ accuracy }) => accuracy);
  const minimum = formatPercent(Math.min(...accuracies));
  const maximum = formatPercent(Math.max(...accuracies));
  const coordinates = points.map(({ x, accuracy }) => {
    const y = CHART_HEIGHT - 2 - (CHART_HEIGHT - 4) * accuracy;
    return `${x.toFixed(1)} ${y.toFixed(1)}`;
  });
  return createChart(
    domain,
    `From ${minimum} to ${maximum}, on a scale of 0 to 100%`,
    createSvg("path", { class: "line", d: `M${coordinates.join("L")}` }),
    createSvg("path", { class: "line end", d: `M${coordinates.at(-1)}h0` }),
  );
}

function renderTrafficChart(domain, { answers: predictionCounts, novel: novelCounts }, { times, step }) {
  const peakCount = Math.max(...predictionCounts);
  const bucketWidth = CHART_WIDTH / predictionCounts.length;
  function buildBarPath(count, index) {
    if (!count) return "";
    const left = (index * bucketWidth).toFixed(2);
    const height = Math.max(1, (CHART_HEIGHT * count) / peakCount);
    return `M${left} ${CHART_HEIGHT}v${-height}h${0.8 * bucketWidth}V${CHART_HEIGHT}z`;
  }
  const peakRate = `${formatCount(peakCount)} per ${step === 60 ? "minute" : "hour"}`;
  const peakTime = formatDateTime(1000 * times[predictionCounts.indexOf(peakCount)]);
  return createChart(
    domain,
    `Peak of ${peakRate}, at ${peakTime}; ${formatCount(sumValues(novelCounts))} novel in total`,
    createSvg("path", { class: "bars", d: predictionCounts.map(buildBarPath).join("") }),
    createSvg("path", { class: "bars novel", d: novelCounts.map(buildBarPath).join("") }),
  );
}

function createNumberCell(text, title = "") {
  return createHtml("td", { class: "number", title }, text);
}

function describeAccuracyWindow(live) {
  if (!live?.window) return "";
  const means = `precision ${formatPercent(live.precision)}, recall ${formatPercent(live.recall)}`;
  return `On the latest ${formatCount(live.window)} predictions with feedback; ${means}`;
}

function renderRow({ domain, id, live, counts, predictionCount }, series, totalPredictionCount) {
  const alarms = [live?.drifting && createBadge("bad", "drift"), live?.novelty && createBadge("warning", "novelty")];
  const trafficChart = predictionCount
    ? renderTrafficChart(domain, counts, series)
    : createHtml("span", { class: "muted" }, "none");
  return createHtml(
    "tr",
    {},
    createHtml("td", {}, createHtml("div", { class: "title-row" }, createDomainName(domain), alarms)),
    createNumberCell(id ?? "–", id ? "" : "No active session"),
    createNumberCell(formatPercent(live?.accuracy), describeAccuracyWindow(live)),
    createHtml("td", { class: "plot" }, counts && renderAccuracyChart(domain, counts)),
    createNumberCell(formatCount(predictionCount)),
    createNumberCell(formatPercent(totalPredictionCount ? predictionCount / totalPredictionCount : null, 0)),
    createHtml("td", { class: "plot" }, trafficChart),
    createNumberCell(formatPercent(live?.novel_share, 0)),
  );
}

// Drops the empty leading buckets. Otherwise a recent deployment would fill only the right edge of each chart.
function trimSeries({ step, times, domains }) {
  const firstIndices = Object.values(domains).map((counts) => Math.max(0, counts.answers.findIndex(Boolean)));
  const firstIndex = Math.min(times.length - MIN_BUCKET_COUNT, ...firstIndices);
  const trimCounts = (counts) =>
    Object.fromEntries(Object.entries(counts).map(([name, values]) => [name, values.slice(firstIndex)]));
  const countsByDomain = new Map(Object.entries(domains).map(([domain, counts]) => [domain, trimCounts(counts)]));
  return { step, times: times.slice(firstIndex), countsByDomain };
}

function getAlarmPriority({ live }) {
  return (live?.drifting ? 2 : 0) + (live?.novelty ? 1 : 0);
}

function compareRows(first, second) {
  return getAlarmPriority(second) - getAlarmPriority(first) || second.predictionCount - first.predictionCount;
}

function renderHeader(series) {
  const timeRange = series ? `last ${series.times.length} ${series.step === 60 ? "minutes" : "hours"}` : "";
  const columns = [
    ["Domain", ""],
    ["Session", "number"],
    ["Accuracy", "number"],
    [timeRange, "plot"],
    ["Predictions", "number"],
    ["Traffic", "number"],
    [timeRange, "plot"],
    ["Novel", "number"],
  ];
  const cells = columns.map(([title, className]) => createHtml("th", { class: className }, title));
  return createHtml("thead", {}, createHtml("tr", {}, cells));
}

// `fullSeries` is the body of hour.json or week.json, or undefined until that has loaded.
export function renderDomains({ sessions, fullSeries, filterText }, matchesFilter) {
  const series = fullSeries && trimSeries(fullSeries);
  const countsByDomain = series?.countsByDomain ?? new Map();
  const activeDomains = new Set(sessions.map(({ domain }) => domain));
  const inactiveDomains = [...countsByDomain.keys()].filter((domain) => !activeDomains.has(domain));
  const rows = [...sessions, ...inactiveDomains.map((domain) => ({ domain }))].map((session) => {
    const counts = countsByDomain.get(session.domain);
    return { ...session, counts, predictionCount: sumValues(counts?.answers ?? []) };
  });
  if (!rows.length) return createPlaceholder("No domain has been learned. Send a training batch with “sprompts send”.");
  const totalPredictionCount = sumValues(rows.map(({ predictionCount }) => predictionCount));
  const visibleRows = rows.filter(matchesFilter).sort(compareRows);
  if (!visibleRows.length) return createPlaceholder(`No domain name contains “${filterText}”.`);
  const body = createHtml("tbody", {}, visibleRows.map((row) => renderRow(row, series, totalPredictionCount)));
  return createHtml("table", {}, renderHeader(series), body);
}
