// Who descends from whom. A `position` counts the run's generations from 0.

class Family {
  constructor(run) {
    Object.assign(this, run.family);
    this.generation = run.generation;
    this.members = new Map(run.family.members.map((member) => [member.index, member]));
  }

  /** The tracks that hold a member. A smaller generation leaves some empty. */
  taken(position) {
    return this.tracks[position].flatMap((index, track) => (index === null ? [] : track));
  }

  /** A member as it was in one generation. */
  node(position, track) {
    const member = this.members.get(this.tracks[position][track]);
    const before = this.tracks[position - 1] ?? [];
    const born = !before.includes(member.index);
    const fitness = this.fitness[position][track];
    const all = this.taken(position).map((own) => this.fitness[position][own]);
    const beats = (a, b) => a !== null && (b === null || a > b);
    return {
      position,
      track,
      member,
      born,
      fitness,
      generation: this.generation[position],
      among: all.length,
      rank: 1 + all.filter((other) => beats(other, fitness)).length,
      beaten: all.filter((other) => beats(fitness, other)).length,
      trackBefore: before.indexOf(born ? (member.parent ?? -1) : member.index),
    };
  }

  /** The champion's ancestor in each generation, and at last the champion. */
  ancestors() {
    return this.line.flatMap((track, i) => (track === null ? [] : this.node(i, track)));
  }

  /** Undefined if that member was not alive then. */
  fitnessOf(index, position) {
    return this.fitness[position][this.tracks[position].indexOf(index ?? -1)];
  }

  /** Its size and searched hyperparameters, several to a line. */
  traits(member) {
    const lines = [`${brief(member.size)} weights`];
    for (const [i, name] of this.searched.entries()) {
      const trait = `${name} ${member.values[i]}`;
      lines.push(lines.at(-1).length + trait.length < 44 ? `${lines.pop()}, ${trait}` : trait);
    }
    return lines;
  }
}

function origin(member) {
  if (member.fresh) return "a fresh start";
  return member.parent === null ? "of the first generation" : `a copy of member ${member.parent}`;
}

function standing({ rank, beaten, among }) {
  return `${rank} of ${among}${rank + beaten < among ? ", tied" : ""}`;
}

function lineSection(run, family) {
  const ancestors = family.ancestors();
  if (!ancestors.length) return null;
  return section(
    "line",
    "The champion's line",
    element("p", {}, story(ancestors)),
    largeCharts(birthsTable(family, ancestors), valuesTable(run, family, ancestors)),
  );
}

function story(ancestors) {
  const [founder, champion] = [ancestors[0], ancestors.at(-1)];
  const copies = ancestors.filter((node) => node.born).length - 1;
  const margins = ancestors.map((node) => node.beaten - (node.rank - 1));
  const ahead = margins.filter((margin) => margin > 0).length;
  const level = margins.filter((margin) => margin === 0).length;
  return [
    `The champion is member ${champion.member.index}, as it was in generation`,
    `${brief(champion.generation)}.`,
    copies
      ? `It descends from member ${founder.member.index} through ${counted(copies, "mutation")}.`
      : "It has lived since the first generation, with the settings that it began with.",
    `Its line was ahead of the middle rank in ${brief(ahead)} of`,
    `${counted(ancestors.length, "generation")}${level ? `, and level in ${brief(level)}` : ""}.`,
  ].join(" ");
}

function birthsTable(family, ancestors) {
  const births = ancestors.filter((node) => node.born);
  const rows = births.map((node) => {
    const { index, parent, fresh, changes } = node.member;
    const parents = family.fitnessOf(parent, node.position);
    return [
      brief(node.generation),
      String(index),
      (parent === null ? [fresh ? "fresh start" : "first generation", ...changes] : changes).join("\n") || "no change",
      briefFitness(node.fitness),
      parents === undefined ? "" : briefFitness(parents),
      standing(node).replaceAll(" of ", "\u00a0of\u00a0"),
    ];
  });
  return element(
    "div",
    {},
    table(["Generation", "Member", "Change", "Fitness", "Parent's", "Rank"], rows),
    births.length > 1 &&
      note("A copy and its parent are compared on a few episodes, so one gap may well be luck."),
  );
}

function valuesTable(run, family, ancestors) {
  const [founder, champion] = [ancestors[0].member, ancestors.at(-1).member];
  const columns = [
    ["Starting value", family.node(0, 0).member],
    ...(founder === champion ? [] : [["First ancestor", founder]]),
    ["Champion", champion],
  ];
  const row = (name, valueOf) => [name, ...columns.map(([, member]) => valueOf(member))];
  const rows = [
    ...family.searched.map((name, i) => row(name, (member) => member.values[i])),
    row("weights", (member) => brief(member.size)),
  ];
  return element(
    "div",
    {},
    table(["", ...columns.map(([title]) => title)], rows),
    folded("The champion's weight matrices", table(["Network", "Shapes"], run.shapes)),
  );
}
