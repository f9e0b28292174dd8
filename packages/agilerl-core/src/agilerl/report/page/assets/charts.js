// The charts that the sections share. All are SVG, which needs no graphics driver.

const COLOURS = {
  band: "rgba(70, 120, 190, 0.18)",
  median: "#4678be",
  line: "#e2590b",
  score: "#1c2430",
  target: "#1d8a55",
  edge: "#b4bcc8",
  grid: "#eceff3",
};
const CHARTS_AT_ONCE = 24;
const MOST_DOTS_IN_A_ROW = 30;

/** Charts wait here until their elements are in the page, and so have a width. */
const undrawn = [];

async function drawWaiting() {
  const main = document.querySelector("main");
  main.ariaBusy = "true";
  while (undrawn.length) {
    await undrawn.shift()();
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint and scroll
  }
  main.ariaBusy = "false";
}

function draw(plot, traces, { xaxis, yaxis, ...rest }) {
  const axis = { gridcolor: COLOURS.grid, zeroline: false, automargin: true, type: "linear" };
  const layout = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#5a6575" },
    margin: { l: 56, r: 10, t: 16, b: 40, pad: 3 },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: "white", align: "left", font: { color: COLOURS.score }, namelength: -1 },
    xaxis: { ...axis, hoverformat: ",~f", ...xaxis },
    yaxis: { ...axis, tickformat: ",~g", hoverformat: ",~g", ...yaxis },
    ...rest,
  };
  const config = {
    responsive: true,
    displaylogo: false,
    showTips: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  };
  return Plotly.react(plot, traces, layout, config);
}

function chart(title, aside, traces, layout) {
  const plot = element("div", { className: "plot" });
  undrawn.push(() => draw(plot, traces, layout));
  return element("figure", {}, heading("h3", title, aside), plot);
}

const largeCharts = (...charts) => element("div", { className: "grid large" }, ...charts);

/** A team may have hundreds of agents, so further charts are drawn only on request. */
function smallCharts(items, toCharts) {
  const grid = element("div", { className: "grid small" });
  const more = element("button");
  const waiting = [...items];
  function add() {
    grid.append(...waiting.splice(0, CHARTS_AT_ONCE).flatMap(toCharts));
    more.textContent = `Show more (${brief(waiting.length)} left)`;
    more.hidden = !waiting.length;
  }
  more.addEventListener("click", () => {
    add();
    drawWaiting();
  });
  add();
  return element("div", {}, grid, more);
}

const axisTitle = (text) => ({ text, standoff: 6 });
const stepsAxis = () => ({ title: axisTitle("steps"), tickformat: "~s", rangemode: "tozero" });
const timeAxis = (unit) => ({ title: axisTitle(unit.name), rangemode: "tozero" });

function generationAxis(count) {
  return { title: axisTitle("generation"), tickformat: ",~f", ...(count < 8 && { dtick: 1 }) };
}

const known = (values) => values.filter((value) => value !== null);
const lastKnown = (values) => known(values).at(-1);
const least = (values) => known(values).reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => known(values).reduce((a, b) => Math.max(a, b), -Infinity);

function curve(name, x, y, line, further) {
  // A value between two gaps has no line to show it.
  const alone = (value, i) => value !== null && (y[i - 1] ?? y[i + 1] ?? null) === null;
  const marker = { color: line.color, size: y.map((value, i) => (alone(value, i) ? 7 : 0)) };
  const dots = y.some(alone) && { mode: "lines+markers", marker: { ...marker, opacity: 1 } };
  return { type: "scatter", mode: "lines", name, x, y, line, ...dots, ...further };
}

/** Thick lines would hide each other in a long run. */
const stroke = (color, width, x) => ({ color, width: x.length > 200 ? 0.55 * width : width });

/** The population's range and median, under the champion's line. */
function bandTraces(run, x, band) {
  const line = stroke(COLOURS.line, 2.2, x);
  if (run.population === 1) return [curve("the member", x, band.median, line)];
  const edge = () => ({ color: COLOURS.band, width: 1 });
  const joined = { connectgaps: true }; // the area between them is filled across gaps in any case
  return [
    curve("highest", x, band.high, edge(), joined),
    curve("lowest", x, band.low, edge(), { ...joined, fill: "tonexty", fillcolor: COLOURS.band }),
    curve("median", x, band.median, stroke(COLOURS.median, 1.5, x)),
    curve("champion's line", x, band.line, line),
  ];
}

function bandKey(run) {
  if (run.population === 1) return [keyEntry("the member", COLOURS.line, "stroke")];
  return [
    keyEntry("lowest to highest member", COLOURS.band, "area"),
    keyEntry("median", COLOURS.median, "stroke"),
    keyEntry("champion's line", COLOURS.line, "stroke"),
  ];
}

/** The scale is logarithmic if the values span more than the factor `logAbove`. */
function bandChart(run, title, band, logAbove = Infinity) {
  const span = most(band.high) / least(band.low);
  const log = least(band.low) > 0 && span > logAbove;
  const champion = band.line[run.generation.indexOf(run.champion?.generation)] ?? null;
  const asides = [champion !== null && `champion ${brief(champion)}`, log && "log scale"];
  return chart(title, asides.filter(Boolean).join(", "), bandTraces(run, run.generation, band), {
    xaxis: generationAxis(run.generation.length),
    yaxis: log ? logAxis(span) : { rangemode: span === 1 ? "tozero" : "normal" },
  });
}

/** Plotly's own ticks overlap in a small chart. "D2" means 1, 2 and 5 in each decade. */
function logAxis(span) {
  return { type: "log", dtick: span < 200 ? "D2" : Math.ceil(Math.log10(span) / 5) };
}

/** A row for each value, in which a dot's area is the number of members that have it. */
function choicesChart(run, title, { labels, counts, line }) {
  const stride = Math.ceil(run.generation.length / MOST_DOTS_IN_A_ROW);
  const dots = counts
    .flatMap((row, y) => row.map((count, i) => ({ x: run.generation[i], y, count, i })))
    .filter(({ count, i }) => count && i % stride === 0);
  const text = (y) => (y === null ? "" : escaped(labels[y]));
  const members = {
    type: "scatter",
    mode: "markers",
    x: dots.map((dot) => dot.x),
    y: dots.map((dot) => dot.y),
    marker: {
      color: COLOURS.median,
      opacity: 0.5,
      size: dots.map((dot) => 16 * Math.sqrt(dot.count / run.population)),
    },
    hovertext: dots.map((dot) => `${text(dot.y)}: ${counted(dot.count, "member")}`),
    hoverinfo: "x+text",
  };
  const orange = stroke(COLOURS.line, 2.2, line);
  const ancestors = curve("champion's line", run.generation, line, orange, { hoverinfo: "skip" });
  const champion = labels[lastKnown(line)];
  return chart(title, champion && `champion ${champion}`, [members, ancestors], {
    hovermode: "closest",
    xaxis: generationAxis(run.generation.length),
    yaxis: {
      range: [-0.5, labels.length - 0.5],
      tickvals: labels.map((_, y) => y),
      ticktext: labels.map((label) => escaped(clipped(label, 16))),
    },
  });
}

function targetLine(y) {
  const line = { color: COLOURS.target, width: 1.5, dash: "dash" };
  return { type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line };
}

function finalScore(name, x, result, colour) {
  const marker = { symbol: "star", size: 14, color: colour, line: { color: "white", width: 1 } };
  return { type: "scatter", mode: "markers", name, x: [x], y: [result.score], marker };
}

/** `tracesOf` takes a function that gives the x of a run's, or a result's, steps and seconds. */
function againstStepsAndTime(runs, tracesOf) {
  const unit = timeUnit(most(runs.map((run) => run.seconds.at(-1) ?? 0)));
  const targets = [...new Set(known(runs.map((run) => run.target)))];
  const layout = (xaxis) => ({ xaxis, shapes: targets.map(targetLine) });
  const bySteps = tracesOf((steps) => steps);
  const byTime = tracesOf((_, seconds) => seconds / unit.seconds);
  return largeCharts(
    chart("Against steps", "summed over the population", bySteps, layout(stepsAxis())),
    chart("Against time", "", byTime, layout(timeAxis(unit))),
  );
}

const positions = (run, toX) => run.steps.map((steps, i) => toX(steps, run.seconds[i]));

/** `lines` has a `run`, a `name` and a `color` for each curve. */
function regretCharts(lines) {
  const traces = (pointsOf) =>
    lines.map(({ run, name, color }) => curve(name, ...pointsOf(run), { color, width: 2 }));
  function total({ steps, regrets }) {
    let sum = 0;
    return [[0, ...steps], [0, ...regrets].map((regret) => (sum += regret ?? 0))];
  }
  function perPull({ steps, regrets }) {
    const pulls = (i) => steps[i] - (steps[i - 1] ?? 0);
    return [steps, regrets.map((regret, i) => (regret === null ? null : regret / pulls(i)))];
  }
  const layout = () => ({ xaxis: stepsAxis(), yaxis: { rangemode: "tozero" } });
  return [
    chart("In total", "of the whole population", traces(total), layout()),
    chart("For each pull", "the mean in each generation", traces(perPull), layout()),
  ];
}
