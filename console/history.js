// Turns successive statuses into the rates and latencies that the charts draw.

export const WINDOW_MS = 120e3;
export const samples = [];
let previous;

const sum = (list, read) => list.reduce((total, item) => total + (read(item) ?? 0), 0);
const holdsWork = (queue) => queue.kind !== "topic" && !queue.deadLetterQueue;

// What a host has taken from a shared queue is in one of its own too.
const untaken = (queue) => queue.depth - (queue.connection ? queue.inFlight + queue.retrying : 0);
const counted = (status) => status.destinations.filter((queue) => holdsWork(queue) && !queue.connection);

export const backlog = (status) => sum(status.destinations.filter(holdsWork), untaken);
export const deadLetters = (status) => sum(status.destinations, (queue) => queue.deadLetterQueue && queue.depth);

// How much an item's counter has grown. One that is new, or has started again, counts from 0.
function growth(before, name) {
  const earlier = new Map(before.map((item) => [item.name, item[name]]));
  return (item) => item[name] - (earlier.get(item.name) <= item[name] ? earlier.get(item.name) : 0);
}

// What was added between two lists of histograms.
function added(now, before) {
  if (now.length === 0) return { total: 0 };
  const change = (read) => Math.max(0, sum(now, read) - sum(before, read));
  const counts = now[0].counts.map((_, bucket) => change((histogram) => histogram.counts[bucket]));
  return { counts, bounds: now[0].bounds, total: sum(counts, Number), seconds: change((each) => each.sumSeconds) };
}

const meanMs = ({ total, seconds }) => (total ? (1000 * seconds) / total : null);

// An estimate: buckets grow by a factor of four, and this interpolates inside one.
function p99Ms({ counts, bounds, total }) {
  if (!total) return null;
  let rank = total * 0.99, bucket = 0;
  while (rank > counts[bucket]) rank -= counts[bucket++];
  const upper = bounds[bucket] ?? bounds.at(-1) * 4;
  return 1000 * upper * 4 ** (rank / counts[bucket] - 1);
}

function measure(now, before) {
  const seconds = (now.time - before.time) / 1000;
  const rate = (name) => sum(counted(now), growth(counted(before), name)) / seconds;
  const handled = growth(before.listeners, "acknowledged");
  const times = (status) => status.listeners.map((listener) => listener.handlerTime).filter(Boolean);
  const handler = added(times(now), times(before));
  return {
    time: now.time,
    received: rate("enqueued"),
    handled: rate("acknowledged"),
    failed: rate("failed"),
    handlerMean: meanMs(handler),
    handlerP99: p99Ms(handler),
    commitMean: meanMs(added([now.commitTime], [before.commitTime])),
    backlog: backlog(now),
    dead: deadLetters(now),
    listenerRates: new Map(now.listeners.map((listener) => [listener.name, handled(listener) / seconds || 0])),
  };
}

export function record(status) {
  const elapsed = status.time - previous?.time;
  const continues = previous?.startedAt === status.startedAt && elapsed >= 0;
  if (continues && elapsed < 500) return;
  if (continues) samples.push(measure(status, previous));
  else samples.length = 0;
  while (samples[0]?.time < status.time - WINDOW_MS) samples.shift();
  previous = status;
}
