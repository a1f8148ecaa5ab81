// A tile is named below its treemap, since most are too small to hold their names.
for (const memory of document.querySelectorAll(".memory")) {
  const [name, link] = memory.querySelector(".named").children;
  const show = ({target}) => {
    const tile = target.closest(".tile");
    if (!tile) return;
    name.className = "";
    name.textContent = tile.title;
    link.hidden = !tile.dataset.row;
    link.href = tile.dataset.row ?? "#";
  };
  memory.addEventListener("focusin", show);
  memory.addEventListener("click", show);  // Safari gives a button no focus
  memory.addEventListener("keydown", event => {
    if (event.key === "Enter" && event.target.dataset.row) link.click();
  });
}

// Points that would hide each other move apart, the best the least, and none across the limit.
const POINT_GAP = 16;

function* offsets() {
  yield [0, 0];
  for (let radius = POINT_GAP / 2; radius < 400; radius += POINT_GAP / 2) {
    for (let turn = 0; turn < 12; turn++) {
      yield [radius * Math.cos(turn * Math.PI / 6), radius * Math.sin(turn * Math.PI / 6)];
    }
  }
}

function spread(chart) {
  const {clientWidth: width, clientHeight: height} = chart;
  const placeOf = (element, side, length) => parseFloat(element.style[side]) * length / 100;
  const ceiling = chart.querySelector(".ceiling");
  const limit = ceiling ? placeOf(ceiling, "bottom", height) : Infinity;
  const taken = [];
  for (const point of chart.querySelectorAll(".point")) {
    const [left, bottom] = [placeOf(point, "left", width), placeOf(point, "bottom", height)];
    for (const [right, up] of offsets()) {
      const [x, y] = [left + right, bottom + up];
      const isInside = x >= 0 && x <= width && y >= 0 && y <= height && y > limit === bottom > limit;
      if (isInside && taken.every(other => Math.hypot(x - other.x, y - other.y) >= POINT_GAP)) {
        point.style.translate = `${right}px ${-up}px`;
        taken.push({x, y});
        break;
      }
    }
  }
}

for (const chart of document.querySelectorAll(".chart")) {
  spread(chart);
  new ResizeObserver(() => spread(chart)).observe(chart);
}
