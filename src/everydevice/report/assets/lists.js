// Cases as lists: by cause, by reason, by note, by how they changed, and all of them.

function matchingGroups(section, { matches }) {
  return data.groups
    .filter((group) => group.section === section)
    .map((group) => ({
      ...group,
      members: group.members.filter((at) => matches[at]),
      text: data.texts[group.texts[group.members.findIndex((at) => matches[at])]], // of the first that is left
    }))
    .filter((group) => group.members.length);
}

function placesOf(members) {
  const distinct = (facet) => [...new Set(members.map((at) => facetOf(facet, at)))].filter(Boolean);
  const named = (names, noun) =>
    names.length > 3 ? counted(names.length, noun) : names.map(shortName).join(", ");
  const parts = [
    ["row", "test"],
    ["device", "device"],
    ["dtype", "dtype"],
    ["check", "check"],
  ];
  return parts
    .map(([facet, noun]) => named(distinct(facet), noun))
    .filter(Boolean)
    .join(" · ");
}

function groupCard({ section, rank, label, text, issue, members, samples }) {
  const isFailure = section === "failures";
  const rerun = isFailure && members.map((at) => data.story[at]?.rerun).find(Boolean);
  const cases = () =>
    pagedList("div.list", members, 50, (at) => caseFold(at, { open: members.length === 1 }));
  return h(
    "article.card",
    h(
      "h3",
      mark(rank),
      h("span", isFailure ? label : text || label),
      h("span.aside", isFailure ? samples.length && `samples: ${samples.join(", ")}` : text && label),
    ),
    isFailure && text && h("pre", text),
    issue && h("p", issueLink(issue)),
    rerun && command(rerun),
    fold([h("b", counted(members.length, "case")), h("span.places", placesOf(members))], cases),
  );
}

function sectionsView(sections, selection) {
  const parts = sections.flatMap((section) => {
    const found = matchingGroups(section, selection);
    return found.length
      ? [h("h2", data.sections[section]), pagedList("div.cards", found, 30, groupCard)]
      : [];
  });
  return parts.length ? parts : nothing("No matching case belongs here.");
}

const casesView = ({ matching }) => pagedList("div.list", worstFirst(matching), 100, (at) => caseFold(at));

function changeItem([, id, job, before, after, at]) {
  const side = (rank) => (rank === null ? "absent" : data.statuses[rank].label);
  const aside = h("span.aside", job && `${job} · `, `${side(before)} → ${side(after)}`);
  const summary = [after !== null && mark(after), h("code.name", shortName(id)), aside];
  return at === null ? h("div.gone", summary) : fold(summary, () => caseBody(at));
}

/** Of a case that is gone, only the name is known. */
function matchingChanges({ matches, words }) {
  return data.comparison.changes.filter(([, id, , , , at]) =>
    at === null ? hasWords(id, words) : matches[at],
  );
}

function changesView(selection) {
  const { titles, sources, problems, unchanged, changes } = data.comparison;
  const shown = matchingChanges(selection);
  return [
    h(
      "p.aside",
      `Compared with ${sources.join(", ")}: ${thousands(changes.length)} changed, ${thousands(unchanged)} unchanged.`,
    ),
    problems.map((problem) => h("p.notice.doubt", h("b", "The earlier run is incomplete"), " ", problem)),
    Object.entries(titles).map(([kind, title]) => {
      const items = shown.filter((change) => change[0] === kind);
      return (
        items.length && [
          h("h2", title, h("span.count", thousands(items.length))),
          pagedList("div.list", items, 20, changeItem),
        ]
      );
    }),
  ];
}
