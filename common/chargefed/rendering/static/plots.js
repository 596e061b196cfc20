// Draws each .plot from the JSON inside it once it comes into view, so long reports open quickly.
"use strict";

const narrow = matchMedia("screen and (max-width: 36rem)");

function drawPlot(element) {
  const { data, layout } = JSON.parse(element.querySelector("script").textContent);
  for (const trace of data) trace.x ??= data[0].x;
  for (const [name, axis] of Object.entries(layout)) {
    if (/^[xy]axis/.test(name)) {
      Object.assign(axis, { automargin: true, gridcolor: "#e8ebee", zeroline: false, ticklabelstandoff: 4 });
      // Dragging a finger over a plot should scroll the page.
      axis.fixedrange = matchMedia("(pointer: coarse)").matches || name[0] === "y";
    }
  }
  if (narrow.matches && layout.xaxis.tickvals?.length > 4) {
    for (const key of ["tickvals", "ticktext"]) layout.xaxis[key] = layout.xaxis[key].filter((_, i) => i % 2 === 0);
  }
  Plotly.react(element.querySelector("div"), data, {
    hovermode: "x unified",
    ...layout,
    font: { family: "system-ui, sans-serif", size: 12, color: "#39434d" },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    margin: { t: 10, r: 10, b: 10, l: 10 },
    uirevision: "kept",
  }, { displayModeBar: false, responsive: true, showTips: false });
  element.classList.add("drawn");
}

const plotsInView = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) {
      plotsInView.unobserve(target);
      drawPlot(target);
    }
  }
}, { rootMargin: "2000px" });

function watchPlots(root) {
  for (const plot of root.querySelectorAll(".plot:not(.drawn)")) plotsInView.observe(plot);
}

// Printing does not scroll a plot into view, and lays the page out without running scripts.
addEventListener("beforeprint", () => {
  for (const plot of document.querySelectorAll(".plot")) {
    if (!plot.checkVisibility()) continue;
    if (!plot.classList.contains("drawn")) drawPlot(plot);
    for (const svg of plot.querySelectorAll(".main-svg")) {
      svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
    }
  }
});
addEventListener("afterprint", () => {
  for (const svg of document.querySelectorAll(".main-svg")) svg.removeAttribute("viewBox");
});

narrow.addEventListener("change", () => document.querySelectorAll(".plot.drawn").forEach(drawPlot));
watchPlots(document);
