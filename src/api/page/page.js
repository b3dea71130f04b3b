"use strict";
// Draws /v1/status every two seconds. Keys and errors only ever become text nodes.

const SECOND = 1000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR;

/** An element from "tag.class.class" and its children. */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}

const number = value => Math.round(value).toLocaleString("en-US");
const percent = share => `${Math.floor(share * 1000) / 10}%`;
const clock = at => new Date(at).toLocaleTimeString("en-GB");

function duration(ms) {
  const units = [[DAY, "d"], [HOUR, "h"], [MINUTE, "m"], [SECOND, "s"]];
  const first = units.findIndex(([size]) => ms >= size);
  if (first < 0) return "0s";
  const [[size, name], next] = units.slice(first);
  const rest = next ? Math.floor(ms % size / next[0]) : 0;
  return `${Math.floor(ms / size)}${name}${rest ? ` ${rest}${next[1]}` : ""}`;
}

/** Each part is a class, and where it starts and ends as shares of the bar. */
function bar(parts) {
  return el("div.bar", ...parts.filter(([, from, to]) => to > Math.max(from, 0) && from < 1).map(([name, from, to]) => {
    const part = el(`i.${name}`);
    Object.assign(part.style, { left: `${Math.max(from, 0) * 100}%`, right: `${Math.max(1 - to, 0) * 100}%` });
    return part;
  }));
}

function chart(figure, caption, shapes, axis) {
  return el("div.chart",
    el("div.figure", el("b", figure), el("span.dim", caption)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${figure} ${caption}` }, ...shapes),
    el("div.axis", ...axis.map(label => el("span", label))));
}

/** A share of the dashed limit over time. Samples without one leave a gap. */
function overTime(data, figure, caption, shareOf) {
  const now = Date.parse(data.now), span = Math.max(now - Date.parse(data.samples[0]?.at ?? data.now), 10 * SECOND);
  const runs = [[]];
  for (const sample of data.samples) {
    const share = shareOf(sample);
    if (share == null) runs.push([]);
    else runs.at(-1).push([100 - (now - Date.parse(sample.at)) / span * 100, 100 - Math.min(share, 1.05) * 100]);
  }
  const shapes = runs.filter(run => run.length).flatMap(run => [
    svg("polygon", { class: "area", points: [[run[0][0], 100], ...run, [run.at(-1)[0], 100]].join(" ") }),
    svg("polyline", { class: "stroke", points: [run[0], ...run].join(" ") }),
  ]);
  return chart(figure, caption, [svg("line", { class: "limit", x1: 0, x2: 100, y1: 0, y2: 0 }), ...shapes], [`${duration(span)} ago`, "now"]);
}

const orElse = (nodes, text) => nodes.length ? nodes : [el("p.dim", text)];

const panels = {
  instance: data => [`${data.name} · ${data.role} · up ${duration(data.uptime_seconds * SECOND)} · ${data.redis?.server ?? "Redis"} · v${data.version}`],

  verdict: data => [el("p.summary", data.summary), ...data.troubles.map(trouble =>
    el(`div.trouble.${trouble.severity}`, el("b", `${trouble.severity.toUpperCase()} `), trouble.message, el("p.dim", `→ ${trouble.remedy}`)))],

  rules: data => orElse(data.rules.map(rule => {
    const state = rule.paused ? "paused" : rule.phase, total = Math.max(rule.kept, 1);
    const [warm, missing, failed] = [rule.warm, rule.warm + rule.missing, rule.warm + rule.missing + rule.foreign + rule.failed].map(keys => keys / total);
    const text = rule.kept && !data.leader
      ? [el("b", percent(missing)), ` of ${number(rule.kept)}`, el("span.dim", rule.missing ? ` · ${number(rule.missing)} no row` : "")]
      : [el("span.dim", rule.awaits_list ? "no list yet" : `${number(rule.listed ?? 0)} listed`)];
    return el("div.row", el("div", el("b", rule.name), el(`span.tag.${state}`, state)),
      bar([["warm", 0, warm], ["missing", warm, missing], ["failed", missing, failed]]), el("div", ...text));
  }), "No rules."),

  timeline(data) {
    const now = Date.parse(data.now), at = (time, otherwise) => time ? Date.parse(time) - now : otherwise;
    const tracks = data.timeline.filter(track => track.windows.some(window => window.from || window.until));
    const span = Math.max(MINUTE, ...tracks.map(({ windows: [first] }) => at(first.until, at(first.from, 0)))) * 1.15;
    const rows = tracks.map(({ rule, lead_ms, windows }) => {
      const parts = windows.flatMap(({ from, until }) => [
        ["lead", (at(from, 0) - lead_ms) / span, at(from, 0) / span],
        ["window", at(from, 0) / span, at(until, span) / span],
      ]);
      const [opens, closes] = [at(windows[0].from, 0), at(windows[0].until, null)];
      const next = opens > 0 ? `opens in ${duration(opens)}` : closes == null ? "open" : `closes in ${duration(closes)}`;
      return el("div.row", el("b", rule), bar(parts), el("span.dim", next));
    });
    const axis = el("div.row", el("span"), el("div.axis", ...["now", `in ${duration(span / 2)}`, `in ${duration(span)}`].map(label => el("span", label))));
    return orElse(rows.length ? [...rows, axis] : [], "No window is open or still to come.");
  },

  budget: data => data.sources.map(source =>
    overTime(data, percent(source.current_rate / source.rate), `${source.name}: ${number(source.current_rate)} of ${number(source.rate)} ids/s`,
      sample => sample.rates[source.name] == null ? null : sample.rates[source.name] / source.rate)),

  hits: data => [overTime(data, data.hit_ratio == null ? "–" : percent(data.hit_ratio), data.hit_ratio == null ? "too few lookups" : "without keepwarm's lookups", sample => sample.hit_ratio)],

  expiries: data => orElse(data.caches.filter(cache => cache.kept).map(({ name, expiries, expiry_step_ms, lapsing }) => {
    const tallest = Math.max(1, ...expiries), width = 100 / expiries.length;
    const bars = expiries.map((keys, step) => svg("rect", { x: step * width, width: width * 0.8, y: 100 - keys / tallest * 100, height: keys / tallest * 100 },
      svg("title", {}, `${number(keys)} keys in ${duration(step * expiry_step_ms)}`)));
    return chart(number(lapsing), `about to lapse in ${name}`, bars, ["now", `${duration((expiries.length - 1) * expiry_step_ms)} or later`]);
  }), "No keys are kept."),

  hottest: data => orElse(data.hottest.map(hot =>
    el("div.line", el("code.grow", hot.key), el("span", `${number(hot.accesses_per_second)}/s`), el("span.dim.state", hot.state))), "No access stats have come in."),

  events(data) {
    const dips = data.dips.map(dip => ({
      at: dip.at, severity: "warning",
      message: `the hit ratio fell from ${percent(dip.usual_ratio)} to ${percent(dip.lowest_ratio)}${dip.keys.length ? ` as ${dip.keys.slice(0, 3).join(", ")} went` : ""}`,
    }));
    const events = [...data.events, ...dips].sort((a, b) => Date.parse(b.at) - Date.parse(a.at)).slice(0, 8);
    return orElse(events.map(event => el(`div.line.${event.severity}`, el("b", clock(event.at)), el("span.grow", event.message))), "None since the start.");
  },
};

async function refresh() {
  const verdict = document.getElementById("verdict");
  try {
    // An address that holds a password cannot be the base of a fetch.
    const url = new URL("v1/status", location.origin + location.pathname);
    const data = await (await fetch(url, { signal: AbortSignal.timeout(5 * SECOND) })).json();
    Object.entries(panels).forEach(([id, draw]) => document.getElementById(id).replaceChildren(...draw(data)));
    verdict.className = `wide ${data.troubles[0]?.severity ?? "good"}`;
  } catch (error) {
    verdict.className = "wide error";
    verdict.replaceChildren(el("p.summary", "The daemon does not answer"), el("p.dim", `What is shown below is old (${error.message}).`));
  }
  setTimeout(refresh, 2 * SECOND);
}

refresh();
