// Numbers, times and messages, as people read them.

/** @param {number} count */
export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  const amount = count / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${units[power]}`;
}

/** @param {number} unixMs */
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString(undefined, { hourCycle: "h23" });

/**
 * Leaves out the date if it is today's.
 * @param {number} unixMs
 */
export function moment(unixMs) {
  const time = new Date(unixMs);
  if (time.toDateString() === new Date().toDateString()) return clock(unixMs);
  return time.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
}

/**
 * @param {number} count
 * @param {string} one
 */
export const plural = (count, one, many = `${one}s`) =>
  `${count.toLocaleString()} ${count === 1 ? one : many}`;

/** @param {{id: string, name?: string}} thing */
export const nameOf = (thing) => thing.name || thing.id;

/** @param {unknown} said */
export function sentence(said) {
  const text = said instanceof Error ? said.message : String(said);
  return text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase());
}
