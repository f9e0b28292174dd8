// Elements and text. A string given to `element` always becomes a text node, never markup.
"use strict";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

const note = (text) => element("p", { className: "note" }, text);
const notice = (text) => element("p", { className: "notice" }, text);

function heading(tag, title, aside) {
  return element(tag, {}, title, aside && " ", aside && element("small", {}, aside));
}

function section(id, title, ...children) {
  return element("section", { id }, heading("h2", title), ...children);
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const head = element("thead", {}, row("th", headings));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("div", { className: "scroll" }, element("table", {}, head, body));
}

function folded(title, content) {
  return element("details", {}, element("summary", {}, title), content);
}

function slider(label, last, value, onChange) {
  const input = element("input", { type: "range", min: 0, max: last, ariaLabel: label });
  input.value = value;
  input.addEventListener("input", () => onChange(input.valueAsNumber));
  return input;
}

/** An entry of a key. `look` is a class of page.css, or else a character to show. */
function keyEntry(text, colour, look) {
  const mark = element("i", look.length > 1 ? { className: look } : { textContent: look });
  mark.style.color = colour;
  return element("span", {}, mark, text);
}

const key = (...entries) => element("div", { className: "key" }, ...entries);

/** Plotly reads tags and entities in any text that it is given. */
function escaped(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function clipped(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function brief(value) {
  if (value !== 0 && Math.abs(value) < 1e-5) return value.toExponential(2);
  return (Math.abs(value) >= 1000 ? WHOLE : FOUR_DIGITS).format(value);
}

const counted = (count, noun) => `${brief(count)} ${noun}${count === 1 ? "" : "s"}`;
const briefFitness = (value) => (value === null ? "diverged" : brief(value));

/** The unit in which this many seconds are easiest to read. */
function timeUnit(seconds) {
  if (seconds >= 3 * 3600) return { name: "hours", symbol: "h", seconds: 3600 };
  if (seconds >= 600) return { name: "minutes", symbol: "min", seconds: 60 };
  return { name: "seconds", symbol: "s", seconds: 1 };
}

function duration(seconds) {
  const unit = timeUnit(seconds);
  return `${brief(Number((seconds / unit.seconds).toPrecision(3)))} ${unit.symbol}`;
}
