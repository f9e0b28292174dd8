// The page of several runs.

// Okabe and Ito's colours, which readers with colour blindness can tell apart.
const RUN_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];

function comparisonPage(runs) {
  document.title = `${runs.length} runs compared`;
  const lines = runs.map((run, i) => ({
    run,
    name: escaped(clipped(run.name, 40)),
    color: RUN_COLOURS[i] ?? `hsl(${Math.round(i * 137.5) % 360}, 55%, 45%)`,
  }));
  const scales = new Set(runs.map((run) => JSON.stringify([run.task, run.measure])));
  const regretful = lines.filter(({ run }) => run.regrets);
  return [
    element(
      "header",
      {},
      heading("h1", document.title),
      scales.size > 1 && notice("The tasks or measures differ, so the scores may not compare."),
      runs.filter((run) => run.seeds).map(({ seeds }) => seedsSummary(seeds)),
    ),
    section("results", "Results", resultsTable(lines)),
    comparedFitness(lines),
    regretful.length > 0 &&
      section("regret", "Regret", key(regretful.map(runKey)), largeCharts(regretCharts(regretful))),
    section("settings", "Settings that differ", differences(runs)),
  ];
}

function seedsSummary({ name, finished, planned, iqm, low, high }) {
  const seeds = finished === planned ? `${planned} seeds` : `${finished} of ${planned} seeds`;
  const interval = `95% interval ${brief(low)} to ${brief(high)}`;
  const text = `${name}: over ${seeds}, the interquartile mean is ${brief(iqm)} (${interval}).`;
  return element("p", { className: "seeds" }, text);
}

const runKey = ({ run, color }) => keyEntry(run.name, color, "stroke");

function resultsTable(lines) {
  const headings = ["Run", "Algorithm", "Task", "Outcome", "Final score ± deviation"];
  const rows = lines.map(({ run }) => {
    const { result, champion } = run;
    const soFar = champion ? `${brief(champion.score)} so far` : "";
    return [
      run.name,
      run.algorithm,
      run.task,
      outcome(run),
      result ? `${brief(result.score)} ± ${brief(result.score_std)}` : soFar,
      brief(run.steps.at(-1) ?? 0),
      duration(result?.seconds ?? run.seconds.at(-1) ?? 0),
      brief(run.population),
      brief(run.generation.at(-1) ?? 0),
    ];
  });
  return table([...headings, "Steps", "Time", "Members", "Generations"], rows);
}

function comparedFitness(lines) {
  const tracesOf = (toX) =>
    lines.flatMap(({ run, name, color }) => {
      const [x, { fitness, result }] = [positions(run, toX), run];
      const faint = { opacity: 0.5, hoverinfo: "skip" };
      return [
        fitness && curve(`${name}, median`, x, fitness.median, { color, width: 1 }, faint),
        curve(name, x, run.scores, { color, width: 2.6, shape: "hv" }),
        result && finalScore(`${name}, final`, toX(result.steps, result.seconds), result, color),
      ].filter(Boolean);
    });
  const runs = lines.map(({ run }) => run);
  const anyTarget = runs.some((run) => run.target !== null);
  return section(
    "fitness",
    "Fitness",
    key(lines.map(runKey)),
    key(
      keyEntry("champion's score", COLOURS.edge, "stroke"),
      keyEntry("median fitness", COLOURS.edge, "stroke thin"),
      keyEntry("final score, on fresh episodes", COLOURS.edge, "★"),
      anyTarget && keyEntry("target", COLOURS.target, "stroke dashed"),
    ),
    againstStepsAndTime(runs, tracesOf),
  );
}

function differences(runs) {
  const settings = runs.map((run) => new Map(run.settings));
  const names = [...new Set(settings.flatMap((own) => [...own.keys()]))];
  const rows = names
    .map((name) => [name, ...settings.map((own) => own.get(name) ?? "–")])
    .filter(([, ...values]) => new Set(values).size > 1);
  if (!rows.length) return note("None.");
  const tableOf = (some) => table(["Setting", ...runs.map((run) => run.name)], some);
  if (new Set(runs.map((run) => run.algorithm)).size === 1) return tableOf(rows);
  // Each algorithm has dozens of settings of its own, which would bury the rest.
  const shared = ([name]) => settings.every((own) => own.has(name));
  const others = rows.filter((row) => !shared(row));
  return [
    tableOf(rows.filter(shared)),
    others.length > 0 && folded("Settings that only some of the runs have", tableOf(others)),
  ];
}
