// Draws one view of the folded graph at a time. Returns a function that finds and selects a node.

const MARGIN = 18;
const ZOOM_STEP = 1.25;
const READABLE_SCALE = 0.78;

function costGraph(graph) {
  const [width, height] = graph.box;
  const canvas = byId("canvas");
  const picture = canvas.querySelector("svg");
  const details = detailsPanel(graph, reveal, open);
  const homes = new Map(graph.views.flatMap((view, number) => view.boxes.map((box) => [box.node, number])));
  let shown = 0;
  let scale = 1;

  const extent = () => graph.views[shown].size.map((length) => length + 2 * MARGIN);
  const fitting = () => Math.min(canvas.offsetWidth / extent()[0], canvas.offsetHeight / extent()[1], 1.1) * 0.995;

  // The point (x, y) of the canvas stays over the same point of the graph.
  function zoomTo(next, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const [before, frame] = [picture.getBoundingClientRect(), canvas.getBoundingClientRect()];
    const [graphX, graphY] = [(frame.left + x - before.left) / scale, (frame.top + y - before.top) / scale];
    scale = Math.min(Math.max(next, 0.05), 4);
    filled(picture, { width: extent()[0] * scale, height: extent()[1] * scale });
    canvas.scrollTo(graphX * scale - x, graphY * scale - y);
  }

  function select(element) {
    picture.querySelector(".selected")?.classList.remove("selected");
    element?.classList.add("selected");
  }

  function drawBox(box) {
    const folded = box.view !== undefined;
    const press = (event) => {
      if (folded && event.key && element.classList.contains("selected")) return open(box.view);
      select(element);
      return folded ? details.showPart(box.view, false) : details.showNode(box.node, true);
    };
    const middle = height / 2 + 4.5;
    const element = svg(
      "g",
      {
        class: classes({ node: true, folded, critical: box.critical, inaccurate: box.inaccurate }),
        transform: `translate(${box.at})`,
        role: "button",
        "data-node": box.node,
        dblclick: folded ? () => open(box.view) : undefined,
        ...pressable(press),
      },
      svg("title", {}, folded ? box.label : graph.nodes[box.node][0]),
      svg("rect", { class: "ring", x: -3, y: -3, width: width + (folded ? 9 : 6), height: height + (folded ? 9 : 6), rx: 7 }),
      folded && svg("rect", { x: 3, y: 3, width, height, rx: 4, fill: box.fill }),
      svg("rect", { class: "face", width, height, rx: 4, fill: box.fill }),
      box.critical && svg("rect", { class: "tab", x: 3, y: 4, width: 3, height: height - 8, rx: 1.5 }),
      svg("text", { x: 12, y: middle }, svg("tspan", { class: "label" }, box.label), svg("tspan", { class: "aside", dx: 6 }, box.aside)),
      svg("text", { x: width - 8, y: middle, "text-anchor": "end" }, box.time),
    );
    return element;
  }

  function shorten(element) {
    const [name, time] = element.querySelectorAll("text");
    const room = width - 28 - time.getComputedTextLength();
    for (const part of [name.lastChild, name.firstChild]) {
      let kept = [...part.textContent].slice(0, 60);
      while (kept.length && name.getComputedTextLength() > room) {
        kept = kept.slice(0, kept.length > 4 ? -2 : 0);
        part.textContent = kept.length ? `${kept.join("")}\u2026` : "";
      }
    }
  }

  function trail(number) {
    const { parent, label } = graph.views[number];
    const step = html("span", {}, number === shown ? label : link(label, () => open(number)));
    return parent === null ? [step] : [...trail(parent), step];
  }

  function open(number) {
    shown = number;
    const view = graph.views[number];
    const boxes = view.boxes.map(drawBox);
    const edges = view.edges.map(([d, critical]) => svg("path", { class: classes({ edge: true, critical }), d }));
    byId("drawing").replaceChildren(...edges, ...boxes);
    byId("trail").replaceChildren(...trail(number));
    byId("longest").textContent = view.longest;
    byId("omitted").textContent = view.omitted ? `${view.omitted} long edges are not drawn.` : "";
    filled(picture, { viewBox: [-MARGIN, -MARGIN, ...extent()].join(" ") });
    zoomTo(Math.max(fitting(), READABLE_SCALE));
    boxes.forEach(shorten);
    canvas.scrollTo(view.boxes.length ? (view.boxes[0].at[0] + width / 2) * scale - canvas.clientWidth / 2 : 0, 0);
    details.showPart(number, true);
  }

  function reveal(node) {
    if (homes.has(node) && homes.get(node) !== shown) open(homes.get(node));
    const element = picture.querySelector(`[data-node="${node}"]`);
    select(element);
    details.showNode(node, homes.has(node));
    byId("graph").scrollIntoView({ block: "nearest" });
    element?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  byId("zoom-in").onclick = () => zoomTo(scale * ZOOM_STEP);
  byId("zoom-out").onclick = () => zoomTo(scale / ZOOM_STEP);
  byId("zoom-fit").onclick = () => zoomTo(fitting());
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const frame = canvas.getBoundingClientRect();
    zoomTo(scale * Math.exp(-event.deltaY / 400), event.clientX - frame.left, event.clientY - frame.top);
  };
  canvas.onpointermove = (event) => {
    if (event.buttons === 1 && event.pointerType === "mouse") canvas.scrollBy(-event.movementX, -event.movementY);
  };

  const tallest = (graph.views[0].size[1] + 2 * MARGIN) * 0.9;
  byId("graph").style.setProperty("--height", `${Math.round(Math.min(Math.max(tallest, graph.views.length > 1 ? 560 : 440), 720))}px`);
  open(0);
  return reveal;
}

// The panel beside the graph. `reveal` selects a node, and `open` shows a folded part's view.

const MOST_NEIGHBOURS = 12;

function detailsPanel(graph, reveal, open) {
  const critical = new Set(graph.critical);
  const time = graph.headings.indexOf("time");
  const show = (...parts) => {
    byId("details").replaceChildren(html("div", {}, ...parts));
    byId("details").scrollTop = 0;
  };
  const facts = (pairs) =>
    html("dl", {}, pairs.flatMap(([name, value]) => (value ? [html("dt", {}, name), html("dd", {}, value)] : [])));
  const section = (title, rows) => rows.length > 0 && html("div", {}, html("h4", {}, title), rows);
  const nodeRows = (nodes) => [
    ...nodes.slice(0, MOST_NEIGHBOURS).map((node) =>
      html("div", { class: "row" }, link(graph.nodes[node][0], () => reveal(node)), html("span", {}, graph.nodes[node][time])),
    ),
    ...(nodes.length > MOST_NEIGHBOURS ? [`and ${nodes.length - MOST_NEIGHBOURS} more`] : []),
  ];

  function showNode(node, isDrawn) {
    const cells = graph.nodes[node];
    const sources = graph.readers.flatMap((readers, source) => (readers.includes(node) ? [source] : []));
    show(
      html("h3", {}, cells[0]),
      (graph.doubts[node] ?? []).map((reason) => html("p", { class: "doubt" }, `Inaccurate: ${graph.reasons[reason]}`)),
      facts([
        ...graph.headings.map((heading, column) => [heading, cells[column]]).slice(1),
        ["critical path", critical.has(node) ? "yes" : "no"],
        ["not drawn", !isDrawn && "a weight, or worked out before the run"],
      ]),
      section("Reads from", nodeRows(sources)),
      section("Read by", nodeRows(graph.readers[node])),
    );
  }

  function showPart(number, isOpen) {
    const view = graph.views[number];
    const bar = ([op, total, share]) =>
      html("div", { class: "row share", style: `--share: ${100 * share}%` }, html("span", {}, op), html("span", {}, total));
    show(
      !isOpen && html("button", { class: "open", click: () => open(number) }, "Open"),
      html("h3", {}, view.label),
      facts(view.facts),
      section("Time by the nodes' operators", view.operators.map(bar)),
      section("Slowest nodes", nodeRows(view.slowest)),
    );
  }

  return { showNode, showPart };
}
