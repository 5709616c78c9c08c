// The strip of phases, the chart of live bytes and the map of the arena, on one axis of steps.
// The cursor and the hovered block are on a canvas of their own, so that moving the mouse repaints no blocks.

function setUpCharts() {
  const [drawing, overlay] = [byId("drawing"), byId("overlay")];
  const arenaTop = Math.max(plan.arena, 1);
  const view = { left: 0, right: stepCount, low: 0, high: arenaTop };
  const kinds = Object.keys(plan.live);
  const totals = steps.map((_, step) => kinds.reduce((sum, kind) => sum + plan.live[kind][step], 0));
  const blocksByKind = kinds.map((kind) => [kind, blocks.filter((block) => block.kind === kind)]);
  const LEFT = 66;
  let width, strip, live, map, theme, pending;

  const x = (step) => LEFT + ((step - view.left) / (view.right - view.left)) * (width - LEFT);
  const y = (offset) => map.bottom - ((offset - view.low) / (view.high - view.low)) * (map.bottom - map.top);
  const liveY = (bytes) => live.bottom - (Math.min(bytes, plan.ceiling) / plan.ceiling) * (live.bottom - live.top);
  const stepAt = (px) => view.left + ((px - LEFT) / (width - LEFT)) * (view.right - view.left);
  const offsetAt = (py) => view.low + ((map.bottom - py) / (map.bottom - map.top)) * (view.high - view.low);
  const wholeStepAt = (px) => clamp(Math.floor(stepAt(px)), 0, stepCount - 1);

  function measure() {
    const height = drawing.clientHeight;
    width = drawing.clientWidth;
    strip = { top: 18, bottom: 26 };
    live = { top: plan.passes.length ? 46 : 18, bottom: Math.round(height * 0.3) };
    map = { top: live.bottom + 16, bottom: height - 20 };
    for (const canvas of [drawing, overlay]) {
      [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
      canvas.getContext("2d").scale(devicePixelRatio, devicePixelRatio);
    }
    // A canvas cannot read the style sheet's light-dark() pairs, but an element's computed colour resolves them.
    theme = {};
    for (const name of ["ink", "faint", "line", "bad", "card"]) {
      drawing.style.color = `var(--${name})`;
      theme[name] = getComputedStyle(drawing).color;
    }
    draw();
  }

  function begin(canvas) {
    const pen = canvas.getContext("2d");
    pen.clearRect(0, 0, width, canvas.clientHeight);
    pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    pen.textBaseline = "middle";
    return pen;
  }

  function write(pen, text, px, py, ink, align = "left") {
    Object.assign(pen, { fillStyle: ink, textAlign: align });
    pen.fillText(text, px, py);
  }

  function rule(pen, x0, y0, x1, y1, ink, dash = []) {
    pen.strokeStyle = ink;
    pen.setLineDash(dash);
    pen.beginPath();
    pen.moveTo(Math.round(x0) + 0.5, Math.round(y0) + 0.5);
    pen.lineTo(Math.round(x1) + 0.5, Math.round(y1) + 0.5);
    pen.stroke();
    pen.setLineDash([]);
  }

  function clipped(pen, top, bottom, paint) {
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, top, width - LEFT, bottom - top);
    pen.clip();
    paint();
    pen.restore();
  }

  function* multiples(gap, low, high) {
    for (let value = Math.ceil(low / gap) * gap; value <= high; value += gap) yield value;
  }

  function drawAxes(pen) {
    for (const [low, high, toY, most] of [[0, plan.ceiling, liveY, 3], [view.low, view.high, y, 8]]) {
      for (const bytes of multiples(2 ** Math.max(Math.ceil(Math.log2((high - low) / most)), 0), low, high)) {
        rule(pen, LEFT, toY(bytes), width, toY(bytes), theme.line);
        write(pen, bytes ? sizeText(bytes) : "0", LEFT - 6, toY(bytes), theme.faint, "right");
      }
    }
    const rough = Math.max(((view.right - view.left) * 80) / width, 1);
    const gap = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((round) => round >= rough);
    for (const step of multiples(gap, view.left, view.right)) {
      if (x(step + 0.5) < width - 16) write(pen, count(step), x(step + 0.5), map.bottom + 12, theme.faint, "center");
    }
    write(pen, "step", LEFT - 22, map.bottom + 12, theme.faint, "right");
  }

  function drawPhases(pen) {
    if (!plan.passes.length) return;
    for (const [phase, start, stop] of plan.phases) {
      if (stop < view.left || start > view.right) continue;
      pen.fillStyle = colour(phase);
      pen.fillRect(x(start), strip.top, x(stop) - x(start), strip.bottom - strip.top);
    }
    for (const [name, start, stop] of plan.passes) {
      if (x(stop) > LEFT + 60) write(pen, name, Math.max(x(start), LEFT) + (start ? 5 : 0), 9, theme.faint);
      if (start) rule(pen, x(start), 2, x(start), map.bottom, theme.faint);
    }
  }

  // Each column of pixels shows the fullest of its steps, so that no spike is lost.
  function drawLive(pen) {
    const column = 1 / devicePixelRatio; // Columns that split a device pixel would leave seams.
    for (let px = Math.ceil(LEFT / column) * column; px < width && steps.length; px += column) {
      let fullest = wholeStepAt(px);
      for (let step = fullest + 1; step < wholeStepAt(px + column); step++) if (totals[step] > totals[fullest]) fullest = step;
      let below = 0;
      for (const kind of kinds) {
        const above = below + plan.live[kind][fullest];
        pen.fillStyle = colour(kind);
        pen.fillRect(px, liveY(above), column, liveY(below) - liveY(above));
        below = above;
      }
    }
  }

  function drawLevels(pen) {
    const inks = { budget: theme.bad, peak: theme.ink, bound: theme.faint };
    for (const [key, , bytes] of plan.levels) rule(pen, LEFT, liveY(bytes), width, liveY(bytes), inks[key], key === "peak" ? [] : [4, 3]);
    for (const [key, name, bytes] of plan.levels) {
      const text = bytes > plan.ceiling ? `↑ ${name}` : name;
      const wide = pen.measureText(text).width;
      const [px, py] = [key === "budget" ? width - wide - 4 : LEFT + 4, liveY(bytes) + (key === "bound" ? 10 : -8)];
      pen.fillStyle = theme.card;
      pen.fillRect(px - 3, py - 6, wide + 6, 13);
      write(pen, text, px, py, inks[key]);
    }
  }

  // The visible part of a block in pixels. One that overwrites another in place begins half way through that step.
  function box(block) {
    const [left, right] = [Math.max(x(block.start + block.inPlace / 2), LEFT - 2), Math.min(x(block.stop), width + 2)];
    const [top, bottom] = [Math.max(y(block.offset + block.tensor.bytes), map.top - 2), Math.min(y(block.offset), map.bottom + 2)];
    return [left, top, right - left, bottom - top];
  }

  function drawBlocks(pen) {
    const roomy = [];
    for (const found of [false, true]) {
      pen.globalAlpha = found ? 1 : 0.14;
      // What a search finds stays visible however small it is.
      const least = found && selection.query ? 2 : 0;
      for (const [kind, members] of blocksByKind) {
        pen.fillStyle = colour(kind);
        for (const block of members) {
          if (block.found !== found) continue;
          const [left, top, wide, high] = box(block);
          if (wide <= 0 || high <= 0) continue;
          pen.fillRect(left, top, Math.max(wide, least), Math.max(high, least));
          if (wide > 2.5 && high > 2.5) roomy.push(block);
        }
      }
    }
    pen.strokeStyle = theme.card;
    pen.lineWidth = 0.75;
    for (const block of roomy) pen.strokeRect(...box(block));
    for (const block of roomy) {
      const [left, top, wide, high] = box(block);
      if (!block.found || high < 12 || wide < 30) continue;
      const { name, bytes } = block.tensor;
      const text = [`${name}   ${sizeText(bytes)}`, name].find((option) => pen.measureText(option).width < wide - 10);
      if (text) write(pen, text, left + wide / 2, top + high / 2 + 0.5, "#07101f", "center");
    }
  }

  function draw() {
    pending = false;
    const pen = begin(drawing);
    drawAxes(pen);
    clipped(pen, 0, map.bottom, () => drawPhases(pen));
    clipped(pen, map.top, map.bottom, () => drawBlocks(pen));
    drawLive(pen);
    drawLevels(pen);
    byId("range").textContent = `steps ${lifespanText({ start: Math.floor(view.left), stop: Math.ceil(view.right) })}`;
    drawOverlay();
  }

  function drawOverlay() {
    const pen = begin(overlay);
    const px = x(selection.step + 0.5);
    if (px >= LEFT) {
      // The line is faint, because the peak is often a spike of one step that a solid line would hide.
      pen.globalAlpha = 0.3;
      rule(pen, px, live.top, px, map.bottom, theme.ink);
      Object.assign(pen, { globalAlpha: 1, fillStyle: theme.ink });
      pen.fill(new Path2D(`M${Math.round(px) + 0.5},${live.bottom + 3}l-5,8h10z`));
    }
    const outline = selection.block && box(selection.block);
    if (outline && outline[2] > 0 && outline[3] > 0) {
      clipped(pen, map.top - 1, map.bottom + 1, () => {
        Object.assign(pen, { strokeStyle: theme.ink, lineWidth: 2 });
        pen.strokeRect(...outline);
      });
    }
  }

  function drawSoon() {
    if (!pending) requestAnimationFrame(draw);
    pending = true;
  }

  function show(left, stepSpan, low, byteSpan) {
    view.left = clamp(left, 0, stepCount - stepSpan);
    view.low = clamp(low, 0, arenaTop - byteSpan);
    Object.assign(view, { right: view.left + stepSpan, high: view.low + byteSpan });
    drawSoon();
  }

  function zoom(px, py, stepFactor, byteFactor) {
    const [oldSteps, oldBytes] = [view.right - view.left, view.high - view.low];
    const newSteps = clamp(oldSteps * stepFactor, Math.min(4, stepCount), stepCount);
    const newBytes = clamp(oldBytes * byteFactor, Math.min(Math.max(256, arenaTop / 2 ** 30), arenaTop), arenaTop);
    const [step, offset] = [stepAt(px), offsetAt(py)];
    show(step - ((step - view.left) * newSteps) / oldSteps, newSteps, offset - ((offset - view.low) * newBytes) / oldBytes, newBytes);
    return newSteps !== oldSteps || newBytes !== oldBytes;
  }

  // The block under the pointer, or else the nearest within two pixels, since many are thinner than one.
  function blockAt(px, py) {
    let [nearest, least] = [null, 2];
    for (const block of blocks) {
      const [left, top, wide, high] = box(block);
      const distance = Math.max(left - px, px - left - wide, top - py, py - top - high, 0);
      if (wide > 0 && high > 0 && (distance < least || (distance === 0 && block.inPlace))) [nearest, least] = [block, distance];
    }
    return nearest;
  }

  function hover(event) {
    const { offsetX: px, offsetY: py } = event;
    const block = px >= LEFT && py >= map.top && py <= map.bottom ? blockAt(px, py) : null;
    select("block", block);
    if (block) {
      const { name, shape, dtype, bytes, node, views } = block.tensor;
      showTooltip(event, name, [
        ["shape", `${shapeText(shape)} ${dtype}`],
        ["size", `${sizeText(bytes)} at offset ${count(block.offset)}`],
        ["role", label(block.kind) + (block.inPlace ? ", written in place" : "")],
        ["lifespan", `steps ${lifespanText(block)}`],
        ["node", node],
        ["made by", steps[block.start]?.kernel],
        ["views", views.slice(0, 3).join(", ") + (views.length > 3 ? ", …" : "")],
        ["source", block.source],
      ]);
    } else if (px >= LEFT && py < map.top && steps.length) {
      const step = wholeStepAt(px);
      showTooltip(event, `Step ${count(step)}: ${sizeText(totals[step])} alive`, [
        ["runs", stepText(step)],
        ["tiles", steps[step].tiles > 1 && count(steps[step].tiles)],
        ...kinds.map((kind) => [label(kind), plan.live[kind][step] && sizeText(plan.live[kind][step])]),
        ["source", steps[step].source],
      ]);
    } else hideTooltip();
  }

  function leave() {
    hideTooltip();
    select("block", null);
  }

  let drag = null;
  overlay.onpointerdown = (event) => {
    drag = { px: event.offsetX, py: event.offsetY, from: { ...view }, moved: false };
    overlay.setPointerCapture(event.pointerId);
  };
  overlay.onpointermove = (event) => {
    if (!drag) return hover(event);
    const [dx, dy, { left, right, low, high }] = [event.offsetX - drag.px, event.offsetY - drag.py, drag.from];
    drag.moved ||= Math.hypot(dx, dy) > 3;
    if (!drag.moved) return;
    leave();
    show(left - (dx / (width - LEFT)) * (right - left), right - left, low + (dy / (map.bottom - map.top)) * (high - low), high - low);
  };
  overlay.onpointerup = (event) => {
    if (drag && !drag.moved) select("step", wholeStepAt(event.offsetX));
    drag = null;
  };
  overlay.onpointercancel = () => (drag = null);
  overlay.onpointerleave = leave;
  overlay.addEventListener("wheel", (event) => {
    const factor = Math.exp(clamp((event.deltaY || event.deltaX) * (event.deltaMode ? 0.05 : 0.002), -1, 1));
    const stepsOnly = event.shiftKey || event.offsetY < map.top;
    // Once there is nothing left to zoom out of, the wheel scrolls the page again.
    if (zoom(event.offsetX, event.offsetY, factor, stepsOnly ? 1 : factor) || factor < 1) event.preventDefault();
    leave();
  }, { passive: false });
  byId("charts").onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) select("step", clamp(selection.step + move, 0, stepCount - 1));
  };
  const zoomOnCursor = (factor) => zoom(clamp(x(selection.step + 0.5), LEFT, width), (map.top + map.bottom) / 2, factor, factor);
  byId("zoom-in").onclick = () => zoomOnCursor(0.5);
  byId("zoom-out").onclick = () => zoomOnCursor(2);
  byId("reset").onclick = overlay.ondblclick = () => show(0, stepCount, 0, arenaTop);

  listen(["step", "block"], drawOverlay);
  listen(["query"], drawSoon);
  listen(["theme"], measure);
  measure();
  new ResizeObserver(measure).observe(byId("charts"));
}
