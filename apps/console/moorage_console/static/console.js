// Keeps a page current, shows times in the reader's zone, and fetches the effect of a budget change.
"use strict";

const DAY = { month: "short", day: "numeric" };
const HOUR = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const STYLES = Object.fromEntries(
  Object.entries({ day: DAY, hour: HOUR, full: { ...DAY, ...HOUR }, seconds: { ...DAY, ...HOUR, second: "2-digit" } })
    .map(([name, parts]) => [name, new Intl.DateTimeFormat(undefined, parts)]),
);
const PATIENCE_MS = 60_000;

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = STYLES[time.dataset.style].format(new Date(time.dateTime));
  }
  return root;
}

async function fetchLive(url, options) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
  const live = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  return { status: response.status, live: live && localise(live) };
}

function replace(old, live) {
  if (old.innerHTML === live.innerHTML) return;
  const places = (root) => [...root.querySelectorAll(".scroll")];
  const scrolled = places(old).map((each) => [each.scrollLeft, each.scrollTop]);
  const focused = old.contains(document.activeElement) && document.activeElement.href;
  old.replaceChildren(...live.childNodes);
  places(old).forEach((each, number) => each.scrollTo(...(scrolled[number] ?? [0, 0])));
  if (focused) [...old.querySelectorAll("a")].find((each) => each.href === focused)?.focus({ preventScroll: true });
}

async function keepCurrent(shown) {
  const offline = document.getElementById("offline");
  let [currentAt, tookMs] = [new Date(), 0];
  for (;;) {
    // A slow page asks less often, so that open tabs cannot keep the scheduler busy.
    await new Promise((done) => setTimeout(done, Math.max(shown.dataset.every * 1000, Math.min(tookMs * 10, 30_000))));
    if (document.hidden || !getSelection().isCollapsed) continue;
    const began = performance.now();
    const { status, live } = await fetchLive(location.href).catch(() => ({ status: 503 }));
    tookMs = performance.now() - began;
    const wasFailure = "failed" in shown.dataset;
    if (status >= 500) {
      offline.textContent = `Moorage cannot be reached. This is how it was at ${STYLES.seconds.format(currentAt)}. The page keeps trying.`;
      offline.hidden = wasFailure;
    } else if (wasFailure || status !== 200 || !live) {
      return location.reload();
    } else {
      [offline.hidden, currentAt] = [true, new Date()];
      replace(shown, live);
    }
  }
}

async function showEffects(form, effects) {
  const preview = form.querySelectorAll("[data-preview]");
  form.addEventListener("input", () => preview.forEach((each) => each.remove()));
  const body = new URLSearchParams(new FormData(form));
  const { live } = await fetchLive("effects", { method: "POST", body }).catch(() => ({}));
  effects.replaceChildren(...(live?.childNodes ?? ["The change could not be tried. Preview it again, or save it as it is."]));
}

localise(document);
const [live, effects] = ["live", "effects"].map((id) => document.getElementById(id));
if (live?.dataset.every) keepCurrent(live);
if (effects) showEffects(document.getElementById("shares"), effects);
for (const select of document.querySelectorAll(".filters select")) select.addEventListener("change", () => select.form.submit());
addEventListener("beforeunload", () => document.body.classList.add("leaving"));
addEventListener("pageshow", () => document.body.classList.remove("leaving"));
