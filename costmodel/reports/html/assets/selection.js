// The nodes that the reader has picked. Every view shows them, and a bar leads from one view to the others.

const selection = {
  nodes: new Set(),
  // Each has a `title`, a `section`, and `show(source)`, which says whether it holds any of the nodes.
  // `focus()`, if it has one, runs when the reader goes there.
  views: [],

  set([label, nodes], source) {
    this.nodes = new Set(nodes);
    const holding = this.views.filter((view) => view.show(source));
    holding.sort((a, b) => a.section.offsetTop - b.section.offsetTop);
    const go = (view) => () => {
      view.focus?.();
      view.section.scrollIntoView();
    };
    byId("selection").hidden = !nodes.length;
    byId("picked").textContent = nodes.length > 1 ? `${label} (${nodes.length} nodes)` : label;
    byId("places").replaceChildren(...holding.map((view) => html("button", { click: go(view) }, view.title)));
  },

  clear() {
    this.set(["", []]);
  },

  meets(nodes) {
    return nodes.some((node) => this.nodes.has(node));
  },
};
