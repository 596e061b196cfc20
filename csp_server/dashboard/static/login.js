// /login#TOKEN logs in. A fragment is never sent to a server, and it is wiped from the address here.
"use strict";

function logInFromAddress() {
  if (location.hash.length < 2 || location.hash === "#main") return;
  const form = document.querySelector("form");
  form.elements.token.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  form.submit();
}

addEventListener("hashchange", logInFromAddress);
logInFromAddress();
