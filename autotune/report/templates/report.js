function draw(box, figure) {
  const colour = (name) => getComputedStyle(box).getPropertyValue(name);
  for (const axis of [figure.layout.xaxis, figure.layout.yaxis]) {
    Object.assign(axis, { gridcolor: colour("--rule"), zerolinecolor: colour("--rule"), automargin: true });
    // On a touch screen a drag must scroll the page, not zoom the chart.
    axis.fixedrange = matchMedia("(pointer: coarse)").matches;
    if (axis.type === "log") axis.minorloglabels = "complete";
  }
  box.style.height = `${figure.layout.height}px`;
  const layout = {
    ...figure.layout,
    font: { family: "system-ui, sans-serif", size: 12, color: colour("--soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: 11 } },
  };
  Plotly.newPlot(box, figure.data, layout, { responsive: true, displayModeBar: false });
}

async function copy(button) {
  const source = button.parentElement.closest(".command, tr").querySelector("pre, code");
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    // A page served over plain HTTP has no clipboard interface.
    source.closest("details").open = true;
    getSelection().selectAllChildren(source);
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function sort(heading) {
  const table = heading.closest("table");
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.dataset.number ?? cell.textContent.trim() };
  });
  const words = new Intl.Collator("en", { numeric: true });
  const order = heading.matches(".number") ? (a, b) => a - b : words.compare;
  // Empty cells go last in either direction.
  keyed.sort((a, b) => !a.key - !b.key || sign * order(a.key, b.key));
  table.tBodies[0].replaceChildren(...keyed.map((each) => each.row));
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  else if (target.closest(".sortable th")) sort(target.closest("th"));
});
for (const data of document.querySelectorAll(".chart + script")) {
  draw(data.previousElementSibling, JSON.parse(data.textContent));
}
