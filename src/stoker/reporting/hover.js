for (const figure of document.querySelectorAll("figure.chart")) {
  const svg = figure.querySelector("svg"), tip = figure.querySelector(".tip"), marks = svg.querySelectorAll(".mark");
  const lines = JSON.parse(figure.dataset.lines);
  svg.addEventListener("pointermove", (event) => {
    const box = svg.getBoundingClientRect(), x = (event.clientX - box.left) / box.width * svg.viewBox.baseVal.width;
    tip.textContent = lines.map(([label, points], number) => {
      const [px, py, step, value] = points.reduce((a, b) => Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a);
      marks[number].setAttribute("transform", `translate(${px} ${py})`);
      return `${label}: ${value} at step ${step}`;
    }).join("\n");
    figure.classList.add("hovered");
    tip.classList.toggle("left", x > svg.viewBox.baseVal.width / 2);
  });
  svg.addEventListener("pointerleave", () => figure.classList.remove("hovered"));
}
