const ticks = [...document.querySelectorAll(".suspect input")];
const store = `detkit-audit-${document.querySelector("#suspects").dataset.digest}`;
let unshown = []; // ticks of a page with a larger audit.shown
const ticked = () => ticks.filter((tick) => tick.checked);

function update() {
  document.querySelector("#count").textContent = ticked().length;
  const rows = ticks.flatMap((tick, row) => (tick.checked ? [row] : []));
  try {
    localStorage.setItem(store, JSON.stringify([...rows, ...unshown]));
  } catch {
    // A browser may refuse storage to a file. The ticks then last until the page is closed.
  }
}

function filter() {
  const kind = document.querySelector("[name=kind]:checked").value;
  for (const card of document.querySelectorAll(".suspect")) {
    card.hidden = kind !== "all" && card.dataset.kind !== kind;
  }
}

function save() {
  const text = `[\n${ticked().map((tick) => tick.value).join(",\n")}\n]\n`;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = "fixes.json";
  link.click();
}

function move(step) {
  const shown = ticks.filter((tick) => !tick.closest(".suspect").hidden);
  const next = shown[Math.max(0, shown.indexOf(document.activeElement) + step)];
  next?.focus({ preventScroll: true });
  next?.closest(".suspect").scrollIntoView({ block: "nearest" });
}

try {
  const rows = JSON.parse(localStorage.getItem(store)) ?? [];
  unshown = rows.filter((row) => row >= ticks.length);
  for (const row of rows) if (ticks[row]) ticks[row].checked = true;
} catch {
  // As in `update`.
}
update();
filter();
document.querySelector("#suspects").addEventListener("change", update);
document.querySelector("#kinds").addEventListener("change", filter);
document.querySelector("#save").addEventListener("click", save);
document.addEventListener("keydown", (event) => {
  const action = { j: () => move(1), k: () => move(-1), s: save }[event.key];
  if (action && !event.ctrlKey && !event.metaKey && !event.altKey) action();
});
