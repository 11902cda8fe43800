// What IndexShare's jobs found.

const fullLayers = (pattern) => [...pattern].filter((role) => role === "F").length;
const relative = (loss, base) => `${loss < base ? "−" : "+"}${Math.abs(100 * (loss / base - 1)).toFixed(2)}%`;

function patternCard(pattern) {
  const layers = [...pattern].map((role, layer) => h(`span.layer${role === "F" ? ".full" : ""}`, layer));
  return card(
    "Pattern",
    "a Full layer has an indexer, and the Shared layers after it reuse its selection",
    h(".layers", layers),
  );
}

function searchCards(job, key) {
  const { sizes, overlap } = job;
  const x = sizes.map((size) => size.full_layers);
  const title = (text) => ({ text, font: { size: 11 }, standoff: 6 });
  const margin = { l: 52, r: 12, t: 8, b: 40 };
  const losses = () => ({
    traces: [
      { x, y: sizes.map((size) => size.loss), mode: "lines+markers", line: { color: PALETTE[0] }, name: "loss" },
    ],
    layout: { margin, xaxis: { autorange: "reversed", title: title("Full layers") }, yaxis: { hoverformat: ".4f" } },
  });
  const path = () => {
    const z = sizes.map((size) => [...size.pattern].map((role) => +(role === "F")));
    const colours = {
      colorscale: [
        [0, theme("grid")],
        [1, PALETTE[0]],
      ],
      zmin: 0,
      zmax: 1,
      showscale: false,
      xgap: 1,
      ygap: 1,
    };
    return {
      traces: [{ type: "heatmap", z, y: x, ...colours, hovertemplate: "layer %{x}, with %{y} Full<extra></extra>" }],
      layout: {
        margin,
        hovermode: "closest",
        xaxis: { title: title("Layer") },
        yaxis: { title: title("Full layers"), showgrid: false },
      },
    };
  };
  const shares = () => {
    const colours = {
      colorscale: [
        [0, theme("card")],
        [1, PALETTE[1]],
      ],
      xgap: 1,
      ygap: 1,
      colorbar: { thickness: 8, outlinewidth: 0, tickformat: ".0%" },
    };
    return {
      traces: [
        {
          type: "heatmap",
          x: overlap.layers,
          y: overlap.layers,
          z: overlap.shares,
          ...colours,
          hovertemplate: "layers %{x} and %{y}: %{z:.0%}<extra></extra>",
        },
      ],
      layout: {
        margin,
        hovermode: "closest",
        xaxis: { title: title("Layer") },
        yaxis: { title: title("Layer"), autorange: "reversed", showgrid: false },
      },
    };
  };
  return [
    card("Loss", "as indexers are removed", plot(`${key} loss`, 320, losses)),
    card("The search", "which layers were still Full", plot(`${key} path`, 320, path)),
    card("Overlap", "selected tokens that two layers share", plot(`${key} overlap`, 320, shares)),
  ];
}

function trainingCards(job, key) {
  const curve = (name, title, hint, type) => {
    const rows = job.steps.filter((row) => row[name] != null);
    const traces = [
      {
        x: rows.map((row) => row.step),
        y: rows.map((row) => row[name]),
        mode: rows.length > 1 ? "lines" : "markers",
        line: { color: PALETTE[0] },
        name,
      },
    ];
    const x = job.settings.warmup_steps + 0.5;
    const marks = job.settings.warmup_steps > 0 &&
      job.settings.sparse_steps > 0 &&
      name === "kl" && {
        shapes: [
          {
            type: "line",
            x0: x,
            x1: x,
            yref: "paper",
            y0: 0,
            y1: 1,
            line: { color: theme("faint"), width: 1, dash: "dot" },
          },
        ],
        annotations: [{ x, yref: "paper", y: 1, text: "sparse attention", xanchor: "left", showarrow: false }],
      };
    return (
      rows.length > 0 &&
      card(
        title,
        hint,
        plot(`${key} ${name}`, 240, () => ({ traces, layout: { ...marks, yaxis: { type, hoverformat: ".4~g" } } })),
      )
    );
  };
  return [
    curve("kl", "KL", "from attention to the indexers' scores, by step", "log"),
    curve("loss", "The model's loss", "by step", "linear"),
  ];
}

function indexSection(job, number) {
  const isSearch = job.job === "index search";
  const [before, after] = isSearch
    ? [job.sizes[0]?.loss, job.sizes.at(-1)?.loss]
    : [job.losses.dense, job.losses.sparse];
  const tiles = [
    tile(
      "Full layers",
      [fullLayers(job.pattern), h("span.from", ` of ${job.pattern.length}`)],
      isSearch ? "after the search" : "their indexers were trained",
    ),
    before != null &&
      after != null &&
      tile(
        isSearch ? "Loss" : "Held-out loss",
        [h("span.from", `${before.toFixed(4)} → `), after.toFixed(4)],
        `${relative(after, before)} ${isSearch ? "on the searched text" : "from dense to sparse"}`,
      ),
    !isSearch &&
      tile(
        "KL",
        [h("span.from", `${figure(job.steps[0]?.kl)} → `), figure(job.steps.at(-1)?.kl)],
        `in ${counted(job.steps.length, "step")}`,
      ),
    tile(
      "Sequence length",
      figure(job.settings.tokens),
      job.settings.index_topk ? `tokens, of which a query reads ${figure(job.settings.index_topk)}` : "tokens",
    ),
  ];
  const cards = (isSearch ? searchCards : trainingCards)(job, `index ${number}`);
  return [
    h("h2.section", job.name, h("span.hint", job.job)),
    h(".tiles", tiles),
    patternCard(job.pattern),
    h(".grid.wide", cards),
  ];
}

function indexShareView() {
  return { node: h(".stack", report.indexes.map(indexSection)), update() {} };
}
