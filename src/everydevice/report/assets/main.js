// The views, the filters, and the state that they keep in the address.

const STATE_KEYS = ["view", "q", "status", "order", ...FACETS];
const form = $("filters");

function sectionsTab(name, title, sections) {
  const members = data.groups
    .filter((group) => sections.includes(group.section))
    .flatMap((group) => group.members);
  const cases = [...new Set(members)];
  return (
    cases.length && {
      name,
      title,
      count: ({ matches }) => cases.reduce((sum, at) => sum + matches[at], 0),
      render: (selection) => sectionsView(sections, selection),
    }
  );
}

const views = [
  { name: "grid", title: "Grid", render: gridView },
  sectionsTab("failures", "Failures", ["failures", "stale"]),
  sectionsTab("known", "Known", ["known"]),
  sectionsTab("unchecked", "Not checked", ["unchecked"]),
  sectionsTab("notes", "Notes", ["notes"]),
  { name: "cases", title: "All cases", render: casesView },
  data.comparison && {
    name: "changes",
    title: "Changes",
    count: (selection) => matchingChanges(selection).length,
    render: changesView,
    needsNoCases: true,
  },
  data.history && { name: "history", title: "History", render: historyView, needsNoCases: true },
].filter(Boolean);

let state;

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(STATE_KEYS.map((key) => [key, parameters.get(key) ?? ""]));
  render();
}

function update(changes) {
  state = { ...state, ...changes };
  render();
  const address = `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;
  history["view" in changes ? "pushState" : "replaceState"](null, "", address);
}

function render() {
  const selection = select(state);
  const current = views.find((view) => view.name === state.view) ?? views[0];
  for (const view of views) {
    view.button.setAttribute("aria-current", view === current ? "page" : "false");
    if (view.count) view.button.lastChild.textContent = thousands(view.count(selection));
  }
  for (const key of ["q", ...FACETS]) if (form[key].value !== state[key]) form[key].value = state[key];
  for (const facet of FACETS) form[facet].disabled = current.name === "history";
  for (const chip of $("statuses").children) {
    chip.setAttribute("aria-pressed", state.status.split(",").includes(chip.dataset.status));
  }
  const filtered = ["q", "status", ...FACETS].some((key) => state[key]);
  $("clear").hidden = !filtered;
  $("matching").textContent = filtered
    ? `${thousands(selection.matching.length)} of ${counted(total, "case")}`
    : "";
  const shown = selection.matching.length || current.needsNoCases;
  const empty = total ? "No case matches the filters." : "The run holds no cases.";
  $("view").replaceChildren(h("div", shown ? current.render(selection) : nothing(empty)));
}

function toggleStatus(name) {
  const chosen = new Set(state.status.split(",").filter(Boolean));
  if (!chosen.delete(name)) chosen.add(name);
  update({ status: [...chosen].join(",") });
}

for (const view of views) {
  const click = () => update({ view: view.name });
  view.button = h(
    "button",
    { type: "button", "data-view": view.name, click },
    view.title,
    view.count && h("span.count"),
  );
  $("views").append(view.button);
}
for (const facet of FACETS) {
  const names = data[facet].names.filter(Boolean);
  form[facet].append(
    h("option", { value: "" }, `All ${facet}s`),
    ...names.map((name) => h("option", { value: name }, name)),
  );
  form[facet].hidden = data[facet].names.length < 2;
}
for (const chip of $("statuses").children)
  chip.addEventListener("click", () => toggleStatus(chip.dataset.status));
form.addEventListener("input", ({ target }) => update({ [target.name]: target.value }));
form.addEventListener("submit", (event) => event.preventDefault());
$("clear").addEventListener("click", () => {
  update(Object.fromEntries(["q", "status", ...FACETS].map((key) => [key, ""])));
  form.q.focus();
});
$("close").addEventListener("click", () => $("detail").close());
$("detail").addEventListener("click", ({ target }) => target === $("detail") && target.close());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === form.q || $("detail").open) return;
  event.preventDefault();
  form.q.focus();
});
addEventListener("popstate", readAddress);
// The grid's headings stick below the controls, whose height depends on the window's width.
new ResizeObserver(() =>
  document.documentElement.style.setProperty("--controls", `${$("controls").offsetHeight}px`),
).observe($("controls"));
readAddress();
