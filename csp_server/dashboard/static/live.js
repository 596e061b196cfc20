// Keeps a page current: fetches it again and swaps the parts of <main> that have changed.
"use strict";

const EVERY_MS = 3000;
const WHILE_LOADING_MS = 400;
const FOCUSABLE = "a, button, summary, [tabindex]";
const main = document.querySelector("main");
const connection = document.getElementById("connection");
const served = new WeakMap([...main.children].map((part) => [part, part.outerHTML]));
let timer, newest;

function inUse(part) {
  const selection = getSelection();
  return part.querySelector("details[open], input:focus, select:focus")
    || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

function swap(old, fresh) {
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = old.querySelector(".scroll")?.scrollLeft;
  const [drawn, plot] = [old.querySelector(".plot.drawn > div"), fresh.querySelector(".plot")];
  served.set(fresh, fresh.outerHTML);
  old.replaceWith(fresh);
  if (drawn && plot) {
    plot.querySelector("div").replaceWith(drawn);  // Keeps the zoom, and does not flicker.
    drawPlot(plot);
  } else if (drawn) {
    Plotly.purge(drawn);
  }
  fresh.querySelector(".scroll")?.scrollTo(scrolled ?? 0, 0);
  // Only the very same control, or Enter could land on another station's.
  [...fresh.querySelectorAll(FOCUSABLE)]
    .find((one) => focused && one.cloneNode().isEqualNode(focused.cloneNode()))
    ?.focus({ preventScroll: true });
}

async function fetchAndSwap() {
  const mine = newest = Symbol();
  const response = await fetch(location.pathname + location.search, { signal: AbortSignal.timeout(20000) });
  if (response.redirected) return location.assign("/login");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("#problem")?.textContent ?? response.statusText);
  if (mine !== newest) return;
  // Each template has a fixed number of parts, whatever the state.
  const parts = [...page.querySelector("main").children];
  [...main.children].forEach((old, i) => {
    if (served.get(old) !== parts[i].outerHTML && !old.matches("form") && !inUse(old)) swap(old, parts[i]);
  });
  window.watchPlots?.(main);
}

async function refresh() {
  try {
    if (!document.hidden) {
      await fetchAndSwap();
      connection.textContent = "";
    }
  } catch (error) {
    const cause = error.name === "Error" ? error.message : "The provider does not answer; check that csp-server run is running.";
    connection.textContent = `This page is out of date. ${cause} Still trying.`;
  }
  later();
}

function later(ms = main.querySelector("[aria-busy]") ? WHILE_LOADING_MS : EVERY_MS) {
  clearTimeout(timer);
  timer = setTimeout(refresh, ms);
}

document.querySelector("form[role=search]")?.addEventListener("input", ({ currentTarget }) => {
  const fields = [...new FormData(currentTarget)].filter(([, value]) => value);
  const query = new URLSearchParams(location.search);
  for (const name of ["page", ...new FormData(currentTarget).keys()]) query.delete(name);
  history.replaceState(null, "", `?${new URLSearchParams([...query, ...fields])}`);
  for (const open of main.querySelectorAll("details[open]")) open.open = false;  // Or the list would stay.
  later(200);
});
document.addEventListener("visibilitychange", () => later(0));
addEventListener("DOMContentLoaded", () => later());
