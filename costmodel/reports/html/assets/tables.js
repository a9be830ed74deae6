// Tabs of tables that sort and search. Only one page of rows is in the document at a time.

const PAGE_ROWS = 25;

function tableTabs(tables) {
  const collator = new Intl.Collator(undefined, { numeric: true });
  const ofNodes = tables.find((tab) => tab.ofNodes);
  // `kept` has the nodes that the table of nodes is narrowed to.
  let table, texts, sorting, order, start, kept, pressed;

  function show(next) {
    table = next;
    texts = table.rows.map((row) => row.join("\t").toLowerCase());
    sorting = null;
    byId("tabs").replaceChildren(
      ...tables.map((tab) => html("button", { role: "tab", "aria-selected": tab === table, click: () => show(tab) }, tab.title)),
    );
    arrange();
  }

  function sortBy(column) {
    sorting = { column, descending: sorting?.column === column ? !sorting.descending : table.keys[column] !== null };
    arrange();
    byId("table").tHead.rows[0].cells[column].focus();
  }

  // Unknown values go last, whichever way the column is sorted.
  function compare(a, b) {
    const { column, descending } = sorting;
    const keys = table.keys[column];
    if (keys && (keys[a] === null || keys[b] === null)) return (keys[a] === null) - (keys[b] === null);
    const difference = keys ? keys[a] - keys[b] : collator.compare(table.rows[a][column], table.rows[b][column]);
    return descending ? -difference : difference;
  }

  function arrange() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    order = [...texts.keys()].filter((row) => words.every((word) => texts[row].includes(word)));
    if (table.ofNodes && kept) order = order.filter((row) => kept.has(table.picks[row][1][0]));
    if (sorting) order.sort(compare);
    byId("table").tHead.replaceChildren(html("tr", {}, table.headings.map(drawHeading)));
    turnTo(0);
  }

  function drawHeading(heading, column) {
    const direction = sorting?.descending ? "descending" : "ascending";
    const state = { "aria-sort": sorting?.column === column ? direction : undefined };
    return html("th", { class: classes({ number: table.keys[column] }), ...state, ...pressable(() => sortBy(column)) }, heading);
  }

  function drawCell(text, column, row) {
    const keys = table.keys[column];
    if (!keys) return html("td", table.prose[column] ? { class: "prose" } : { title: text }, text);
    const isShare = table.headings[column] === "share";
    return html("td", { class: classes({ number: true, share: isShare }), style: isShare ? `--share: ${100 * keys[row]}%` : undefined }, text);
  }

  function drawRow(row) {
    const cells = table.rows[row].map((text, column) => drawCell(text, column, row));
    const pick = table.picks[row];
    if (!pick?.[1].length) return html("tr", {}, cells);
    const press = () => {
      pressed = pick;
      selection.set(pick, "table");
      byId("table").querySelector(".picked")?.focus();
    };
    const picked = pick === pressed || (table.ofNodes && selection.nodes.size === 1 && selection.meets(pick[1]));
    return html("tr", { class: classes({ opens: true, picked }), ...pressable(press) }, cells);
  }

  function turnTo(first) {
    start = first;
    const rows = order.slice(start, start + PAGE_ROWS);
    const among = table.ofNodes && kept ? " selected" : "";
    byId("table").tBodies[0].replaceChildren(...rows.map(drawRow));
    byId("range").textContent = rows.length ? `${start + 1} to ${start + rows.length} of ${order.length}${among}` : "No rows";
    byId("previous").hidden = byId("next").hidden = order.length <= PAGE_ROWS;
    byId("previous").disabled = start === 0;
    byId("next").disabled = start + PAGE_ROWS >= order.length;
  }

  function follow(source) {
    if (source !== "table") pressed = null;
    if (source === "table" && table.ofNodes) return turnTo(start) ?? true;
    kept = selection.nodes.size > 1 ? selection.nodes : null;
    if (table.ofNodes) arrange();
    else turnTo(start);
    return true;
  }

  function showPicked() {
    byId("search").value = "";
    show(ofNodes);
    const place = order.findIndex((row) => selection.meets(table.picks[row][1]));
    turnTo(Math.max(place - (place % PAGE_ROWS), 0));
  }

  byId("search").oninput = arrange;
  byId("previous").onclick = () => turnTo(start - PAGE_ROWS);
  byId("next").onclick = () => turnTo(start + PAGE_ROWS);
  show(tables[0]);
  if (ofNodes) selection.views.push({ title: "Nodes", section: byId("tables"), show: follow, focus: showPicked });
}
