// Submits forms marked `data-inline` without leaving the page, so that a refused form keeps its text.
"use strict";

async function postForm(form, action) {
  const response = await fetch(`/api${new URL(action).pathname}`, {
    method: "POST",
    body: new URLSearchParams(new FormData(form)),
    signal: AbortSignal.timeout(20000),
  });
  if (response.status === 401) return "You are logged out. Log in again in another tab.";
  return response.ok ? "" : (await response.json()).error;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("[data-inline]")) return;
  event.preventDefault();
  if (form.dataset.pending) return;  // The second click of a double click.
  form.dataset.pending = "true";
  const action = event.submitter?.hasAttribute("formaction") ? event.submitter.formAction : form.action;
  const error = await postForm(form, action).catch(() => "The provider does not answer; try again.");
  if (!error) return location.reload();
  const output = form.querySelector("[role=alert]");
  output.textContent = error;
  output.hidden = false;
  delete form.dataset.pending;
});
