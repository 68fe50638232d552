// Shows the HTML that Python draws, and sends back which button was pressed.
function render({ model, el }) {
  const root = el.appendChild(document.createElement("div"));
  const draw = () => {
    const focused = root.contains(document.activeElement) && document.activeElement.dataset.action;
    root.innerHTML = model.get("html");
    if (focused) root.querySelector(`[data-action="${focused}"]`)?.focus();
  };
  root.addEventListener("click", (event) => {
    const action = event.target.closest("[data-action]")?.dataset.action;
    if (action) model.send(action.split(" "));
  });
  root.addEventListener("keydown", (event) => {
    const [kind, row, column] = event.target.dataset.action?.split(" ") ?? [];
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (kind !== "cell" || !move) return;
    event.preventDefault();
    event.stopPropagation();
    const next = root.querySelector(`[data-action="cell ${+row + move[0]} ${+column + move[1]}"]`);
    next?.focus();
    next?.click();
  });
  // Otherwise JupyterLab takes Enter and the arrow keys for its cells.
  root.dataset.lmSuppressShortcuts = "true";
  model.on("change:html", draw);
  draw();
  return () => model.off("change:html", draw);
}

export default { render };
