// A language model's completions: the earliest, beside those of a chosen generation.

function samplesSection(run) {
  const [earliest, ...later] = run.samples;
  if (!earliest) return null;
  const chosen = element("div");
  const show = (index) => chosen.replaceChildren(...completions(later[index]));
  const crowned = later.findIndex((own) => own.generation === run.champion?.generation);
  const index = crowned < 0 ? later.length - 1 : crowned;
  if (later.length) show(index);
  const mover = later.length > 1 && slider("The generation shown", later.length - 1, index, show);
  return section(
    "samples",
    "Completions",
    note("Sampled in training: the best and the worst of one batch or group."),
    mover && element("label", { className: "controls" }, "The later generation", mover),
    largeCharts(element("div", {}, completions(earliest)), chosen),
  );
}

function completions({ generation, member, on_line: onLine, samples }) {
  const source = `member ${member}, ${onLine ? "on the champion's line" : "the fittest"}`;
  const card = (className, title, text) =>
    element("div", { className }, note(title), element("pre", {}, text));
  const bestFirst = [...samples].sort((a, b) => b.reward - a.reward);
  const cards = bestFirst.flatMap(({ prompt, completion, reward }, i) => [
    prompt !== bestFirst[i - 1]?.prompt && card("sample prompt", "Prompt", prompt),
    card("sample", `Reward ${reward === null ? "not finite" : brief(reward)}`, completion),
  ]);
  return [heading("h3", `Generation ${brief(generation)}`, source), ...cards.filter(Boolean)];
}
