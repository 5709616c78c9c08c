// The plan, what the reader has selected, and small helpers. Text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const steps = plan.steps.map(([kernel, node, phase, source, tiles]) => ({ kernel, node, phase, source, tiles }));
const stepCount = Math.max(steps.length, 1);
const blocks = plan.blocks.map(([index, offset, start, stop, kind, inPlace]) => ({
  tensor: plan.tensors[index], offset, start, stop, kind, inPlace, source: steps[start]?.source ?? "", found: true,
}));
const selection = { step: plan.peakStep, query: "", block: null };

const label = (key) => plan.legend[key][0];
const colour = (key) => plan.legend[key][1];
const count = (number) => number.toLocaleString("en");
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const shapeText = (shape) => shape.join("×") || "scalar";
const lifespanText = (block) => `${count(block.start)}–${count(block.stop - 1)}`;

function sizeText(bytes) {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, units.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(power ? 2 : 0))} ${units[power]}`;
}

// A module's path from `depth` on. A bare index says little, so it keeps the name of its list.
const indexed = (path, depth) => path.slice(depth && /^\d+$/.test(path[depth]) ? depth - 1 : depth).join(".");

function stepText(index) {
  const step = steps[index];
  return step ? [step.node, plan.passes.length && label(step.phase), step.kernel].filter(Boolean).join(" · ") : "";
}

function element(tag, { style, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children);
  return made;
}

// Takes any number of children, which spreading them into one call would not.
function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
  return parent;
}

const swatch = (key) => element("i", { className: "swatch", style: { background: colour(key) } });
const legendItem = (key, ...more) => element("span", {}, swatch(key), label(key), ...more);

function matches(tensor, source) {
  const texts = [tensor.name, tensor.node, source, ...tensor.views];
  return !selection.query || texts.some((text) => text.toLowerCase().includes(selection.query));
}

function showTooltip(event, heading, rows) {
  const tooltip = byId("tooltip");
  const pairs = rows.filter(([, value]) => value).flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]);
  tooltip.replaceChildren(element("strong", {}, heading), element("dl", {}, ...pairs));
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(at + 16 + size > room ? at - 16 - size : at + 16, 0);
  tooltip.style.left = "0";
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth - 16)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

// Parts of the page redraw when they hear "step", "query", "block" or "theme".
const announce = (change) => document.dispatchEvent(new Event(`plan:${change}`));
const listen = (changes, redraw) => changes.forEach((change) => document.addEventListener(`plan:${change}`, redraw));

function select(key, value) {
  if (selection[key] === value) return;
  selection[key] = value;
  announce(key);
}

function searchFor(text) {
  byId("search").value = text;
  byId("search").dispatchEvent(new Event("input"));
}
