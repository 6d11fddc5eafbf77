// One case in full, and the panel that shows the cases of a cell.

function caseFold(at, { open = false, name = shortName(data.id[at]) } = {}) {
  const status = data.statuses[data.status[at]];
  const job = data.job.names.length > 1 && facetOf("job", at);
  const aside = [job, status.label, samplesOf(at)].filter(Boolean).join(" · ");
  return fold([mark(cellRank(at)), h("code.name", name), h("span.aside", aside)], () => caseBody(at), open);
}

function samplesOf(at) {
  const [judged, leftOut] = [data.judged[at], data.leftOut[at]];
  const parts = [
    judged !== null && `${thousands(judged)} judged`,
    leftOut && `${thousands(leftOut)} left out`,
  ];
  return parts.filter(Boolean).join(", ");
}

function expectationOf(at) {
  const { expected, outcome } = data.story[at] ?? {};
  if (!expected) return null;
  if (data.status[at] === RANK.known) return `${expected}; outcome: ${outcome}`;
  if (data.status[at] === RANK.stale) return `${expected}, but it passed: remove the entry or the mark`;
  return data.story[at].failures ? `${expected}, but not in this way` : expected;
}

function caseBody(at) {
  const story = data.story[at] ?? {};
  const text = (number) => data.texts[number];
  const facts = [
    ["Case", h("code", data.id[at])],
    ["Expected", expectationOf(at)],
    ["Reason", text(story.reason)],
    ["Issue", story.issue !== undefined && issueLink(text(story.issue))],
    ...(story.notes ?? []).map((note) => ["Note", text(note)]),
    ["Attempts", story.attempts?.join(", ")],
    ["Samples", samplesOf(at)],
    ["Time", data.milliseconds[at] && `${thousands(data.milliseconds[at])} ms`],
    ["File", data.sources.length > 1 && data.sources[data.run[at]]],
  ];
  return [
    h(
      "dl",
      facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
    pagedList("div", story.failures ?? [], 5, failureBlock),
    story.rerun && command(story.rerun),
    story.detail !== undefined && fold("Full text", () => h("pre", text(story.detail)), !story.failures),
    overTime(data.id[at]),
  ];
}

function failureBlock([label, message, sample, error]) {
  const aside = [sample && `sample: ${sample}`, error !== null && `relative error ${error.toPrecision(2)}`];
  return h(
    "div.failure",
    h("p", h("b", data.texts[label]), " ", h("span.aside", aside.filter(Boolean).join(" · "))),
    data.texts[message] && h("pre", data.texts[message]),
  );
}

function showPanel(title, subtitle, body) {
  $("detail-title").replaceChildren(h("code", title), h("span.aside", subtitle));
  $("detail-body").replaceChildren(h("div", body));
  $("detail").showModal();
}

function showCases(title, subtitle, cases) {
  const ordered = worstFirst(cases);
  const render = (at, place) => {
    const open = place === 0 && (ordered.length === 1 || cellRank(at) < RANK.passed);
    return caseFold(at, { open, name: facetOf("check", at) ?? undefined });
  };
  showPanel(title, subtitle, pagedList("div.list", ordered, 100, render));
}
