// The trunk's history: commits by jobs, and one test over time.

const past = data.history;
const tracks = new Map(past?.tests.map((track) => [track.id, track]));
const shortSha = (commit) => past.commits[commit][0].slice(0, 10);
const inOrder = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

/** A test's status in each cell of the history. Red and a pass on one commit make it flaky there. */
function ranksOf({ sightings }) {
  const ranks = new Map();
  for (const [rank, , cells] of sightings) {
    for (const cell of cells) {
      const pair = [rank, ranks.get(cell) ?? rank];
      const worst = Math.min(...pair);
      ranks.set(cell, worst < RANK.flaky && pair.includes(RANK.passed) ? RANK.flaky : worst);
    }
  }
  return ranks;
}

/** One line of marks for each job, with the newest commit last. */
function strips(track) {
  const lines = [];
  for (const [cell, rank] of ranksOf(track))
    (lines[past.cells[cell].job] ??= [])[past.cells[cell].commit] = rank;
  const tick = (rank, commit) => {
    const element = rank === undefined ? h("span.mark.absent", { role: "img" }, "·") : mark(rank);
    element.title = element.ariaLabel = `${shortSha(commit)}: ${data.statuses[rank]?.label ?? "no result"}`;
    return element;
  };
  const line = (ranks) => past.commits.map((_, commit) => tick(ranks[commit], commit)).reverse();
  return h(
    "span.strips",
    lines.map((ranks, job) => [h("span.aside", past.jobs[job]), h("span.strip", line(ranks))]),
  );
}

function sightingsOf({ sightings }) {
  return sightings
    .filter(([rank]) => rank !== RANK.passed)
    .map(([rank, message, cells]) => {
      const commits = inOrder(cells.map((cell) => past.cells[cell].commit));
      const jobs = inOrder(cells.map((cell) => past.cells[cell].job)).map((job) => past.jobs[job]);
      const span = commits.length > 1 ? `${counted(commits.length, "commit")} from ` : "";
      const last = commits.length > 1 ? ` to ${shortSha(commits[0])}` : "";
      const where = `${span}${shortSha(commits.at(-1))}${last} · ${jobs.join(", ")}`;
      return h(
        "div.failure",
        h("p", h("b", data.statuses[rank].label), " ", h("span.aside", where)),
        message && h("pre", message),
      );
    });
}

function overTime(id) {
  return tracks.has(id) && h("div.over-time", h("b", "On the trunk, oldest first"), strips(tracks.get(id)));
}

function trackFold(track) {
  const element = fold([h("code.name", shortName(track.id)), strips(track)], () => {
    const sightings = sightingsOf(track);
    return sightings.length ? sightings : "It passed in every recorded run.";
  });
  element.classList.add("track");
  return element;
}

function showCell(number) {
  const { commit, job, summary } = past.cells[number];
  const unwell = past.tests.filter((track) => ranksOf(track).get(number) < RANK.partial);
  showPanel(shortSha(commit), past.jobs[job], [
    h("p", past.commits[commit][1]),
    h("p.aside", summary),
    unwell.length && [
      h("h2", "Tests that did not pass, oldest commit first"),
      pagedList("div.list", unwell, 20, trackFold),
    ],
  ]);
}

function commitsTable() {
  const jobs = [...past.jobs.keys()];
  const rows = [];
  for (const [number, { commit, job }] of past.cells.entries()) (rows[commit] ??= [])[job] = number;
  const button = (number) => {
    const { commit, job, rank, red, complete, summary } = past.cells[number];
    const { tone, glyph, name } = data.statuses[rank];
    const description = `${shortSha(commit)} ${past.jobs[job]}: ${summary}`;
    const signs = {
      [RANK.failed]: `${glyph} ${red ? thousands(red) : "problem"}`,
      [RANK.not_run]: "",
      [RANK.passed]: glyph,
    };
    const sign = [signs[rank] ?? name, !complete && "incomplete"].filter(Boolean).join(", ");
    const click = () => showCell(number);
    return h(
      `button.mark.${tone}`,
      { type: "button", tabindex: -1, title: description, "aria-label": description, click },
      sign,
    );
  };
  const row = (commit) => {
    const [, subject, time] = past.commits[commit];
    const day = time && new Date(time * 1000).toISOString().slice(0, 10);
    const heading = h(
      "th",
      { scope: "row", title: subject },
      h("div", h("code", shortSha(commit)), h("span.subject", subject), h("span.aside", day)),
    );
    const cells = jobs.map((job) =>
      job in rows[commit] ? h("td", button(rows[commit][job])) : h("td.aside", "no run"),
    );
    return h("tr", heading, cells);
  };
  const body = h("tbody");
  const more = paged(body, Object.keys(rows).map(Number), 15, row);
  const head = h(
    "thead",
    h(
      "tr.devices",
      h("td"),
      jobs.map((job) => h("th", { scope: "col" }, past.jobs[job])),
    ),
  );
  const table = h("table.grid.commits", { "aria-label": "Commits by jobs" }, head, body);
  arrowKeys(table, more);
  return [table, more];
}

function historyView({ words }) {
  if (!past.commits.length) return nothing("The history holds no run of the trunk.");
  const found = past.tests.filter((track) => hasWords(track.id, words));
  const none = "No such test is followed here. The page follows those that failed, and this run's worst.";
  return [
    past.notes.map((note) => h("p.notice.doubt", note)),
    words.length === 0 && [h("h2", "Commits by jobs, newest first"), commitsTable()],
    h("h2", "Tests over time, oldest commit first"),
    found.length ? pagedList("div.list", found, 20, trackFold) : nothing(none),
  ];
}
