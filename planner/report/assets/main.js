// Start the parts of the page, and connect the search box and the theme.

byId("search").oninput = () => {
  selection.query = byId("search").value.trim().toLowerCase();
  const found = new Set();
  for (const block of blocks) {
    block.found = matches(block.tensor, block.source);
    if (block.found) found.add(block.tensor);
  }
  byId("found").textContent = selection.query ? `${count(found.size)} found` : "";
  announce("query");
};

// Enter goes to the next step at which a match is made.
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  const starts = blocks.filter((block) => block.found).map((block) => Math.min(block.start + block.inPlace, block.stop - 1));
  starts.sort((a, b) => a - b);
  select("step", starts.find((step) => step > selection.step) ?? starts[0] ?? selection.step);
};

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => announce("theme");
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = dark ? "light" : "dark";
  announce("theme");
};

drawSummary();
setUpCharts();
setUpAliveTable();
setUpModuleTable();
if (plan.nodes.length) setUpGraph();
else byId("graph-card").hidden = true;
