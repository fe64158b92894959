// Everything from the API is put on the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const fields = (form) => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
const time = (text) => text.replace("T", " ").replace("Z", " UTC");
const page = () => (Object.hasOwn(pages, location.hash.slice(1)) ? location.hash.slice(1) : "fleet");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(text, bad = false) {
  Object.assign(byId("notice"), { textContent: text, className: bad ? "bad" : "" });
}

async function api(method, path, message = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}` };
  const response = await (method === "GET"
    ? fetch(`api/v1/${path}?${new URLSearchParams(message)}`, { headers })
    : fetch(`api/v1/${path}`, { method, headers, body: JSON.stringify(message) }));
  const answer = await response.json();
  if (response.status === 401) signOut();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Makes a handler that shows its failure. */
const handler = (work) => async (event) => {
  event?.preventDefault();
  try {
    await work(event?.target);
  } catch (error) {
    say(error.message, true);
  }
};

/** A heading that starts with "#" is over numbers. The keyboard's focus survives a refresh. */
function fill(id, headings, rows, whenEmpty) {
  const table = byId(id);
  const focused = table.contains(document.activeElement) && document.activeElement.ariaLabel;
  const cell = (tag, content, column) => {
    const made = element(tag, { className: headings[column].startsWith("#") ? "number" : "" }, content);
    made.dataset.label = headings[column].replace("#", "");
    return made;
  };
  const head = element("thead", {}, element("tr", {}, ...headings.map((text, column) => cell("th", text.replace("#", ""), column))));
  const body = element("tbody", {}, ...rows.map((row) => element("tr", {}, ...row.map((content, column) => cell("td", content, column)))));
  table.replaceChildren(...(rows.length ? [head, body] : [element("caption", { className: "hint" }, whenEmpty)]));
  [...table.querySelectorAll("button")].find((button) => button.ariaLabel === focused)?.focus();
}

const action = (label, subject, work) => element("button", { ariaLabel: `${label} ${subject}`, onclick: handler(work) }, label);

async function change(method, message, summarise) {
  const answer = await api(method, "bans", message);
  const { enforced, lagging } = answer.enforcement;
  const behind = lagging.map((sidecar) => ` ${sidecar.name} does not enforce it: ${sidecar.reason}.`).join("");
  const others = (answer.remaining ?? answer.allowed).map((entry) => `${entry.target} (${entry.source})`).join(", ");
  say(`${summarise} In force on ${enforced} of ${enforced + lagging.length} sidecars.${behind}${others && ` Still covered by ${others}.`}`, Boolean(behind));
  await pages[page()]();
}

function drawChart(seconds) {
  const peak = Math.max(1, ...seconds.map((second) => second.visits));
  const bars = (height) => seconds.map((second, x) => `M${x} 100h.8v${(-100 * height(second)) / peak}h-.8z`).join("");
  byId("served").setAttribute("d", bars((second) => second.visits));
  byId("refused").setAttribute("d", bars((second) => second.refusals));
  byId("peak").textContent = number(peak);
  byId("chart").ariaLabel = `Requests in each of the last ${seconds.length} seconds, ${peak} at most`;
}

function lag(sidecar, version) {
  if (!sidecar.connected) return `not connected since ${time(sidecar.last_seen)}`;
  if (sidecar.current) return "none";
  return sidecar.version?.epoch === version?.epoch && version ? `${version.sequence - sidecar.version.sequence} changes` : "catching up";
}

const pages = {
  async fleet() {
    const [status, traffic] = await Promise.all([api("GET", "status"), api("GET", "traffic", { ...fields(byId("scope")), limit: 8 })]);
    const problems = [...status.problems, ...status.sidecars.flatMap((sidecar) => sidecar.problems.map((problem) => `${sidecar.name}: ${problem}`))];
    byId("problems-card").hidden = !problems.length;
    byId("problems").replaceChildren(...problems.map((problem) => element("li", {}, problem)));
    const menu = byId("scope").elements.service;
    for (const { service } of status.sidecars) if (![...menu.options].some((option) => option.value === service)) menu.add(new Option(service, service));
    byId("summary").textContent = `In the last ${byId("scope").elements.window.value}, ${number(traffic.visits - traffic.refusals)} served and ${number(traffic.refusals)} refused. Bans in force: ${number(status.bans)}.`;
    drawChart(traffic.seconds);
    const counts = (row) => [row.name, ...[row.visits, row.refusals].map((count) => (row.estimated ? "≥ " : "") + number(count))];
    const ban = (target) => change("POST", { targets: [target], duration: "1h", reason: "from the console's top clients" }, `Banned ${target} for an hour.`);
    fill("clients", ["Address", "#Visits", "#Refused", "#For 1 h"], traffic.clients.map((row) => [...counts(row), action("Ban", row.name, () => ban(row.name))]), "No visits in this time.");
    fill("paths", ["Path", "#Visits", "#Refused"], traffic.paths.map(counts), "No visits in this time.");
    fill("sidecars", ["Name", "Service", "Lag"], status.sidecars.map((sidecar) => [sidecar.name, sidecar.service, lag(sidecar, status.version)]), "No sidecar has connected.");
    const health = (upstream) => (upstream.drained ? "drained" : `${upstream.sidecars_healthy} of ${upstream.sidecars} sidecars${upstream.failure ? `: ${upstream.failure}` : ""}`);
    fill("upstreams", ["Address", "Healthy on", "#In flight"], status.upstreams.map((upstream) => [upstream.address, health(upstream), number(upstream.requests_in_flight)]), "No sidecar has connected.");
  },

  async bans(page_token = "") {
    const { text } = fields(byId("search"));
    const filter = /^[\da-f.:/ -]+$/i.test(text) && /[.:]/.test(text) ? { target: text } : { reason: text };
    const answer = await api("GET", "bans", { ...filter, page_token, page_size: 50 });
    const remove = (entry) => /^(set|feed):/.test(entry.source) ? "" : action("Remove", entry.target, () => change("DELETE", { targets: [entry.target] }, `Removed ${entry.target}.`));
    const row = (entry) => [entry.target, entry.source, time(entry.expires_at) || "never", entry.author, [entry.reason, entry.note].filter(Boolean).join("; "), remove(entry)];
    fill("ban-list", ["Target", "Source", "Ends", "By", "Reason", "#Action"], answer.entries.map(row), "No bans match.");
    Object.assign(byId("more-bans"), { hidden: !answer.next_page_token, onclick: handler(() => pages.bans(answer.next_page_token)) });
  },

  async cache() {
    const { days, error } = await api("GET", "cache-stats", { days: 30 }).catch((failure) => ({ days: [], error: failure.message }));
    const sample = (day) => (day.sample_percent < 100 ? `${day.sample_percent}% sample` : "");
    const row = (day) => [day.scene, day.day, number(day.hits), number(day.misses), `${(day.hit_rate * 100).toFixed(1)}%`, sample(day)];
    fill("rates", ["Scene", "Day", "#Hits", "#Misses", "#Hit rate", "Note"], days.map(row), error ?? "Nothing was counted in the last 30 days.");
  },

  async audit(page_token = "") {
    const answer = await api("GET", "audit", { page_token });
    fill("trail", ["Time", "By", "Action", "Subject", "Reason"], answer.entries.map((entry) => [time(entry.time), entry.author, entry.action, entry.subject, entry.reason]), "Nothing has been changed yet.");
    Object.assign(byId("more-audit"), { hidden: !answer.next_page_token, onclick: handler(() => pages.audit(answer.next_page_token)) });
  },
};

async function explain(form) {
  const answer = await api("GET", "why", fields(form));
  const visits = answer.traffic.map((row) => `${row.estimated ? "≥ " : ""}${number(row.visits)} in the last ${row.name}`).join(", ");
  byId("verdict").textContent = `${answer.address}: ${answer.verdict}. Visits: ${visits}.`;
  const ground = (entry) => [`${entry.target} (${entry.source})`, entry.reason, entry.note, ...entry.removal_commands].filter(Boolean).join(" · ");
  byId("grounds").replaceChildren(...[...answer.allows, ...answer.bans].map((entry) => element("li", {}, ground(entry))));
}

const show = handler(async () => {
  const signedIn = Boolean(sessionStorage.token);
  document.querySelector("nav").hidden = !signedIn;
  byId("sign-in").hidden = signedIn;
  for (const name of Object.keys(pages)) byId(`page-${name}`).hidden = !signedIn || name !== page();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${page()}` ? "page" : null;
  await (signedIn ? pages[page()]() : byId("sign-in").elements.token.focus());
});

function signOut() {
  sessionStorage.removeItem("token");
  for (const table of document.querySelectorAll("table")) table.replaceChildren();
  show();
}

byId("sign-in").onsubmit = handler((form) => {
  sessionStorage.token = fields(form).token;
  form.reset();
  say("");
  return show();
});
byId("add").onsubmit = handler(async (form) => {
  const { target, duration, reason } = fields(form);
  await change("POST", { targets: [target], duration, reason }, `Banned ${target}.`);
  form.reset();
});
byId("sign-out").onclick = signOut;
byId("why").onsubmit = handler(explain);
byId("search").onsubmit = handler(() => pages.bans());
byId("scope").onchange = handler(pages.fleet);
addEventListener("hashchange", () => (say(""), show()));
setInterval(handler(() => sessionStorage.token && page() === "fleet" && !document.hidden && pages.fleet()), 2000);
show();
