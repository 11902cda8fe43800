// What the trainer and the episodes were doing, on one clock.

const PHASES = [
  { key: "train", name: "training", colour: PALETTE[0] },
  { key: "wait", name: "waiting for episodes", colour: "#b9bfc9" },
  { key: "push", name: "pushing weights", colour: PALETTE[3] },
  { key: "probe", name: "probing parity", colour: PALETTE[5] },
  { key: "eval", name: "evaluating", colour: PALETTE[4] },
  { key: "checkpoint", name: "saving", colour: PALETTE[6] },
];
const STATES = [
  { key: "generating", name: "generating", colour: PALETTE[1] },
  { key: "environment", name: "in tools or reward", colour: PALETTE[2] },
  { key: "queued", name: "queued", colour: PALETTE[7] },
];

function phaseTraces(steps) {
  return PHASES.map(({ key, name, colour }) => {
    const own = steps.filter((step) => step.spans[key]);
    return {
      type: "bar",
      orientation: "h",
      base: own.map((step) => step.spans[key][0]),
      x: own.map((step) => step.spans[key][1]),
      y: own.map(() => 0),
      width: 1,
      marker: { color: colour, line: { width: 0 } },
      hovertext: own.map((step) => `step ${step.step}: ${name}, ${duration(step.spans[key][1])}`),
      hoverinfo: "text",
    };
  });
}

/** The edges of all slices, and a way to read any count in them. Between two laps that do not touch there is a gap. */
function slicesOf(steps) {
  const slices = [];
  let end = -Infinity;
  for (const step of steps.filter((step) => step.lap)) {
    const { seconds, episodes } = step.lap;
    const length = episodes.generating?.length ?? 0;
    const start = Math.max(step.end - seconds, step.start);
    if (start - end > 0.05 * seconds && slices.length) slices.push({ x: end });
    for (let at = 0; at < length; at++)
      slices.push({ x: start + ((step.end - start) * at) / length, lap: step.lap, at });
    end = step.end;
  }
  if (slices.length) slices.push({ x: end });
  return { x: slices.map(({ x }) => x), read: (kind, key) => slices.map(({ lap, at }) => lap?.[kind][key]?.[at] ?? 0) };
}

function timelineCard(stage, lastSteps) {
  const steps = stage.timeline;
  const slices = slicesOf(steps);
  const engines = distinct(steps.flatMap((step) => Object.keys(step.lap?.engines ?? {})));
  const heights = {
    trainer: 44,
    episodes: slices.x.length ? 170 : 0,
    engines: engines.length > 1 ? Math.min(400, 22 * engines.length) : 0,
  };
  const GAP = 16;
  const total =
    sum(
      Object.values(heights)
        .filter(Boolean)
        .map((height) => height + GAP),
    ) - GAP;
  const domain = (above, height) => [Math.max(0, 1 - (above + height) / total), 1 - above / total];
  const build = () => {
    const traces = phaseTraces(steps);
    const shown = steps.slice(-lastSteps);
    const labelled = shown.length <= 60 ? steps.slice(-120) : [];
    const layout = {
      hovermode: "closest",
      barmode: "overlay",
      margin: { l: heights.engines ? 130 : 64, r: 12, t: 20, b: 30 },
      xaxis: {
        range: [shown[0].start, shown.at(-1).end],
        ticksuffix: " s",
        exponentformat: "none",
        hoverformat: ",.1f",
        anchor: "free",
        position: 0,
      },
      yaxis: {
        domain: domain(0, heights.trainer),
        range: [-0.5, 0.5],
        tickvals: [0],
        ticktext: ["Trainer"],
        showgrid: false,
        fixedrange: true,
      },
      annotations: labelled.map((step) => ({
        x: (step.start + step.end) / 2,
        text: String(step.step),
        yref: "paper",
        y: 1,
        yanchor: "bottom",
        showarrow: false,
      })),
      shapes: labelled.map(({ end }) => ({
        type: "line",
        x0: end,
        x1: end,
        yref: "paper",
        y0: 0,
        y1: 1,
        line: { color: theme("line"), width: 1 },
      })),
    };
    if (heights.episodes) {
      layout.yaxis2 = axis({
        domain: domain(heights.trainer + GAP, heights.episodes),
        title: { text: "Episodes", font: { size: 11 } },
        rangemode: "tozero",
        fixedrange: true,
        nticks: 6,
      });
      for (const { key, name, colour } of STATES) {
        const area = {
          stackgroup: "episodes",
          mode: "lines",
          line: { shape: "hv", width: 0, color: colour },
          fillcolor: faded(colour, 0.85),
        };
        traces.push({
          ...area,
          x: slices.x,
          y: slices.read("episodes", key),
          yaxis: "y2",
          hovertemplate: `%{y:.3~g} ${name}<extra></extra>`,
        });
      }
    }
    if (heights.engines) {
      layout.yaxis3 = axis({
        domain: domain(total - heights.engines, heights.engines),
        type: "category",
        autorange: "reversed",
        showgrid: false,
        fixedrange: true,
      });
      const z = engines.map((name) => slices.read("engines", name).slice(0, -1));
      const colorscale = [
        [0, theme("grid")],
        [1, PALETTE[1]],
      ];
      traces.push({
        type: "heatmap",
        x: slices.x,
        y: engines.map(inert),
        z,
        yaxis: "y3",
        zmin: 0,
        ygap: 2,
        colorscale,
        showscale: false,
        hovertemplate: "%{y}: %{z:.3~g} requests<extra></extra>",
      });
    }
    return { traces, layout, scale: lastSteps };
  };
  const entries = [...PHASES.filter(({ key }) => stage.seconds[key]), ...(heights.episodes ? STATES : [])];
  const hint = heights.episodes
    ? "below: the training episodes in flight"
    : "this run has no record of its episodes' time";
  return card("Trainer and engines", hint, legend(entries), plot(`timeline ${stage.number}`, total + 50, build));
}

function secondsCard(stage) {
  const phases = PHASES.filter(({ key }) => stage.seconds[key]);
  const bars = ({ key, name, colour }) => ({
    type: "bar",
    name,
    x: stage.curves.step,
    y: stage.curves[`time/${key}_s`],
    marker: { color: colour, line: { width: 0 } },
  });
  const layout = {
    barmode: "stack",
    bargap: stage.curves.step.length > 150 ? 0 : 0.15,
    yaxis: { hoverformat: ".3~g" },
  };
  return card(
    "Each step",
    "seconds",
    plot(`seconds ${stage.number}`, 200, () => ({ traces: phases.map(bars), layout })),
  );
}

function timelineView() {
  let lastSteps = 12;
  const body = h(".stack");
  const section = (stage) => {
    const total = sum(Object.values(stage.seconds));
    const shares = PHASES.filter(({ key }) => stage.seconds[key]).map(({ key, name, colour }) =>
      tile([swatch(colour), name], percent(stage.seconds[key] / total), duration(stage.seconds[key])),
    );
    return [
      report.stages.length > 1 && h("h2.section", stage.label),
      h(".tiles", shares),
      timelineCard(stage, lastSteps),
      secondsCard(stage),
    ];
  };
  const update = () => {
    const stages = report.stages.filter((stage) => stage.timeline.length);
    fill(body, stages.length ? stages.map(section) : empty("No step has ended yet."));
    forgetUnusedPlots();
  };
  const spans = choice(
    [
      [12, "Last 12 steps"],
      [50, "Last 50"],
      [1e9, "All"],
    ],
    lastSteps,
    (steps) => {
      lastSteps = steps;
      update();
    },
  );
  return {
    node: h(
      ".stack",
      h(".toolbar", spans, h("span.hint.push", "Drag to zoom, or drag the axis to move along it.")),
      body,
    ),
    update,
  };
}
