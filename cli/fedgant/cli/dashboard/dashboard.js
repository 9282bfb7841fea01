// Keeps the page up to date. The server draws all of it, and this applies what has changed to the
// nodes that are there, so that focus, selection, open details and the place on the page stay.
"use strict";

const RETRY_MS = 1000;
// The server answers within a few seconds even when nothing has changed.
const PATIENCE_MS = 20000;

const page = document.getElementById("page");
const offline = document.getElementById("offline");
const reports = new Map();
let asking = new AbortController();
let heardAt = new Date();

function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  if (node.isEqualNode(fresh)) return;
  // Whether details are open is the reader's choice.
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  if (node.matches("input:not(:focus)")) node.value = fresh.value;
  patchChildren(node, fresh);
}

// A child is known by its id or, without one, by its place among those of its kind.
function byKey(parent) {
  const counts = new Map();
  return new Map([...parent.childNodes].map((child) => {
    if (child.id) return [`#${child.id}`, child];
    counts.set(child.nodeName, (counts.get(child.nodeName) ?? 0) + 1);
    return [child.nodeName + counts.get(child.nodeName), child];
  }));
}

function patchChildren(parent, freshParent) {
  const present = byKey(parent);
  const wanted = byKey(freshParent);
  for (const [key, child] of present) if (!wanted.has(key)) child.remove();
  // Text moves round the elements, since an element that is moved loses focus and selection.
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const child = present.get(key) ?? fresh;
    if (child !== fresh) patch(child, fresh);
    if (child !== fresh && child.nodeType === Node.ELEMENT_NODE) {
      while (next && next.nodeType !== Node.ELEMENT_NODE) next = next.nextSibling;
    }
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// What the reader is looking at. At the top of the page that is the top, where notices appear.
function landmarks() {
  if (scrollY === 0) return [];
  const distance = ([element, top]) =>
    element === document.activeElement && top > 0 && top < innerHeight ? 0 : Math.abs(top - innerHeight / 4);
  return [...page.querySelectorAll("main :is(h2, h3, thead, .shares tbody, :focus:not(tbody *))")]
    .map((element) => [element, element.getBoundingClientRect().top])
    .sort((one, other) => distance(one) - distance(other));
}

function keepingPlace(change) {
  const focused = document.activeElement;
  const before = landmarks();
  change();
  if (focused !== document.activeElement) {
    const heir = focused.isConnected ? focused : document.getElementById(focused.id);
    heir?.focus({ preventScroll: true });
  }
  const [landmark, top] = before.find(([element]) => element.isConnected) ?? [];
  if (landmark) scrollBy(0, landmark.getBoundingClientRect().top - top);
}

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  document.title = fresh.title;
  keepingPlace(() => patch(page, fresh.getElementById("page")));
}

function setOffline(isOffline) {
  const isFinal = "final" in page.dataset;
  const time = heardAt.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const words = !isOffline ? ""
    : isFinal ? "The dashboard has ended, and this page keeps the run's result."
    : `Lost the dashboard, so this page is as it was on ${time}. The run may still be going on. ` +
      "The page comes back by itself when the dashboard does.";
  if (offline.textContent === words) return;
  keepingPlace(() => (offline.textContent = words));
  document.body.classList.toggle("stale", isOffline && !isFinal);
  if (isOffline && !isFinal) document.title = "Lost the dashboard · fedgant";
}

// The link must outlive a dashboard that ends with the run.
async function keepReport() {
  const link = document.querySelector("#save-report[href='report.html']");
  if (!link || !("closing" in page.dataset)) return;
  const hash = link.dataset.sha256;
  if (!reports.has(hash)) reports.set(hash, URL.createObjectURL(await (await fetch(link.href)).blob()));
  link.href = reports.get(hash);
}

async function follow() {
  await keepReport().catch(() => setOffline(true));
  for (let since = page.dataset.version; ; ) {
    const own = (asking = new AbortController());
    const timer = setTimeout(() => own.abort(), PATIENCE_MS);
    const query = new URLSearchParams(location.search);
    query.set("since", since);
    try {
      const response = await fetch(`?${query}`, { signal: own.signal });
      if (!response.ok) throw new Error(response.statusText);
      show(await response.text());
      [since, heardAt] = [page.dataset.version, new Date()];
      setOffline(false);
      await keepReport();
    } catch {
      since = "";
      if (own.signal.reason !== "moved") {
        setOffline(true);
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
    clearTimeout(timer);
    if (own.signal.reason === "moved") since = "";
  }
}

// The sort, the search and the pages are in the address, so a reload or a bookmark keeps them too.
// Only what a control changes is taken from it, since the page may not show the last choice yet.
function go(wanted, typed) {
  const [shown, query] = [page.dataset.view, location.search].map((text) => new URLSearchParams(text));
  for (const key of [...shown.keys(), ...wanted.keys()]) {
    if (key !== typed && shown.get(key) === wanted.get(key)) continue;
    if (wanted.get(key)) query.set(key, wanted.get(key));
    else query.delete(key);
  }
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  asking.abort("moved");
}

page.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='?']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(new URLSearchParams(link.search));
  if (link.hash) document.querySelector(link.hash)?.scrollIntoView();
});
for (const kind of ["input", "submit"]) {
  page.addEventListener(kind, (event) => {
    event.preventDefault();
    go(new URLSearchParams(new FormData(event.target.closest("form"))), event.target.name);
  });
}
follow();
