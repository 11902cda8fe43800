// What an audit found: each task's checks, and the evidence of each finding.

const TASKS_AT_ONCE = 200;
const VERDICT_TONES = { rejected: "bad", error: "warn", admitted: "good" };
const CHECK_MARKS = { passed: "✓", warning: "!", failed: "✕", skipped: "·" };

function findingNode(finding) {
  const rewards = [
    finding.reward != null && `The verifier gave it ${figure(finding.reward)}.`,
    finding.harness_reward != null && `Temper's harness gave it ${figure(finding.harness_reward)}.`,
  ];
  return h(
    ".finding",
    h(
      "p",
      badge(finding.severity, finding.severity === "defect" ? "bad" : "warn"),
      " ",
      h("code", finding.check),
      " ",
      finding.step && `step ${finding.step}: `,
      asText(finding.summary),
    ),
    rewards.some(Boolean) && h("p.hint", rewards.filter(Boolean).join(" ")),
    finding.script && [h(".label", "A solution that shows it"), h("pre.call", asText(finding.script))],
    finding.output && [h(".label", "The end of the verifier's output"), h("pre.call", asText(finding.output))],
  );
}

function taskRows(task, checks) {
  const mark = (name) => {
    const check = task.checks.find((check) => check.name === name);
    return check
      ? h(
          `td.check.${check.status}`,
          { title: `${name}: ${check.status}, ${counted(check.runs, "run")}` },
          CHECK_MARKS[check.status],
        )
      : h("td.check");
  };
  const evidence = h("tr.evidence", { hidden: true });
  const toggle = () => {
    evidence.hidden = !evidence.hidden;
    opener.setAttribute("aria-expanded", !evidence.hidden);
    const reason = task.verdict === "error" && h("pre", asText(task.reason));
    const cost = h(
      "p.hint",
      `${counted(sum(task.checks.map((check) => check.runs)), "run")} of the verifier, in ${duration(task.seconds)}.`,
    );
    const unchecked = task.unchecked.map((note) => h("p.hint", `Not checked: ${asText(note)}`));
    fill(
      evidence,
      h("td", { colSpan: checks.length + 3 }, h(".stack", reason, task.findings.map(findingNode), unchecked, cost)),
    );
  };
  const opener = h("button.sort", { "aria-expanded": false }, asText(task.task));
  const cells = [
    h("td.name", opener),
    h("td", badge(task.verdict, VERDICT_TONES[task.verdict])),
    checks.map(mark),
    h("td.reply", asText(task.reason)),
  ];
  return [h("tr.task", { onclick: toggle }, cells), evidence];
}

function checksCard(audit, number, checks) {
  const having = (name, status) =>
    audit.tasks.filter((task) => task.checks.some((check) => check.name === name && check.status === status)).length;
  const kinds = [
    { status: "failed", name: "defect", colour: WARM },
    { status: "warning", name: "warning", colour: PALETTE[4] },
  ];
  const traces = kinds.map(({ status, name, colour }) => ({
    type: "bar",
    name,
    x: checks,
    y: checks.map((check) => having(check, status)),
    marker: { color: colour },
  }));
  const most = Math.max(...traces.flatMap((trace) => trace.y));
  const layout = { barmode: "stack", bargap: 0.45, xaxis: { automargin: true }, yaxis: most < 6 ? { dtick: 1 } : {} };
  return (
    most > 0 &&
    card(
      "Findings by check",
      "tasks",
      legend(kinds),
      plot(`audit ${number}`, 170, () => ({ traces, layout })),
    )
  );
}

function auditSection(audit, number) {
  const checks = distinct(audit.tasks.flatMap((task) => task.checks.map((check) => check.name)));
  const verdicts = Object.keys(VERDICT_TONES);
  const tasks = verdicts.flatMap((verdict) => audit.tasks.filter((task) => task.verdict === verdict));
  const body = h("section.card.flush.audit");
  let [verdict, most] = ["", TASKS_AT_ONCE];
  const show = () => {
    const text = search.value.toLowerCase();
    const words = (task) =>
      [task.task, task.reason, ...task.findings.flatMap((finding) => [finding.check, finding.summary])].join("\n");
    const found = tasks.filter(
      (task) => (!verdict || task.verdict === verdict) && words(task).toLowerCase().includes(text),
    );
    const more = () => {
      most += TASKS_AT_ONCE;
      show();
    };
    const heads = ["Task", "Verdict", ...checks.map((name) => h("span.upright", name)), "Reason"];
    const rest =
      found.length > most &&
      h(".pager", h("button", { onclick: more }, `Show more of the remaining ${count(found.length - most)}`));
    fill(
      body,
      table(
        heads,
        found.slice(0, most).flatMap((task) => taskRows(task, checks)),
      ),
      rest,
    );
  };
  const search = h("input", {
    type: "search",
    placeholder: "Find a task or a finding",
    "aria-label": "Find a task or a finding",
    oninput: show,
  });
  const which = choice(
    [
      ["", "All"],
      ["rejected", "Rejected"],
      ["admitted", "Admitted"],
      ["error", "Errors"],
    ],
    verdict,
    (chosen) => {
      verdict = chosen;
      show();
    },
  );
  show();
  const share = (label, verdict, detail) =>
    tile(label, count(tasks.filter((task) => task.verdict === verdict).length), detail);
  return [
    report.audits.length > 1 && h("h2.section", audit.name),
    h(
      ".tiles",
      tile(
        "Tasks",
        count(tasks.length),
        `${counted(sum(tasks.flatMap((task) => task.checks.map((check) => check.runs))), "run")} of their verifiers`,
      ),
      share("Admitted", "admitted", "no defect was found"),
      share("Rejected", "rejected", "the reward cannot be trusted"),
      share("Errors", "error", "they have no verdict"),
    ),
    checksCard(audit, number, checks),
    h(".toolbar", search, which, h("span.hint.push", "Click a task for its evidence.")),
    body,
  ];
}

function auditsView() {
  return { node: h(".stack", report.audits.map(auditSection)), update() {} };
}
