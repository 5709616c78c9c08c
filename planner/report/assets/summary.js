// The cards at the top: the peak and its parts, the means used, and what to change.

function drawSummary() {
  document.title = `${plan.title} · memory plan`;
  byId("title").textContent = plan.title;
  byId("verdict").textContent = plan.verdict;
  byId("verdict").classList.toggle("over", !plan.fits);
  byId("peak").textContent = sizeText(plan.peak);
  byId("packing").textContent = plan.packing;
  const saved = Math.floor(100 * (1 - plan.peak / plan.unplanned));
  byId("comparison").textContent = saved > 0 ? `${saved}% less than unplanned` : "";

  const share = (bytes, whole) => ({ width: `${(100 * bytes) / Math.max(whole, 1)}%` });
  const barRow = (name, bytes, ...pieces) => [
    element("span", { className: "note" }, name),
    element("div", { className: `bar ${name}`, style: share(bytes, Math.max(plan.peak, plan.unplanned)) }, ...pieces),
    element("span", { className: "note" }, sizeText(bytes)),
  ];
  const pieces = plan.parts.map(([part, bytes]) =>
    element("div", { title: label(part), style: { ...share(bytes, plan.peak), background: colour(part) } }));
  fill(byId("bars"), [...barRow("planned", plan.peak, ...pieces), ...(plan.unplanned ? barRow("unplanned", plan.unplanned) : [])]);
  fill(byId("parts"), plan.parts.map(([part, bytes]) =>
    legendItem(part, " ", element("span", { className: "note" }, sizeText(bytes)))));

  fill(byId("savings"), plan.savings.map(({ means, extent, examples, cost }) =>
    element("tr", { className: examples.length ? "" : "unused", title: examples.join("\n") },
      element("td", {}, means), element("td", {}, extent), element("td", { className: "number" }, cost && `+${cost}`))));
  byId("timing").textContent = plan.timing;
  fill(byId("advice"), plan.advice.map((sentence) => element("li", {}, sentence)));
  byId("advice-card").hidden = !plan.advice.length;

  fill(byId("kinds"), Object.keys(plan.live).map((kind) => legendItem(kind)));
  const phases = plan.passes.length ? [...new Set(plan.phases.map(([phase]) => phase))] : [];
  fill(byId("phases"), phases.length ? ["Phases:", ...phases.map((phase) => legendItem(phase))] : []);
}
