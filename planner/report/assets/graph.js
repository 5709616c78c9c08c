// The nodes, top to bottom, in boxes by module. Each open module lays out its own children in rows.

function setUpGraph() {
  const [GAP, ROW_GAP, PAD, HEADER, LINE] = [18, 32, 14, 26, 14];
  const shared = new Map(plan.shared);
  const ruler = document.createElement("canvas").getContext("2d");
  const groups = [];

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
      const box = { first: start, end: stop, name: paths[start].slice(depth).join(".") };
      if (stop - start > 1) {
        Object.assign(box, { name: part, children: boxesOf(start, stop, depth + 1), open: false });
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

  // Edges between the children of a group, as a map from source to its shape and targets. `entry` stands for the outside.
  function edgesOf(group, entry) {
    const owner = new Map();
    for (const child of group.children) for (let index = child.first; index < child.end; index++) owner.set(index, child);
    const edges = new Map();
    for (let index = group.first; index < group.end; index++) {
      const target = owner.get(index);
      for (const [from, shape] of inputs[index]) {
        const source = owner.get(from) ?? entry;
        if (source === target) continue;
        if (!edges.has(source)) edges.set(source, { shape, targets: new Set() });
        edges.get(source).targets.add(target);
        if (source !== entry) edges.get(source).shape = shape;
      }
    }
    return edges;
  }
  const inputs = plan.nodes.map(() => []);
  plan.nodes.forEach((node, index) => {
    for (const output of node.outputs) for (const reader of output.readers) inputs[reader].push([index, output.shape]);
  });

  // Put every child in the row below its lowest source. An edge that skips rows gets a narrow lane in each of them.
  function rowsOf(group, entry, edges) {
    const members = [entry, ...group.children];
    for (const box of members) Object.assign(box, { row: box === entry ? 0 : 1, above: [] });
    const targetsOf = (box) => [...(edges.get(box)?.targets ?? [])];
    for (const box of members) for (const target of targetsOf(box)) target.row = Math.max(target.row, box.row + 1);
    // A box that nothing feeds, such as the labels, sits just above its first reader.
    const fed = new Set(members.flatMap(targetsOf));
    for (const box of group.children) {
      if (!fed.has(box) && edges.has(box)) box.row = targetsOf(box).reduce((row, target) => Math.min(row, target.row), Infinity) - 1;
    }
    const rows = [];
    const add = (box) => (rows[box.row] ??= []).push(box);
    members.forEach(add);
    for (const box of members) {
      let tail = box;
      for (const target of targetsOf(box).sort((a, b) => a.row - b.row)) {
        while (tail.row < target.row - 1) add((tail = { lane: true, row: tail.row + 1, width: 0, height: 0, above: [tail] }));
        target.above.push(tail);
      }
    }
    return rows.filter(Boolean);
  }

  // Boxes go under the boxes that feed them, and lanes keep to their side, which keeps the main path straight.
  function spread(row) {
    const wanted = (box) => {
      const solid = box.above.filter((source) => !source.lane);
      const sources = solid.length ? solid : box.above;
      return sources.length ? sources.reduce((sum, source) => sum + source.x, 0) / sources.length : Infinity;
    };
    for (const box of row) box.x = wanted(box);
    row.sort((a, b) => a.x - b.x || Boolean(a.lane) - Boolean(b.lane) || 0);
    let edge = 0;
    const packed = row.map((box) => (edge += box.width + GAP) - GAP - box.width / 2);
    const anchors = row.map((box, index) => [box, box.x - packed[index]]).filter(([box]) => !box.lane && isFinite(box.x));
    const shift = anchors.length ? anchors.reduce((sum, [, move]) => sum + move, 0) / anchors.length : -packed[0];
    row.forEach((box, index) => {
      const outermost = box.lane && row.slice(index).every((other) => other.lane);
      const previous = index ? row[index - 1].x + row[index - 1].width / 2 + GAP + box.width / 2 : -Infinity;
      box.x = Math.max(packed[index] + shift, outermost ? box.x : -Infinity, previous);
    });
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
    const entry = { width: 0, height: 0 };
    const edges = edgesOf(group, entry);
    const drawn = group.children.map((child) => (child.open ? drawOpen(child) : drawClosed(child)));
    const rows = rowsOf(group, entry, edges);
    let [bottom, left, right] = [-ROW_GAP + (group === root ? -ROW_GAP + 4 : 0), 0, 0];
    for (const row of rows) {
      spread(row);
      const [top, height] = [bottom + ROW_GAP, row.reduce((most, box) => Math.max(most, box.height), 0)];
      for (const box of row) {
        Object.assign(box, { y: top, rowBottom: top + height });
        box.shape = box !== entry && edges.has(box) ? shapeText(edges.get(box).shape) : "";
        left = Math.min(left, box.x - box.width / 2);
        right = Math.max(right, box.x + box.width / 2, box.shape ? box.x + 8 + textWidth(box.shape, 10.5) : 0);
      }
      bottom = top + height;
    }
    // The group is centred on its entry, so that the edge from outside runs straight in.
    const half = Math.max(-left, right, textWidth(`▾ ${group.name}`, 12) + 8) + PAD;
    Object.assign(group, { width: 2 * half, height: Math.max(bottom, HEADER) + PAD });
    const content = group === root ? [] : [svg("text", { x: 10, y: 18 }, `▾ ${group.name}`)];
    let [lines, arrows] = ["", ""];
    for (const box of rows.flat()) {
      box.x += half;
      for (const from of box.above) {
        const middle = (from.rowBottom + box.y) / 2;
        lines += `M${from.x},${from.y + from.height}V${from.rowBottom}C${from.x},${middle} ${box.x},${middle - 4} ${box.x},${box.y - 4}v4`;
      }
      if (box.above.length && !box.lane && !box.open) arrows += `M${box.x},${box.y}l-3.5,-6h7z`;
      if (box.shape) content.push(svg("text", { class: "shape", x: box.x + 7, y: box.y + box.height + 13 }, box.shape));
    }
    group.children.forEach((box, index) => drawn[index].setAttribute("transform", `translate(${box.x - box.width / 2},${box.y})`));
    const all = [svg("path", { d: lines }), svg("path", { class: "arrow", d: arrows })].concat(drawn, content);
    return group === root ? fill(svg("g", {}), all) : frame(group, "open", all);
  }

  function frame(box, kind, content) {
    const rect = svg("rect", { width: box.width, height: box.height });
    const node = plan.nodes[box.first];
    rect.onclick = () => {
      hideTooltip();
      if (box.children) {
        box.open = !box.open;
        draw();
      } else {
        searchFor(node.name);
        byId("search").scrollIntoView({ behavior: "smooth" });
      }
    };
    if (!box.children) {
      rect.onpointerleave = hideTooltip;
      rect.onpointermove = (event) => showTooltip(event, node.name, [
        ["runs", node.kernels.join(", ")],
        ...node.weights.slice(0, 8).map((name) => ["weight", shared.has(name) ? `${name}, shared by ${shared.get(name).slice(0, 8).join(", ")}` : name]),
        ...node.outputs.slice(0, 8).map((out) => [out.dangled ? "dangled" : "output", `${out.name} ${shapeText(out.shape)}`]),
      ]);
    }
    return fill(svg("g", { class: `box ${kind}` }), [rect].concat(content));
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
