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
  const shown = (value) =>
    typeof value === "string" ? value : typeof value === "number" ? brief(value) : "not finite";
  const listed = (notes) => {
    const entries = Object.entries(notes ?? {}).map(([name, value]) => `${name} ${shown(value)}`);
    return entries.length ? ` (${clipped(entries.join(", "), 400)})` : "";
  };
  const bestFirst = [...samples].sort((a, b) => b.reward - a.reward);
  const cards = bestFirst.flatMap(({ prompt, completion, reward, notes }, i) => [
    prompt !== bestFirst[i - 1]?.prompt && card("sample prompt", "Prompt", prompt),
    card("sample", `Reward ${shown(reward)}${listed(notes)}`, completion),
  ]);
  return [heading("h3", `Generation ${brief(generation)}`, source), ...cards.filter(Boolean)];
}
