// The address holds all that the reader has chosen, and the table is drawn from it.
const ROWS_AT_ONCE = 80;
const body = document.querySelector("tbody");
const box = body.closest(".scroll");
const headings = [...document.querySelectorAll("th[data-sort]")];
const figures = headings.map(heading => heading.dataset.sort).filter(key => key !== "name");
const [filter, copied, count, clear] = ["filter", "copied", "count", "clear"].map(id => document.getElementById(id));
const byText = new Intl.Collator("en", {numeric: true}).compare;
const largest = data.kinds.reduce((most, kind) => Math.max(most, kind.figures.bytes[0]), 1);

for (const kind of data.kinds) {
  const splitting = data.axes.filter(axis => !kind.copied.includes(axis));
  kind.words = [kind.names, ...splitting, ...kind.remarks.map(([text]) => text)].join(" ");
}
const rows = data.rows.map(([name, number], position) => {
  const kind = data.kinds[number];
  return {name, kind, position, words: `${name} ${kind.words}`.toLowerCase()};
});

let matching = rows;
let start = 0;
let end = 0;
let isTyping = false;

function address() {
  return new URLSearchParams(location.hash.slice(1));
}

function addressWith(changes) {
  const changed = address();
  for (const [key, value] of Object.entries(changes)) {
    if (value) changed.set(key, value);
    else changed.delete(key);
  }
  return `#${changed}`;
}

// A star stands for anything, as it does in -k.
function hasWord(text, word) {
  let from = 0;
  for (const piece of word.split("*")) {
    from = text.indexOf(piece, from);
    if (from < 0) return false;
    from += piece.length;
  }
  return true;
}

function chosenRows(chosen) {
  const words = (chosen.get("filter") ?? "").toLowerCase().split(/\s+/);
  const axis = chosen.get("copied");
  const positions = data.findings[chosen.get("finding") - 1];
  const candidates = positions ? positions.map(position => rows[position]) : rows;
  return candidates.filter(row =>
    words.every(word => hasWord(row.words, word)) && (!axis || row.kind.copied.includes(axis)));
}

function sortRows(order) {
  const isDescending = order.startsWith("-");
  const key = isDescending ? order.slice(1) : order;
  const sign = isDescending ? -1 : 1;
  if (key === "name") {
    matching.sort((one, other) => sign * byText(one.name, other.name));
  } else if (figures.includes(key)) {
    matching.sort((one, other) => sign * (one.kind.figures[key][0] - other.kind.figures[key][0]));
  }
  for (const heading of headings) {
    if (heading.dataset.sort === key) heading.ariaSort = isDescending ? "descending" : "ascending";
    else heading.ariaSort = null;
  }
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function spans(line) {
  return line.map(([text, style]) => style ? element("span", style, text) : text);
}

function drawnRow(row, isOpen) {
  const {kind} = row;
  const pieces = row.name.split(/(?<=\/)/).flatMap(piece => [piece, element("wbr")]);
  const link = element("a", "name", ...pieces);
  link.href = addressWith({row: isOpen ? "" : row.name});
  link.ariaExpanded = isOpen;
  link.dataset.position = row.position;
  const cells = kind.cells.map(cell => element("td", "", ...spans(cell)));
  const drawn = element("tr", isOpen ? "row open" : "row",
    element("td", "", link, ...spans(kind.remarks).flatMap(remark => [" ", remark])),
    element("td", "right shape", ...spans(kind.shape)),
    ...cells.slice(0, data.splitting));
  for (const key of figures) {
    const cell = element("td", `right ${key}`, kind.figures[key][1]);
    if (key === "bytes") cell.style.setProperty("--share", `${100 * kind.figures.bytes[0] / largest}%`);
    drawn.append(cell);
  }
  drawn.append(...cells.slice(data.splitting));
  return drawn;
}

function acrossTheTable(className, content) {
  const cell = element("td", "", content);
  cell.colSpan = document.querySelectorAll("th").length;
  return element("tr", className, cell);
}

function linkOf(position) {
  return body.querySelector(`[data-position="${position}"]`);
}

// `next` is the row that the button stands for, which takes over its focus.
function moreRows(label, next, widen) {
  const button = element("button", "", label);
  button.addEventListener("click", () => {
    widen();
    drawRows();
    linkOf(next.position).focus();
  });
  return acrossTheTable("more", button);
}

function drawRows() {
  const open = address().get("row");
  const drawn = [];
  if (start > 0) {
    drawn.push(moreRows(`${start} earlier rows`, matching[start - 1], () => {
      start = Math.max(start - ROWS_AT_ONCE, 0);
    }));
  }
  for (const row of matching.slice(start, end)) {
    drawn.push(drawnRow(row, row.name === open));
    if (row.name === open) {
      const lines = row.kind.why.flatMap(line => [...spans(line), "\n"]);
      drawn.push(acrossTheTable("why", element("pre", "", ...lines)));
    }
  }
  if (end < matching.length) {
    drawn.push(moreRows(`${matching.length - end} more rows`, matching[end], () => { end += ROWS_AT_ONCE; }));
  }
  body.replaceChildren(...drawn);
}

// The one at which the reader left this step of history, or else the one that is open.
function wantedRow() {
  const open = address().get("row");
  return rows[history.state?.leftAt] ?? matching.find(row => row.name === open);
}

function draw() {
  const chosen = address();
  filter.value = chosen.get("filter") ?? "";
  copied.value = chosen.get("copied") ?? "";
  matching = chosenRows(chosen);
  sortRows(chosen.get("sort") ?? "");

  const wanted = matching.indexOf(wantedRow());
  start = wanted < ROWS_AT_ONCE ? 0 : wanted - ROWS_AT_ONCE / 2;
  end = start + ROWS_AT_ONCE;
  drawRows();
  const ofAFinding = chosen.has("finding") ? ", those of one finding" : "";
  count.textContent = `${matching.length} of ${rows.length} rows${ofAFinding}`;
  clear.hidden = matching.length === rows.length;
}

function go(changes, replaces = false) {
  if (replaces) history.replaceState(null, "", addressWith(changes));
  else history.pushState(null, "", addressWith(changes));
}

function arrive() {
  isTyping = false;
  draw();
  const wanted = wantedRow();
  if (address().size === 0 && !wanted) return;
  document.getElementById("arrays").scrollIntoView();
  const link = linkOf((wanted ?? matching[0])?.position);
  box.scrollTop = 0;
  if (wanted) link?.closest("tr").scrollIntoView({block: "start"});
  link?.focus({preventScroll: true});
}

filter.addEventListener("input", () => {
  go({filter: filter.value, finding: ""}, isTyping);  // one step of history for all that is typed in one go
  isTyping = true;
  draw();
});
filter.addEventListener("change", () => { isTyping = false; });

copied.addEventListener("change", () => {
  go({copied: copied.value});
  draw();
});

clear.addEventListener("click", event => {
  event.preventDefault();
  go({filter: "", copied: "", finding: ""});
  draw();
});

for (const heading of headings) {
  heading.addEventListener("click", () => {
    const key = heading.dataset.sort;
    const [first, second] = key === "name" ? [key, `-${key}`] : [`-${key}`, key];
    go({sort: address().get("sort") === first ? second : first, row: ""});
    draw();
    box.scrollTop = 0;
  });
}

// A row opens where it is, with nothing else moved.
body.addEventListener("click", event => {
  const link = event.target.closest("a.name");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const left = {leftAt: Number(link.dataset.position)};
  history.replaceState(left, "");
  history.pushState(left, "", link.hash || "#");
  drawRows();
  linkOf(link.dataset.position).focus({preventScroll: true});
});

// A link to the address that the page is at already fires no event of its own.
addEventListener("click", event => {
  const link = event.target.closest("a[href]");
  if (!event.defaultPrevented && link?.hash && link.hash === location.hash) arrive();
});

let beforePrinting = [];
addEventListener("beforeprint", () => {
  beforePrinting = [start, end];
  [start, end] = [0, matching.length];
  drawRows();
});
addEventListener("afterprint", () => {
  [start, end] = beforePrinting;
  drawRows();
});

addEventListener("hashchange", arrive);
arrive();
