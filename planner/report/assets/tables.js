// What is alive at the selected step: tensor by tensor, and added up by module.

const ROWS_AT_ONCE = 100;
const outside = plan.tensors.filter((tensor) => tensor.outside)
  .map((tensor) => ({ tensor, kind: tensor.role, start: 0, stop: stepCount, source: "" }));

// A tensor written in place is left out at that step, because its bytes are still counted under the one it overwrites.
const aliveNow = () => blocks.filter((block) => block.start + block.inPlace <= selection.step && selection.step < block.stop);
const cell = (numeric, ...content) => element("td", { className: numeric ? "number" : "" }, ...content);

// Long tables grow on request, so that selecting a step stays quick.
function rowsInBatches(items, makeRow) {
  const rows = items.slice(0, ROWS_AT_ONCE).map(makeRow);
  if (items.length <= ROWS_AT_ONCE) return rows;
  const onclick = () => more.replaceWith(...rowsInBatches(items.slice(ROWS_AT_ONCE), makeRow));
  const button = element("button", { className: "note", onclick }, `Show more (${count(items.length - ROWS_AT_ONCE)} left)`);
  const more = element("tr", {}, element("td", { colSpan: 7 }, button));
  return [...rows, more];
}

function setUpAliveTable() {
  const columns = [
    { name: "tensor", key: (row) => row.tensor.name },
    { name: "size", key: (row) => row.tensor.bytes, text: (row) => sizeText(row.tensor.bytes), numeric: true },
    { name: "shape", key: (row) => shapeText(row.tensor.shape) },
    { name: "type", key: (row) => row.tensor.dtype },
    { name: "role", key: (row) => label(row.kind) },
    { name: "steps", key: (row) => row.stop - row.start, text: lifespanText, numeric: true },
    { name: "source", key: (row) => row.source, text: (row) => row.source.split("/").pop() },
  ];
  const collator = new Intl.Collator("en", { numeric: true });
  let [sorted, descending] = [columns[1], true];

  function heading(column) {
    const onclick = () => {
      [sorted, descending] = [column, column === sorted ? !descending : Boolean(column.numeric)];
      draw();
    };
    const ariaSort = column !== sorted ? null : descending ? "descending" : "ascending";
    return element("th", { className: column.numeric ? "number" : "", ariaSort }, element("button", { onclick }, column.name));
  }

  function line(row) {
    const cells = columns.map((column) => cell(column.numeric, (column.text ?? column.key)(row)));
    cells[0].prepend(swatch(row.kind));
    return element("tr", {
      title: [row.tensor.name, row.source].join("\n"),
      onpointerenter: () => select("block", row.tensor.outside ? null : row),
      onpointerleave: () => select("block", null),
    }, ...cells);
  }

  function draw() {
    const rows = aliveNow().filter((block) => block.found)
      .concat(byId("outside").checked ? outside.filter((row) => matches(row.tensor, "")) : []);
    const compare = sorted.numeric ? (a, b) => a - b : collator.compare;
    rows.sort((a, b) => compare(sorted.key(a), sorted.key(b)) * (descending ? -1 : 1));
    const bytes = rows.reduce((sum, row) => sum + row.tensor.bytes, 0);
    const where = `step ${count(selection.step)}${selection.step === plan.peakStep ? " (the peak)" : ""}`;
    byId("alive-title").textContent = `Alive at ${where}: ${sizeText(bytes)}${selection.query ? " found" : ""}`;
    byId("alive-step").textContent = stepText(selection.step);
    byId("alive").replaceChildren(
      element("thead", {}, element("tr", {}, ...columns.map(heading))),
      element("tbody", {}, ...rowsInBatches(rows, line)));
  }

  byId("outside").onchange = draw;
  byId("to-peak").onclick = () => select("step", plan.peakStep);
  listen(["step", "query"], draw);
  draw();
}

function setUpModuleTable() {
  const headings = ["alive in arena", "weights", "state", "total"];
  const newModule = (name, parent) => ({ name, parent, children: new Map(), totals: [0, 0, 0, 0], open: false });
  const root = newModule("all", null);
  const modules = [root];
  const byNode = new Map();
  for (const { node } of plan.tensors) {
    if (byNode.has(node)) continue;
    let module = root;
    const path = node ? node.split(".", 32) : [];
    for (const [depth, name] of path.entries()) {
      if (!module.children.has(name)) {
        modules.push(newModule(indexed(path.slice(0, depth + 1), depth), module));
        module.children.set(name, modules.at(-1));
      }
      module = module.children.get(name);
    }
    byNode.set(node, module);
  }

  function addUp() {
    for (const module of modules) module.totals.fill(0);
    for (const { tensor } of aliveNow().concat(outside)) {
      const column = { weight: 1, buffer: 1, optimizer_state: 2 }[tensor.role] ?? (tensor.outside ? null : 0);
      for (let module = byNode.get(tensor.node); module && column !== null; module = module.parent) {
        module.totals[column] += tensor.bytes;
        module.totals[3] += tensor.bytes;
      }
    }
  }

  const ranked = (module) => [...module.children.values()].filter((child) => child.totals[3]).sort((a, b) => b.totals[3] - a.totals[3]);
  const visible = (module, depth) => [[module, depth], ...(module.open ? ranked(module).flatMap((child) => visible(child, depth + 1)) : [])];

  function line([module, depth]) {
    const onclick = () => {
      module.open = !module.open;
      draw();
    };
    const name = module.children.size
      ? element("button", { onclick, ariaExpanded: String(module.open) }, `${module.open ? "▾" : "▸"} ${module.name}`)
      : module.name;
    const indent = { paddingLeft: `${depth * 12 + (module.children.size ? 0 : 10)}px` };
    return element("tr", {}, element("td", { style: indent }, name), ...module.totals.map((bytes) => cell(true, bytes ? sizeText(bytes) : "")));
  }

  function draw() {
    addUp();
    const head = [element("th", {}, "module"), ...headings.map((name) => element("th", { className: "number" }, name))];
    byId("modules").replaceChildren(
      element("thead", {}, element("tr", {}, ...head)),
      element("tbody", {}, ...rowsInBatches(visible(root, 0), line)));
  }

  // Start with the way open to where most of the memory is.
  addUp();
  for (let module = root; module?.totals[3] > root.totals[3] / 2; module = ranked(module)[0]) module.open = true;
  listen(["step"], draw);
  draw();
}
