// The nodes, top to bottom, in boxes by module. Each open module lays out its own children in rows.

function setUpGraph() {
  const [GAP, ROW_GAP, PAD, LINE] = [18, 32, 12, 14];
  const shared = new Map(plan.shared);
  const ruler = document.createElement("canvas").getContext("2d");
  const groups = [];
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
  const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b));
  const elements = (shape) => shape.reduce((a, b) => a * b, 1);

  function textWidth(text, pixels) {
    ruler.font = `${pixels}px ${getComputedStyle(document.body).fontFamily}`;
    return ruler.measureText(text).width;
  }

  function svg(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
    return fill(made, children);
  }

  // Boxes for nodes [first, end). A run of nodes under one module is a group, and its edges all point one way.
  const paths = plan.nodes.map((node) => node.name.split(".", 32));
  function boxesOf(first, end, depth) {
    const boxes = [];
    for (let start = first, stop; start < end; start = stop) {
      const part = paths[start][depth];
      for (stop = start + 1; stop < end && part !== undefined && paths[stop][depth] === part; ) stop++;
      const box = { first: start, end: stop, name: indexed(paths[start], depth) };
      if (stop - start > 1) {
        Object.assign(box, { name: indexed(paths[start].slice(0, depth + 1), depth), children: boxesOf(start, stop, depth + 1), open: false });
        groups.push(box);
      }
      boxes.push(box);
    }
    return boxes;
  }
  const root = { first: 0, end: plan.nodes.length, name: "", children: boxesOf(0, plan.nodes.length, 0), open: true };

  // The lines of text in a closed box, as [class, text].
  function caption(box) {
    const nodes = plan.nodes.slice(box.first, box.end);
    const kernels = nodes[0].kernels.slice(0, 2).join(", ") + (nodes[0].kernels.length > 2 ? ", …" : "");
    const lines = box.children ? [["name", `▸ ${box.name}`], ["detail", `${count(nodes.length)} nodes`]]
      : box.name ? [["name", box.name], ["detail", kernels]] : [["name", kernels || "view"]];
    const outputs = nodes.flatMap((node) => node.outputs);
    const marks = [
      ["shared", "shares", [...new Set(nodes.flatMap((node) => node.weights).filter((weight) => shared.has(weight)))]],
      ["dangled", "dangled:", outputs.filter((out) => out.dangled).map((out) => `${out.name} (${shapeText(out.shape)})`)],
      ["detail", "result:", outputs.filter((out) => !out.dangled && !out.readers.length).map((out) => shapeText(out.shape))],
    ];
    for (const [kind, word, names] of marks) {
      if (names.length) lines.push([kind, `${word} ${names[0]}${names.length > 1 ? ` and ${names.length - 1} more` : ""}`]);
    }
    return lines.filter(([, text]) => text);
  }

  // Edges between the children of a group, as a map from source to its targets and largest shape.
  // `entry` and `exit` stand for what is before and after the group.
  function edgesOf(group, entry, exit) {
    const owner = new Map();
    for (const child of group.children) for (let index = child.first; index < child.end; index++) owner.set(index, child);
    const edges = new Map();
    function connect(source, target, shape) {
      if (source === target) return;
      if (!edges.has(source)) edges.set(source, { shape, targets: new Set() });
      edges.get(source).targets.add(target);
      if (elements(shape) > elements(edges.get(source).shape)) edges.get(source).shape = shape;
    }
    for (const [index, box] of owner) {
      for (const [from, shape] of inputs[index]) connect(owner.get(from) ?? entry, box, shape);
      for (const { readers, shape } of plan.nodes[index].outputs) if (readers.at(-1) >= group.end) connect(box, exit, shape);
    }
    return edges;
  }
  const inputs = plan.nodes.map(() => []);
  plan.nodes.forEach((node, index) => {
    for (const output of node.outputs) for (const reader of output.readers) inputs[reader].push([index, output.shape]);
  });

  // Put every child in the row below its lowest source. The first and last rows hold only the entry and exit.
  function rowsOf(members, targetsOf) {
    members.forEach((box, index) => Object.assign(box, { row: Math.min(index, 1), sources: [] }));
    for (const box of members) {
      for (const target of targetsOf(box)) {
        target.row = Math.max(target.row, box.row + 1);
        target.sources.push(box);
      }
    }
    members.at(-1).row = most(members.slice(0, -1).map((box) => box.row)) + 1;
    // A box that nothing feeds, such as the labels, sits just above its first reader.
    for (const box of members.slice(1)) {
      if (!box.sources.length && targetsOf(box).length) box.row = least(targetsOf(box).map((target) => target.row)) - 1;
    }
    const rows = [];
    for (const box of members) (rows[box.row] ??= { boxes: [] }).boxes.push(box);
    return Array.from(rows, (row) => row ?? { boxes: [] });
  }

  // Centre each row on x = 0, with its boxes in the order of their sources so that few edges cross.
  function position(rows, top) {
    for (const row of rows) {
      for (const box of row.boxes) box.x = box.sources.length ? sum(box.sources.map((source) => source.x)) / box.sources.length : 1e9;
      row.boxes.sort((a, b) => a.x - b.x);
      row.right = -(sum(row.boxes.map((box) => box.width + GAP)) + GAP) / 2;
      for (const box of row.boxes) {
        Object.assign(box, { x: row.right + GAP + box.width / 2, y: top });
        row.right += GAP + box.width;
      }
      Object.assign(row, { top, bottom: top + most(row.boxes.map((box) => box.height)) });
      top = row.bottom + ROW_GAP;
    }
  }

  // The path of every edge. One that skips rows takes a lane to their right, and the shortest take the nearest.
  function route(members, targetsOf, rows) {
    const reach = (box) => most(targetsOf(box).map((target) => target.row - box.row));
    const bend = (x0, y0, x1, y1) => `M${x0},${y0}C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2 - 4} ${x1},${y1 - 5}v5`;
    let path = "";
    for (const box of members.filter(reach).sort((a, b) => reach(a) - reach(b))) {
      const [below, skipped] = [rows[box.row].bottom, rows.slice(box.row + 1, box.row + reach(box))];
      const lane = most(skipped.map((row) => row.right)) + 14;
      for (const row of skipped) row.right = lane;
      path += `M${box.x},${box.y + box.height}V${below}`;
      if (skipped.length) path += `${bend(box.x, below, lane, skipped[0].top)}V${skipped.at(-1).bottom}`;
      for (const target of targetsOf(box)) path += bend(target.row > box.row + 1 ? lane : box.x, rows[target.row - 1].bottom, target.x, target.y);
    }
    return path;
  }

  function drawClosed(box) {
    const lines = caption(box);
    box.width = Math.max(70, ...lines.map(([kind, text]) => textWidth(text, kind === "name" ? 12 : 10.5) + 24));
    box.height = lines.length * LINE + 12;
    const marked = lines.some(([kind]) => kind === "shared") ? " shared" : "";
    return frame(box, (box.children ? "closed" : "leaf") + marked,
      lines.map(([kind, text], index) => svg("text", { class: kind, x: box.width / 2, y: 17 + index * LINE }, text)));
  }

  function drawOpen(group) {
    const [entry, exit] = [{ width: 0, height: 0 }, { width: 0, height: 0 }];
    const [members, edges] = [[entry].concat(group.children, exit), edgesOf(group, entry, exit)];
    const targetsOf = (box) => [...(edges.get(box)?.targets ?? [])];
    const drawn = group.children.map((child) => (child.open ? drawOpen(child) : drawClosed(child)));
    const rows = rowsOf(members, targetsOf);
    position(rows, group === root ? 2 - ROW_GAP : 0);
    const parts = [svg("path", { d: route(members, targetsOf, rows) })];
    let half = Math.max(most(rows.map((row) => row.right)), textWidth(`▾ ${group.name}`, 12) + 8);
    group.children.forEach((box, index) => {
      drawn[index].setAttribute("transform", `translate(${box.x - box.width / 2},${box.y})`);
      parts.push(drawn[index]);
      if (box.sources.length && !box.open) parts.push(svg("path", { class: "arrow", d: `M${box.x},${box.y}l-3.5,-6h7z` }));
      if (!edges.has(box)) return;
      const shape = shapeText(edges.get(box).shape);
      parts.push(svg("text", { class: "shape", x: box.x - 7, y: box.y + box.height + 13 }, shape));
      half = Math.max(half, 7 + textWidth(shape, 10.5) - box.x);
    });
    Object.assign(group, { width: 2 * (half + PAD), height: exit.y });
    const inside = fill(svg("g", { transform: `translate(${group.width / 2},0)` }), parts);
    return group === root ? inside : frame(group, "open", [svg("text", { x: 10, y: 18 }, `▾ ${group.name}`), inside]);
  }

  function frame(box, kind, content) {
    const rect = svg("rect", { width: box.width, height: box.height });
    const node = plan.nodes[box.first];
    const partitioned = !box.children && node.partition !== null;
    if (partitioned) rect.style.setProperty("--partition", plan.partitions.at(node.partition % plan.partitions.length));
    rect.onclick = () => {
      hideTooltip();
      if (box.children) {
        box.open = !box.open;
        draw();
      } else {
        searchFor(partitioned ? node.name.replace(/@\d+$/, "") : node.name);
        byId("search").scrollIntoView({ behavior: "smooth" });
      }
    };
    if (!box.children) {
      rect.onpointerleave = hideTooltip;
      rect.onpointermove = (event) => showTooltip(event, node.name, [
        ...(partitioned ? [["partition", `${node.partition}`]] : []),
        ["runs", node.kernels.join(", ")],
        ...node.weights.slice(0, 8).map((name) => ["weight", shared.has(name) ? `${name}, shared by ${shared.get(name).slice(0, 8).join(", ")}` : name]),
        ...node.outputs.slice(0, 8).map((out) => [out.dangled ? "dangled" : "output", `${out.name} ${shapeText(out.shape)}`]),
      ]);
    }
    return fill(svg("g", { class: `box ${kind}${partitioned ? " partitioned" : ""}` }), [rect].concat(content));
  }

  function draw() {
    byId("graph").replaceChildren(drawOpen(root));
    byId("graph").setAttribute("width", root.width);
    byId("graph").setAttribute("height", root.height);
  }

  function openAll(open) {
    for (const group of groups) group.open = open;
    draw();
  }
  byId("expand").onclick = () => openAll(true);
  byId("collapse").onclick = () => openAll(false);

  // Start with the wrappers open: the modules that hold most of the model.
  for (const group of groups) group.open = group.end - group.first > plan.nodes.length / 2;
  draw();
}
