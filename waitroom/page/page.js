"use strict";
const page = { ...document.body.dataset, ...document.querySelector("main").dataset };
const title = document.querySelector(".title").textContent;
const getElement = (id) => document.getElementById(id);
const url = location.href.split("#")[0];
// The server reports for a minute why a visitor rejoined. The page keeps that until there is another notice.
const rejoinReasons = ["reset", "session_ended", "place_lost"];
let notice = page.notice;
let pollMethod = "GET";
let timer;
let isPolling = false;

// A screen reader would repeat text that is set again.
function setText(id, text = "") {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function renderView(view) {
  document.title = `${view.headline} · ${title}`;
  setText("headline", view.headline);
  if (view.notice || view.state !== "waiting" || !rejoinReasons.includes(notice)) {
    notice = view.notice;
    setText("message", view.message);
  }
  setText("advice", view.advice);
  setText("position", view.position.toLocaleString("en"));
  setText("estimate", view.estimate);
  setText("visitor", view.visitor);
  getElement("progress").value = view.progress;
  getElement("place").hidden = !view.position;
  getElement("reference").hidden = !view.visitor;
}

async function leavePage() {
  if (!page.returnUrl) return location.reload();
  // A reload would resubmit the form, now from this origin. The form's page may itself have been the answer to a POST.
  const response = await fetch(page.returnUrl, { redirect: "manual" }).catch(() => null);
  const target = [404, 405].includes(response?.status) ? page.homePath : page.returnUrl;
  location.replace(target);
}

// The jitter spreads out visitors who arrived together.
function schedulePoll(delayMs) {
  timer = setTimeout(pollRoom, delayMs * (0.8 + 0.2 * Math.random()));
}

async function pollRoom() {
  if (isPolling) return;
  isPolling = true;
  clearTimeout(timer);
  const options = { method: pollMethod, headers: { "Sluice-Poll": "1" }, cache: "no-store" };
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout?.(10000) }).catch(() => null);
  const view = await response?.json().catch(() => null);
  const isFromRoom = view?.state && view.headline;
  const isFromSite = !isFromRoom && response?.status < 500 && response.status !== 429;
  if (isFromSite && page.returnUrl && pollMethod !== page.method) {
    // Only the form's method is routed to the room. The poll has no body, and never reaches the handler.
    pollMethod = page.method;
    schedulePoll(0);
  } else if (isFromRoom ? ["admitted", "new"].includes(view.state) : isFromSite && (response.ok || page.returnUrl)) {
    // An answer from the site means that the room has been removed, or that a sign-in is required.
    return leavePage();
  } else if (isFromRoom) {
    renderView(view);
    schedulePoll(view.poll_ms);
  } else {
    setText("advice", "The site is not answering. Keep this page open: it keeps trying.");
    schedulePoll(3000);
  }
  isPolling = false;
}

if (page.stream) window.stop();
// A phone that wakes must not wait for its timer.
document.addEventListener("visibilitychange", () => document.hidden || pollRoom());
schedulePoll(Number(page.pollMs));
