// A figure's change from a baseline, with its interval. These are the statistics of `dlio compare`, in
// dlio/study/intervals.py. They run here since they follow the filters, and a test holds both to the same figures.

const RISK = 0.05; // of any false alarm among the changes that are shown together
const SAME = 0.02;
const WIDEST_FACTOR = 2;
const LEAST_PERCENT = 1;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => sum(values) / values.length;

function squares(values) {
  const middle = mean(values);
  return sum(values.map((value) => (value - middle) ** 2));
}

// Return what |t| exceeds with the probability `risk`. With t = sqrt(freedom) / tan(angle), the density of Student's
// distribution is sin(angle) to the power of freedom - 1, which is summed from the tail inwards.
function studentQuantile(freedom, risk) {
  const steps = 4000;
  const angleAt = (step) => (Math.PI / 2) * (step / steps);
  const slices = Array.from({ length: steps }, (_, step) => Math.sin(angleAt(step + 0.5)) ** (freedom - 1));
  let left = risk * sum(slices);
  let step = 0;
  while (left > slices[step]) left -= slices[step++];
  return Math.sqrt(freedom) / Math.tan(angleAt(step + left / slices[step]));
}

const errorOfMean = (logs) => ({ variance: squares(logs) / (logs.length - 1) / logs.length, freedom: logs.length - 1 });

function errorOfSum(parts, scale = 1) {
  const variance = sum(parts.map((part) => part.variance));
  const weights = sum(parts.map((part) => part.variance ** 2 / part.freedom));
  return { variance: variance * scale ** 2, freedom: weights ? variance ** 2 / weights : 1 };
}

function errorOfDifference(a, b) {
  if (a.length !== b.length && a.length > 1 && b.length > 1) return errorOfSum([errorOfMean(a), errorOfMean(b)]);
  const freedom = a.length + b.length - 2;
  return { variance: ((squares(a) + squares(b)) / freedom) * (1 / a.length + 1 / b.length), freedom };
}

// Each pair holds a figure's values at the baseline and at the other value, in runs that differ in nothing else.
function estimate(pairs, figure) {
  const least = figure.unit === "%" ? LEAST_PERCENT : 0;
  if (pairs.flat(2).some((value) => value <= least)) return { nearZero: true };
  const logs = pairs.map((sides) => sides.map((values) => values.map(Math.log)));
  const changes = logs.map(([a, b]) => mean(b) - mean(a));
  const found = { change: mean(changes), gained: changes.filter((change) => figure.sign * change > 0).length };
  if (logs.every(([a, b]) => a.length + b.length > 2)) {
    const errors = logs.map(([a, b]) => errorOfDifference(a, b));
    return { ...found, basis: "repeats", error: errorOfSum(errors, 1 / errors.length) };
  }
  return changes.length > 1 ? { ...found, basis: "pairs", error: errorOfMean(changes) } : found;
}

// Return the verdict and the interval of the ratio, where `tested` changes share the risk.
function judge({ nearZero, change, error }, figure, tested) {
  if (nearZero) return { verdict: "near 0" };
  if (!error) return { verdict: "noise unknown" };
  const reach = studentQuantile(error.freedom, RISK / tested) * Math.sqrt(error.variance);
  const interval = reach > Math.log(WIDEST_FACTOR) ? null : [Math.exp(change - reach), Math.exp(change + reach)];
  const isSame = interval?.every((ratio) => Math.abs(ratio - 1) <= SAME);
  if (isSame || Math.abs(change) <= reach) return { verdict: "no clear difference", interval };
  return { verdict: figure.sign * change > 0 ? "better" : "worse", interval };
}
