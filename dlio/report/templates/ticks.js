// The ticks that Plotly cannot choose by itself. An axis asks for them by naming its kind in `meta`.

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, place) => (first + place) * step);
}

function timeText(seconds) {
  const units = [[1, "s"], [1e-3, "ms"], [1e-6, "us"], [1e-9, "ns"]];
  const [size, unit] = units.find(([least]) => seconds >= least * 0.9999) ?? units.at(-1);
  return `${Number((seconds / size).toPrecision(6))} ${unit}`;
}

function roundTimes(low, high, most) {
  const inRange = (time) => time >= 10 ** low && time <= 10 ** high;
  const decades = multiples(1, Math.floor(low), high);
  const inEachDecade = (factors) => decades.flatMap((power) => factors.map((factor) => factor * 10 ** power));
  const finest = inEachDecade([1, 2, 5]).filter(inRange);
  if (finest.length < 3) {
    // Even steps crowd towards the right of a logarithmic axis, so there are fewer of them.
    const span = 10 ** high - 10 ** low;
    const tries = [most - 1, most, 5].map((count) => multiples(roundStep(span / count), 10 ** low, 10 ** high));
    return tries.find((times) => times.length > 1);
  }
  const sparsest = multiples(Math.ceil((high - low) / most), low, high).map((power) => 10 ** power);
  return [finest, inEachDecade([1, 3]).filter(inRange)].find((times) => times.length <= most) ?? sparsest;
}

// Each takes the ends of the axis and the most ticks that fit, and returns settings of the axis.
const TICKS = {
  whole: (low, high, most) => ({ tick0: 0, dtick: Math.max(1, roundStep((high - low) / most)) }),
  "log10 of seconds": (low, high, most) => {
    const times = roundTimes(low, high, most);
    return { tickvals: times.map(Math.log10), ticktext: times.map(timeText) };
  },
};

function ticksOf(axis, [low, high], widthPixels) {
  const most = Math.max(4, Math.floor((widthPixels - 60) / 64));
  return TICKS[axis.meta]?.(low, high, most) ?? {};
}
