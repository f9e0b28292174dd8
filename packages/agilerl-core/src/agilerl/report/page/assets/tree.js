// The family tree. Only a window of generations is drawn, since SVG slows with every node.

const MOST_NODES = 2500;
const LEAST_COLUMN_PIXELS = 11;
const TREE_MARGIN = { l: 10, r: 90, t: 10, b: 40 };
const SHADES = [[0, "#e3ecc4"], [0.35, "#7cc7b4"], [0.7, "#2f7fb8"], [1, "#14235f"]];
const SHADE_BAR = { thickness: 10, outlinewidth: 0, lenmode: "pixels", len: 100 };

function treeSection(run, family) {
  const count = run.generation.length;
  const trackPixels = Math.max(11, Math.min(32, 700 / run.population));
  const room = 26 / trackPixels; // in tracks, for a label at the top or the bottom
  const plot = element("div", { className: "plot" });
  // Plotly shows no hover label at all if it is taller than the chart.
  const linesOf = (member) => 3 + member.changes.length + family.traits(member).length;
  const tallest = 17 * most([...family.members.values()].map(linesOf));
  const height = Math.max(tallest, (run.population - 1 + 2 * room) * trackPixels);
  plot.style.height = `${height + TREE_MARGIN.t + TREE_MARGIN.b}px`;

  // The window opens on the champion, with a little of what came after.
  let end = Math.min(count, (family.ancestors().at(-1)?.position ?? count) + 4);
  const span = element("span");
  // Rank comes first, since the luck of a generation's episodes moves all its members' fitness.
  const shade = element("select", {}, ["rank", "fitness"].map((name) => new Option(name)));
  const mover = slider("The last generation shown", count, end, (value) => {
    end = value;
    redraw();
  });

  function redraw() {
    const width = plot.clientWidth - TREE_MARGIN.l - TREE_MARGIN.r;
    const fitting = Math.min(MOST_NODES / run.population, width / LEAST_COLUMN_PIXELS);
    const size = Math.min(count, Math.max(2, Math.floor(fitting)));
    const first = Math.max(0, end - size);
    Object.assign(mover, { min: size, hidden: size === count });
    const [from, to] = [run.generation[first], run.generation[first + size - 1]];
    span.textContent = size === count ? "" : `Generations ${brief(from)} to ${brief(to)}`;

    const nodes = family.tracks
      .slice(first, first + size)
      .flatMap((_, i) => family.taken(first + i).map((track) => family.node(first + i, track)));
    const pixels = Math.max(7, Math.min(13, 0.62 * Math.min(trackPixels, width / size)));
    const onLine = nodes.filter((node) => family.line[node.position] === node.track);
    const traces = [
      edges("descent", family, nodes, { color: COLOURS.edge, width: trackPixels < 20 ? 0.5 : 1 }),
      edges("champion's line", family, onLine, { color: COLOURS.line, width: 4 }),
      memberMarkers(run, family, nodes, shade.value, pixels),
    ];
    return draw(plot, traces, {
      margin: TREE_MARGIN,
      hovermode: "closest",
      xaxis: { ...generationAxis(size), range: [from - 0.6, to + 0.6], showgrid: false },
      yaxis: { visible: false, range: [run.population - 1 + room, -room] },
      annotations: lineLabels(onLine, width / size),
    });
  }
  undrawn.push(redraw);
  shade.addEventListener("change", redraw);
  window.addEventListener("resize", redraw);

  const anyDiverged = family.fitness.some((row, i) =>
    family.taken(i).some((track) => row[track] === null),
  );
  return section(
    "tree",
    "Family tree",
    key(
      keyEntry("a member that went on", COLOURS.median, "●"),
      keyEntry("a mutated copy (hover for the change)", COLOURS.median, "◆"),
      anyDiverged && keyEntry("diverged", COLOURS.score, "✕"),
      keyEntry("champion's line", COLOURS.line, "stroke"),
      keyEntry("champion", COLOURS.line, "★"),
      element("label", {}, "shaded by ", shade),
    ),
    element("div", { className: "controls" }, span, mover),
    plot,
  );
}

function edges(name, family, nodes, line) {
  const linked = nodes.filter((node) => node.trackBefore >= 0);
  return {
    type: "scatter",
    mode: "lines",
    name,
    x: linked.flatMap((node) => [family.generation[node.position - 1], node.generation, null]),
    y: linked.flatMap((node) => [node.trackBefore, node.track, null]),
    line,
    hoverinfo: "skip",
  };
}

function memberMarkers(run, family, nodes, shade, pixels) {
  const isChampion = ({ generation, member }) =>
    generation === run.champion?.generation && member.index === run.champion.index;
  function look(node) {
    const onLine = family.line[node.position] === node.track;
    const rim = onLine ? { rim: COLOURS.line, width: 2 } : { rim: "#7d8796", width: 0.5 };
    if (isChampion(node)) return { ...rim, symbol: "star", size: 1.3 * pixels + 8 };
    if (node.fitness === null) return { rim: COLOURS.score, width: 2, symbol: "x-thin", size: 7 };
    const copy = node.born && node.member.parent !== null;
    const size = (copy ? 1 : 0.85) * (onLine ? Math.max(pixels, 11) : pixels);
    return { ...rim, symbol: copy ? "diamond" : "circle", size };
  }
  const looks = nodes.map(look);
  return {
    type: "scatter",
    mode: "markers",
    name: "members",
    x: nodes.map((node) => node.generation),
    y: nodes.map((node) => node.track),
    hovertext: nodes.map((node) => hoverText(family, node)),
    hoverinfo: "text",
    marker: {
      symbol: looks.map((own) => own.symbol),
      size: looks.map((own) => own.size),
      line: { color: looks.map((own) => own.rim), width: looks.map((own) => own.width) },
      opacity: 1,
      colorscale: SHADES,
      ...(shade === "rank" ? shadesOfRank(nodes, run.population) : shadesOfFitness(nodes)),
    },
  };
}

function shadesOfRank(nodes, population) {
  const ticks = { tickvals: [-population, -1], ticktext: ["worst", "best"] };
  const color = nodes.map((node) => -node.rank);
  return { color, cmin: -population, cmax: -1, colorbar: { ...SHADE_BAR, ...ticks } };
}

function shadesOfFitness(nodes) {
  const color = nodes.map((node) => node.fitness);
  const sorted = known(color).sort((a, b) => a - b);
  // A few disastrous scores would leave all the others one shade.
  const cmin = sorted[Math.floor(0.05 * sorted.length)];
  return { color, cmin, cmax: sorted.at(-1), colorbar: { ...SHADE_BAR } };
}

function hoverText(family, node) {
  const { member, generation, fitness, born } = node;
  const plain = (text) => escaped(clipped(text, 70));
  return [
    `<b>Member ${member.index}</b>, ${origin(member)}`,
    ...member.changes.map((change) => (born ? `<b>${plain(change)}</b>` : plain(change))),
    `generation ${generation}`,
    `fitness ${briefFitness(fitness)}, rank ${standing(node)}`,
    ...family.traits(member).map(plain),
  ].join("<br>");
}

/** A word for each mutation on the champion's line, as far as there is room. */
function lineLabels(onLine, columnPixels) {
  const labels = [];
  for (const { born, member, generation, track, trackBefore } of onLine) {
    if (!born || !member.label) continue;
    const text = clipped(member.label, 20);
    const touches = (other) =>
      Math.abs(other.track - track) < 2 &&
      (generation - other.generation) * columnPixels < 3.6 * (text.length + other.text.length);
    if (!labels.some(touches)) labels.push({ generation, track, text, below: track > trackBefore });
  }
  return labels.map(({ generation, track, text, below }) => ({
    x: generation,
    y: track,
    text: escaped(text),
    showarrow: false,
    yshift: below ? -16 : 16, // away from the edge that arrives
    borderpad: 0,
    bgcolor: "rgba(255, 255, 255, 0.85)",
    font: { color: "#b84405", size: 11 },
  }));
}
