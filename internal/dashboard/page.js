// Keeps the page fresh. It changes only what differs, so the reader keeps place, focus and selection.
const address = new URL(location.href);
address.username = address.password = "";
const byID = id => document.getElementById(id);

// The client that is being looked up. It may be a secret, so it travels only in a request's body.
let client = "";

async function load(id, options) {
  const response = await fetch(address, { ...options, signal: AbortSignal.timeout(15000) });
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(id);
  if (!response.ok || !fresh) throw new Error("no page");
  return fresh;
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (fresh.hasAttribute("data-keep")) return;
  if (fresh.open && !old.hasAttribute("data-open")) old.open = true; // after that, the reader decides
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const nameOf = node => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.id ?? ""}`;
  const unused = new Map();
  for (const node of old.childNodes) {
    if (!unused.has(nameOf(node))) unused.set(nameOf(node), []);
    unused.get(nameOf(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map(node => {
    const existing = unused.get(nameOf(node))?.shift();
    if (existing) update(existing, node);
    return existing ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();

  // A node that is moved loses focus and selection, so the others move around the one that has them.
  const holds = target => wanted.find(node => node.contains(target));
  const held = (getSelection().isCollapsed ? null : holds(getSelection().anchorNode)) ?? holds(document.activeElement);
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next || node === held) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

// Scrolls by as much as most of what is in view has moved.
function keepingPlace(change) {
  const topOf = element => element.getBoundingClientRect().top;
  const inView = [...document.querySelectorAll("[data-id], section")]
    .map(element => [element, topOf(element)])
    .filter(([element, top]) => top >= 0 && top < innerHeight && element.offsetHeight > 0);
  const atTop = scrollY === 0;
  change();
  const moves = inView.filter(([element]) => element.isConnected).map(([element, top]) => topOf(element) - top);
  if (!atTop && moves.length > 0) scrollBy(0, moves.sort((a, b) => a - b)[moves.length >> 1]);
}

async function lookUp() {
  const asked = client;
  const fresh = await load("found", { method: "POST", body: new URLSearchParams({ client: asked }) });
  if (asked === client) keepingPlace(() => updateChildren(byID("found"), fresh));
}

function markStale() {
  byID("stale").lastElementChild.textContent = document.querySelector("time").textContent;
  byID("stale").hidden = false;
}

async function refresh() {
  try {
    const fresh = await load("page");
    keepingPlace(() => update(byID("page"), fresh));
    if (client) await lookUp();
    byID("stale").hidden = true;
  } catch {
    markStale();
  }
}

const refreshIfSeen = async () => document.hidden || refresh();
const later = () => setTimeout(() => refreshIfSeen().then(later), 10000);
later();
document.addEventListener("visibilitychange", refreshIfSeen);

function ask(text) {
  client = text.trim();
  byID("found").replaceChildren(); // one client's answer must never stand under another's name
  if (client) lookUp().catch(markStale);
}

document.addEventListener("submit", event => {
  event.preventDefault();
  ask(event.target.elements.client.value);
});
document.addEventListener("input", event => event.target.value || ask(""));

document.addEventListener("click", event => {
  if (!event.target.matches(".command button")) return;
  // Unlike the clipboard API, this also works on a page that is served without TLS.
  getSelection().selectAllChildren(event.target.previousElementSibling);
  if (document.execCommand("copy")) event.target.textContent = "Copied";
});
