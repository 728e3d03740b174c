// Sizes, times and counts as the terminal writes them.

const digits = (most) => new Intl.NumberFormat("en", { maximumFractionDigits: most });
const WHOLE = digits(0);
const TENTHS = digits(1);
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const DATE = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit" });

export const amount = (value) => (Math.abs(value) >= 1000 ? WHOLE : Math.abs(value) >= 10 ? TENTHS : THREE_DIGITS).format(value);
export const plural = (count, noun) => `${WHOLE.format(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (value) => `${TENTHS.format(value)}%`;

export function rate(bytesPerSecond) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytesPerSecond, 1)) / 10), 4);
  return `${amount(bytesPerSecond / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}/s`;
}

export function time(seconds) {
  if (seconds >= 1 || !seconds) return `${THREE_DIGITS.format(seconds)} s`;
  return seconds >= 1e-3 ? `${THREE_DIGITS.format(seconds * 1e3)} ms` : `${THREE_DIGITS.format(seconds * 1e6)} us`;
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function date(when) {
  const moment = new Date(when);
  return Number.isNaN(moment.getTime()) ? "" : DATE.format(moment);
}
