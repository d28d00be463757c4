// Numbers and times, for people.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => (number == null ? "–" : whole.format(number));
export const compact = (number) => brief.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (epochMs) => new Date(epochMs).toLocaleString();

function scaled(amount, units) {
  if (amount == null) return "–";
  if (amount === 0) return "0";
  const [size, name] = units.findLast(([least]) => amount >= least) ?? units[0];
  const number = amount / size;
  return `${Number(number.toFixed(number < 10 ? 1 : 0))} ${name}`;
}

export const duration = (ms) =>
  scaled(ms, [[0.001, "µs"], [1, "ms"], [1000, "s"], [60e3, "min"], [3600e3, "h"], [86400e3, "d"]]);
export const size = (bytes) => scaled(bytes, [[1, "B"], [2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"]]);
export const ago = (epochMs, nowMs) => (nowMs - epochMs < 1000 ? "just now" : `${duration(nowMs - epochMs)} ago`);

// A destination's name, after that of its connection if it is in PostgreSQL.
export const fullName = ({ name, connection }) => (connection ? `${connection}:${name}` : name);
