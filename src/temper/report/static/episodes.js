// The episode browser.

const PAGE_ROWS = 100;
const STATUS_TONES = { finished: "plain", error: "bad", crashed: "bad" };
const statusBadge = (status) =>
  badge(status.replaceAll("_", " "), Object.hasOwn(STATUS_TONES, status) ? STATUS_TONES[status] : "warn");

/** Filters for the browser to start with. */
let wantedFilters = {};

function browseStep(stage, step) {
  const steps = report.stages[stage].curves.step;
  wantedFilters = { stage, from: (steps[steps.indexOf(step) - 1] ?? step - 1) + 1, to: step };
  location.hash = "episodes";
}

/** The places, as [stage, index], of the episodes that pass. */
function matching(columns, filters) {
  const number = (name) => (filters[name] === "" ? null : +filters[name]);
  const [low, high, from, to, task] = ["low", "high", "from", "to", "task"].map(number);
  const { env, status, guard, use } = filters;
  const text = filters.text.toLowerCase();
  const places = [];
  columns.forEach((own, stage) => {
    if (filters.stage && +filters.stage !== stage) return;
    for (let at = 0; at < own.step.length; at++) {
      const reward = own.reward[at];
      if ((low != null && !(reward != null && reward >= low)) || (high != null && !(reward != null && reward <= high)))
        continue;
      if (
        (from != null && own.step[at] < from) ||
        (to != null && own.step[at] > to) ||
        (task != null && own.task[at] !== task)
      )
        continue;
      if ((env && own.env[at] !== env) || (status && own.status[at] !== status)) continue;
      if (guard && !(guard === "any" ? own.guard[at] : (own.guard[at] ?? "none") === guard)) continue;
      if (
        use &&
        !(use === "whole"
          ? own.chunk[at] != null
          : use === "masked"
            ? own.masked[at]
            : (own.left_out[at] ?? "trained") === use)
      )
        continue;
      if (text && !own.reply[at].toLowerCase().includes(text) && !own.prompt[at].toLowerCase().includes(text)) continue;
      places.push([stage, at]);
    }
  });
  return places;
}

function filterForm(columns, onchange) {
  const values = (name) =>
    distinct(columns.flatMap((own) => distinct(own[name])))
      .filter((value) => value != null)
      .sort();
  const among = (label, name, options) => field(label, menu(name, [["", "all"], ...options]));
  const box = (name, placeholder) => h("input", { name, placeholder, type: "number", step: "any", "aria-label": name });
  const spaced = (value) => [value, value.replaceAll("_", " ")];
  const stages = report.stages.filter((stage) => stage.episodes).map((stage) => [stage.number, stage.label]);
  const uses = [
    ["trained", "trained on"],
    ["masked", "with masked tokens"],
    ...values("left_out").map((why) => [why, `left out: ${spaced(why)[1]}`]),
  ];
  if (columns.some((own) => own.chunk?.includes(null))) uses.push(["whole", "with a transcript here"]);
  return h(
    "form.filters",
    { oninput: onchange, onsubmit: (event) => event.preventDefault(), onreset: () => setTimeout(onchange) },
    stages.length > 1 && among(isOverlaid() ? "Run" : "Stage", "stage", stages),
    values("env").length > 1 &&
      among(
        "Environment",
        "env",
        values("env").map((env) => [env, env]),
      ),
    field("Reward", box("low", "from"), box("high", "to")),
    among("Status", "status", values("status").map(spaced)),
    among("Guard", "guard", [
      ["any", "flagged or blocked"],
      ["blocked", "blocked"],
      ["none", "no flag"],
    ]),
    among("Training", "use", uses),
    field("Steps", box("from", "from"), box("to", "to")),
    field("Task", box("task", "")),
    field(
      "Prompt or last reply",
      h("input", { name: "text", type: "search", placeholder: "in their first 160 characters" }),
    ),
    h("button", { type: "reset" }, "Clear"),
  );
}

function factsOf(own, at, episode) {
  const facts = [
    ["reward", figure(own.reward[at])],
    ["length cost", episode?.length_cost ? figure(episode.length_cost) : null],
    ["tokens", count(own.tokens[at])],
    ["masked", own.masked[at]],
    ["turns", own.turns[at]],
    ["lag", own.lag[at]],
    ["effort", own.effort[at]],
    ["group", own.group[at]],
    ...Object.entries(episode?.metrics ?? {}).map(([name, value]) => [name, figure(value)]),
  ];
  return h(
    ".facts",
    facts.filter(([, value]) => value != null).map(([name, value]) => h("span", `${name} `, h("b", value))),
  );
}

function episodesView() {
  const node = h(".stack", empty("Reading the episodes…"));
  const [list, pager, detail, news] = [h(".list"), h(".pager"), h("section.card.episode"), h("span")];
  let columns, form, places, epoch;
  let [chosen, order, request] = [0, { key: "step", sign: -1 }, 0];

  async function load() {
    const filters = form ? Object.fromEntries(new FormData(form)) : wantedFilters;
    [wantedFilters, epoch] = [{}, report.epoch];
    columns = await listings();
    form = filterForm(columns, refilter);
    for (const [name, value] of Object.entries(filters)) if (form.elements[name]) form.elements[name].value = value;
    fill(node, form, h(".browser", h("section.card.flush.listing", pager, list), detail));
    fill(news);
    refilter();
  }

  function refilter() {
    places = matching(columns, Object.fromEntries(new FormData(form)));
    const { key, sign } = order;
    places.sort(([stageA, atA], [stageB, atB]) => {
      const [a, b] = [columns[stageA][key][atA], columns[stageB][key][atB]];
      if (key === "step" && stageA !== stageB) return sign * (stageA - stageB);
      return a === b ? 0 : a == null ? 1 : b == null ? -1 : a < b ? -sign : sign;
    });
    const rewards = places.map(([stage, at]) => columns[stage].reward[at]).filter((reward) => reward != null);
    places.meanReward = sum(rewards) / rewards.length;
    choose(0);
  }

  function heading(key, label) {
    const onclick = () => {
      order = { key, sign: order.key === key ? -order.sign : -1 };
      refilter();
    };
    return h("button.sort", { onclick }, label, order.key === key && (order.sign < 0 ? " ↓" : " ↑"));
  }

  function choose(number) {
    chosen = Math.max(0, Math.min(number, places.length - 1));
    const first = chosen - (chosen % PAGE_ROWS);
    const hasEnvs = !!form.elements.env;
    const rows = places.slice(first, first + PAGE_ROWS).map(([stage, at], line) => {
      const own = columns[stage];
      const marks = [
        own.guard[at] && badge(own.guard[at], "bad"),
        own.status[at] !== "finished" && statusBadge(own.status[at]),
      ];
      return h(
        "tr",
        {
          onclick: () => choose(first + line),
          "aria-selected": first + line === chosen,
          title: report.stages[stage].label,
        },
        h("td", isOverlaid() && swatch(colourOf(report.stages[stage].run.number)), count(own.step[at])),
        hasEnvs && h("td", own.env[at]),
        h("td", figure(own.reward[at])),
        h("td", count(own.tokens[at])),
        h("td.prompt", visible(own.prompt[at])),
        h("td.reply", marks, visible(own.reply[at])),
      );
    });
    const heads = [
      ["step", "Step"],
      hasEnvs && ["env", "Env"],
      ["reward", "Reward"],
      ["tokens", "Tokens"],
      ["prompt", "Prompt"],
      ["reply", "Last reply"],
    ];
    const scrolled = list.firstChild?.scrollTop;
    fill(
      list,
      table(
        heads.filter(Boolean).map((head) => heading(...head)),
        rows,
      ),
    );
    list.firstChild.scrollTop = scrolled;
    list.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
    const turn = (label, name, to) =>
      h("button", { onclick: () => choose(to), disabled: to < 0 || to >= places.length, "aria-label": name }, label);
    fill(
      pager,
      h(
        "span",
        h("b.found", counted(places.length, "episode")),
        h("span.hint", `mean reward ${figure(places.meanReward)}`),
      ),
      news,
      h("span.hint.push", `${count(Math.min(first + 1, places.length))}–${count(first + rows.length)}`),
      turn("‹", "Previous page", first - PAGE_ROWS),
      turn("›", "Next page", first + PAGE_ROWS),
    );
    showChosen().catch((error) => fill(detail, empty(error.message)));
  }

  async function showChosen() {
    const mine = ++request;
    if (!places.length) return void fill(detail, empty("No episode passes these filters."));
    const [stage, at] = places[chosen];
    const own = columns[stage];
    const episode = await transcriptOf(stage, own, at);
    if (mine !== request) return;
    const sameTask = () => {
      form.reset();
      form.elements.task.value = own.task[at];
      if (form.elements.env) form.elements.env.value = own.env[at];
    };
    const place = [report.stages.length > 1 && report.stages[stage].label, `step ${count(own.step[at])}`]
      .filter(Boolean)
      .join(" · ");
    const marks = [
      statusBadge(own.status[at]),
      own.left_out[at] && badge(`left out: ${own.left_out[at].replaceAll("_", " ")}`, "warn"),
      episode?.is_repeat && badge("repeat"),
    ];
    fill(
      detail,
      h(
        "h2",
        `${own.env[at]}, task ${own.task[at]}`,
        h("span.hint", place),
        marks,
        h("button.push", { onclick: sameTask }, "All attempts at it"),
      ),
      factsOf(own, at, episode),
      episode
        ? episodeBody(episode)
        : empty("This page had no room for its transcript. `temper report --live` shows every one."),
    );
  }

  const reload = () => load().catch((error) => fill(node, empty(error.message)));

  /** New episodes wait for a click, so that the list does not move under the reader. */
  function update() {
    if (!columns) return;
    if (epoch !== report.epoch) return void reload();
    const more = sum(report.stages.map((stage, number) => stage.episodes - columns[number].step.length));
    fill(news, isLive && more > 0 && h("button.news", { onclick: reload }, `Show ${count(more)} new`));
  }

  function onkey(event) {
    const move = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[event.key];
    if (!move || !places || event.target.closest("input, select") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(chosen + move);
  }

  reload();
  return { node, update, onkey };
}
