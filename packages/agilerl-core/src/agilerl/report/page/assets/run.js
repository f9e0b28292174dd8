// The page of one run.

function runPage(run) {
  document.title = `${run.name}: ${run.algorithm} on ${run.task}`;
  const settings = section(
    "settings",
    "Settings",
    folded("Every setting of the run", table(["Setting", "Value"], run.settings)),
  );
  if (!run.generation.length) return [header(run), settings];
  const family = new Family(run);
  const isLoss = ({ name }) => /(^|[^a-z])loss([^a-z]|$)/.test(name);
  const isReward = ({ name }) => name.startsWith("rewards/");
  const isApart = (own) => isReward(own) || (run.regrets && isRegret(own));
  const rest = run.metrics.filter((own) => !isApart(own));
  return [
    header(run),
    fitnessSection(run),
    run.population > 1 && treeSection(run, family),
    run.population > 1 && lineSection(run, family),
    samplesSection(run),
    regretSection(run),
    bandsSection(run, "parts", "Parts of the fitness", run.parts),
    bandsSection(run, "rewards", "Each reward in training", run.metrics.filter(isReward)),
    hyperparametersSection(run),
    bandsSection(run, "losses", "Losses", rest.filter(isLoss), 100),
    bandsSection(run, "metrics", "Other measures of training", rest.filter((own) => !isLoss(own))),
    settings,
  ];
}

const isRegret = ({ name }) => name === "regret";

function outcome({ result, target }) {
  if (!result) return "Not finished";
  if (result.solved) return "Solved";
  return target === null ? "Finished" : "Target not confirmed";
}

function header(run) {
  const { result, champion } = run;
  const steps = run.steps.at(-1) ?? 0;
  const facts = [
    ["Outcome", outcome(run)],
    result && ["Final score ± deviation", `${brief(result.score)} ± ${brief(result.score_std)}`],
    !result && champion && ["Champion's score so far", brief(champion.score)],
    ["Steps", result ? brief(steps) : `${brief(steps)} of ${brief(run.budget)}`],
    ["Time", duration(result?.seconds ?? run.seconds.at(-1) ?? 0)],
    result?.faults > 0 && ["Simulator faults", brief(result.faults)],
    ["Members", brief(run.population)],
    ["Generations", brief(run.generation.at(-1) ?? 0)],
  ];
  const fact = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const parts = (result?.parts ?? []).map(([name, value]) => `${name} ${brief(value)}`);
  const reached = steps ? `It is shown up to generation ${run.generation.at(-1)}.` : "";
  return element(
    "header",
    {},
    heading("h1", `${run.algorithm} on ${run.task}`, run.name),
    !result && notice(`This run has not finished. ${reached} If it is training, reload for more.`),
    element("dl", { className: "facts" }, facts.filter(Boolean).map(fact)),
    Boolean(result?.verdict) && element("p", { id: "verdict" }, result.verdict),
    Boolean(result?.caveat) && notice(result.caveat),
    run.measure && note(`A score is ${run.measure}.`),
    parts.length > 0 && note(`The final score's parts: ${clipped(parts.join(", "), 400)}.`),
  );
}

function fitnessSection(run) {
  const { fitness, result, target } = run;
  function traces(toX) {
    const x = positions(run, toX);
    const score = { color: COLOURS.score, width: 1.5, shape: "hv", dash: "3px,2px" };
    const end = result && toX(result.steps, result.seconds);
    return [
      ...(fitness ? bandTraces(run, x, fitness) : []),
      curve("champion's score", x, run.scores, score),
      ...(result ? [finalScore("final score", end, result, COLOURS.score)] : []),
    ];
  }
  return section(
    "fitness",
    "Fitness",
    key(
      bandKey(run),
      keyEntry("champion's score", COLOURS.score, "stroke dotted"),
      result && keyEntry("final score, on fresh episodes", COLOURS.score, "★"),
      target !== null && keyEntry(`target, ${brief(target)}`, COLOURS.target, "stroke dashed"),
    ),
    againstStepsAndTime([run], traces),
  );
}

function regretSection(run) {
  if (!run.regrets) return null;
  const bands = run.population > 1 ? run.metrics.filter(isRegret) : [];
  return section(
    "regret",
    "Regret",
    note("The reward lost by not pulling the best arm in training. A step is one pull."),
    key(keyEntry("all pulls", COLOURS.score, "stroke"), bands.length > 0 && bandKey(run)),
    largeCharts(
      regretCharts([{ run, name: "regret", color: COLOURS.score }]),
      bands.map((band) => bandChart(run, "Of each member and its ancestors", band)),
    ),
  );
}

function bandsSection(run, id, title, bands, logAbove) {
  if (!bands.length) return null;
  const charts = smallCharts(bands, (band) => bandChart(run, band.name, band, logAbove));
  return section(id, title, key(bandKey(run)), charts);
}

function hyperparametersSection(run) {
  const toCharts = ({ name, band, choices }) => [
    ...(band ? [bandChart(run, name, band, 8)] : []),
    ...(choices ? [choicesChart(run, name, choices)] : []),
  ];
  const anyChoices = run.evolved.some((own) => own.choices);
  const dots = anyChoices && keyEntry("members with a value, by area", COLOURS.median, "●");
  const fixed = `${counted(run.fixed.length, "hyperparameter")} that never changed`;
  return section(
    "hyperparameters",
    "Network size and hyperparameters",
    key(bandKey(run), dots),
    smallCharts([{ name: "weights", band: run.size }, ...run.evolved], toCharts),
    run.fixed.length > 0 && folded(fixed, table(["Hyperparameter", "Value"], run.fixed)),
  );
}
