// Draws one view of the folded graph at a time. The canvas is as tall as the drawing, so only the page scrolls.

const MARGIN = 18;
const ZOOM_STEP = 1.25;
const READABLE_SCALE = 0.62;

function costGraph(graph) {
  const [width, height] = graph.box;
  const canvas = byId("canvas");
  const picture = canvas.querySelector("svg");
  const details = detailsPanel(graph, goTo, open);
  const homes = new Map(graph.views.flatMap((view, number) => view.boxes.map((box) => [box.node, number])));
  const nodesOf = (box) => (box.view === undefined ? [box.node] : graph.views[box.view].boxes.flatMap(nodesOf));
  const lineage = (number) => (number === null ? [] : [...lineage(graph.views[number].parent), number]);
  let shown = 0;
  let scale = 1;
  let elements = [];

  const extent = () => graph.views[shown].size.map((length) => length + 2 * MARGIN);
  const fitting = () => Math.min((canvas.clientWidth - 1) / extent()[0], 1);

  function zoomTo(next) {
    const middle = (canvas.scrollLeft + canvas.clientWidth / 2) / canvas.scrollWidth;
    scale = Math.min(Math.max(next, 0.05), 3);
    filled(picture, { width: extent()[0] * scale, height: extent()[1] * scale });
    canvas.scrollLeft = middle * canvas.scrollWidth - canvas.clientWidth / 2;
  }

  function drawBox(box) {
    const folded = box.view !== undefined;
    const name = folded ? box.label : graph.nodes[box.node][0];
    const press = () => {
      if (folded && element.classList.contains("pressed")) {
        open(box.view);
        return byId("trail").scrollIntoView({ block: "nearest" });
      }
      selection.set([name, nodesOf(box)], "graph");
      element.classList.add("pressed");
      return folded ? details.showPart(box.view, false) : details.showNode(box.node, true);
    };
    const middle = height / 2 + 4.5;
    const style = `--heat: ${100 * box.heat}%`;
    const element = svg(
      "g",
      {
        class: classes({ node: true, folded, critical: box.critical, inaccurate: box.inaccurate }),
        transform: `translate(${box.at})`,
        role: "button",
        ...pressable(press),
      },
      svg("title", {}, name),
      svg("rect", { class: "ring", x: -3, y: -3, width: width + (folded ? 9 : 6), height: height + (folded ? 9 : 6), rx: 7 }),
      folded && svg("rect", { x: 3, y: 3, width, height, rx: 4, style }),
      svg("rect", { class: "face", width, height, rx: 4, style }),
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
      // Paths differ at their ends, and lists of operators at their starts.
      const isPath = part.textContent.includes(".");
      let kept = isPath ? [...part.textContent].slice(-60) : [...part.textContent].slice(0, 60);
      while (kept.length && name.getComputedTextLength() > room) {
        kept = kept.length <= 4 ? [] : isPath ? kept.slice(2) : kept.slice(0, -2);
        part.textContent = kept.length ? (isPath ? ["\u2026", ...kept] : [...kept, "\u2026"]).join("") : "";
      }
    }
  }

  function open(number) {
    shown = number;
    const view = graph.views[number];
    const edges = view.edges.map(([d, critical]) => svg("path", { class: classes({ edge: true, critical }), d }));
    const step = (each) => html("span", {}, each === shown ? view.label : link(graph.views[each].label, () => open(each)));
    elements = view.boxes.map(drawBox);
    byId("drawing").replaceChildren(...edges, ...elements);
    byId("trail").replaceChildren(...lineage(number).map(step));
    byId("longest").textContent = view.longest;
    byId("omitted").textContent = view.omitted ? `${view.omitted} long edges are not drawn.` : "";
    filled(picture, { viewBox: [-MARGIN, -MARGIN, ...extent()].join(" ") });
    zoomTo(Math.max(fitting(), READABLE_SCALE));
    elements.forEach(shorten);
    mark();
    details.showPart(number, true);
  }

  function mark() {
    const holding = graph.views[shown].boxes.map((box) => selection.meets(nodesOf(box)));
    elements.forEach((element, box) => {
      element.classList.remove("pressed");
      element.classList.toggle("selected", holding[box]);
    });
  }

  // The innermost view that holds all of the selection.
  function reveal() {
    const nodes = [...selection.nodes];
    const [first = [], ...others] = nodes.filter((node) => homes.has(node)).map((node) => lineage(homes.get(node)));
    open(first.findLast((number, depth) => others.every((other) => other[depth] === number)) ?? shown);
    if (nodes.length === 1) details.showNode(nodes[0], homes.has(nodes[0]));
  }

  function goTo(node) {
    selection.set([graph.nodes[node][0], [node]], "graph");
    reveal();
    picture.querySelector(".selected")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  byId("zoom-in").onclick = () => zoomTo(scale * ZOOM_STEP);
  byId("zoom-out").onclick = () => zoomTo(scale / ZOOM_STEP);
  byId("zoom-fit").onclick = () => zoomTo(fitting());
  canvas.onpointermove = (event) => {
    if (event.buttons === 1 && event.pointerType === "mouse") canvas.scrollBy(-event.movementX, 0);
  };

  open(0);
  // Another view would change the graph's height, and so move the page under the reader's pointer.
  const show = () => mark() ?? true;
  const focus = () => {
    reveal();
    requestAnimationFrame(() => picture.querySelector(".selected")?.scrollIntoView({ block: "nearest", inline: "center" }));
  };
  selection.views.push({ title: "Graph", section: byId("graph"), show, focus });
}

// The panel beside the graph. `reveal` selects a node, and `open` shows a folded part's view.

const MOST_NEIGHBOURS = 12;

function detailsPanel(graph, reveal, open) {
  const critical = new Set(graph.critical);
  const time = graph.headings.indexOf("time");
  const show = (...parts) => {
    byId("details").replaceChildren(html("div", {}, ...parts));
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
