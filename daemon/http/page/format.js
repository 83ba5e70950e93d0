// Formatting of numbers and times.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const MINUTES_PER_DAY = 1440;

export function sumValues(values) {
  return values.reduce((total, value) => total + value, 0);
}

export function formatCount(count) {
  return count.toLocaleString("en");
}

export function formatPercent(fraction, decimalCount = 1) {
  return fraction == null ? "–" : `${(100 * fraction).toFixed(decimalCount)}%`;
}

// "session.rolled_back" becomes "session rolled back".
export function formatIdentifier(identifier) {
  return identifier.replace(/[._]/g, " ");
}

export function formatBytes(byteCount) {
  const exponent = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(byteCount || 1) / 10));
  return `${+(byteCount / 1024 ** exponent).toFixed(1)} ${BYTE_UNITS[exponent]}`;
}

export function formatDuration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return `${formatCount(Math.round(seconds / 60))} min`;
}

// `nowSeconds` is the daemon's Unix time, so the result does not depend on the browser's clock.
export function formatAge(isoTime, nowSeconds) {
  const minutes = Math.floor((nowSeconds - Date.parse(isoTime) / 1000) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 120) return `${minutes} min ago`;
  if (minutes < 2 * MINUTES_PER_DAY) return `${Math.floor(minutes / 60)} h ago`;
  return `${Math.floor(minutes / MINUTES_PER_DAY)} days ago`;
}

// `time` is an ISO string or Unix milliseconds.
export function formatDateTime(time) {
  return new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
}
