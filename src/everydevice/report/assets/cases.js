// The cases, by column, and which of them the filters select. A case is its position in the columns.

const data = JSON.parse($("data").textContent);
$("data").remove();

const FACETS = ["device", "dtype", "check", "job"];
const RANK = Object.fromEntries(data.statuses.map((status) => [status.name, status.rank]));
const total = data.id.length;

const facetOf = (facet, at) => data[facet].names[data[facet].of[at]];
const shortName = (name) => name.replace(/^conform::/, "");
const wordsOf = (query) => query.toLowerCase().split(/\s+/).filter(Boolean);
const hasWords = (text, words) => words.every((word) => text.toLowerCase().includes(word));

/** A case's status in a cell, where a pass with notes is not a plain pass. */
const cellRank = (at) =>
  data.status[at] === RANK.passed && data.story[at]?.notes ? RANK.partial : data.status[at];

/** As `merged` in status.py. */
function merged(first, second) {
  const worst = Math.min(first, second);
  return worst === RANK.passed && first !== second ? RANK.partial : worst;
}

function mark(rank) {
  const { tone, glyph, label, name } = data.statuses[rank];
  return h(`span.mark.${tone}.${name}`, { role: "img", "aria-label": label, title: label }, glyph);
}

const searchable = {};

/** Whether a case has `word` in its id, or in a message, reason or note. Each text is searched once. */
function finder(word) {
  searchable.ids ??= data.id.map((id) => id.toLowerCase());
  searchable.texts ??= data.texts.map((text) => text.toLowerCase());
  const found = [];
  const inText = (number) =>
    number !== undefined && (found[number] ??= searchable.texts[number].includes(word));
  const inStory = ({ reason, issue, notes, failures }) =>
    inText(reason) ||
    inText(issue) ||
    notes?.some(inText) ||
    failures?.some(([label, message]) => inText(label) || inText(message));
  return (at) => searchable.ids[at].includes(word) || (data.story[at] !== null && inStory(data.story[at]));
}

/**
 * `scope` holds the cases of the chosen device, dtype, check and job; `matching` holds those of them that
 * also have a chosen status and the search's words; `matches[at]` is 1 for the latter.
 */
function select(state) {
  let scope = Array.from({ length: total }, (_, at) => at);
  for (const facet of FACETS.filter((name) => state[name])) {
    const { names, of } = data[facet];
    const chosen = names.indexOf(state[facet]);
    scope = scope.filter((at) => of[at] === chosen);
  }
  let matching = scope;
  if (state.status) {
    const chosen = data.statuses.map(({ name }) => state.status.split(",").includes(name));
    matching = matching.filter((at) => chosen[data.status[at]]);
  }
  const words = wordsOf(state.q);
  for (const word of words) matching = matching.filter(finder(word));
  const matches = new Uint8Array(total);
  for (const at of matching) matches[at] = 1;
  return { state, words, scope, matching, matches };
}

function worstFirst(cases) {
  const byRank = data.statuses.map(() => []);
  for (const at of cases) byRank[cellRank(at)].push(at);
  return [].concat(...byRank);
}
