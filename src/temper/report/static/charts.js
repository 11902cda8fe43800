// Plotly, in the page's style. A chart is drawn when it comes into view, and keeps its zoom when it gets new data.

const PALETTE = ["#d9622b", "#2f7fc1", "#2a9d78", "#9460c4", "#c79a1b", "#d0508b", "#5aa9b8", "#7d8694"];
const colourOf = (number) => PALETTE[number % PALETTE.length];
const faded = (colour, opacity) =>
  colour +
  Math.round(opacity * 255)
    .toString(16)
    .padStart(2, "0");
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads tags and links in its labels. */
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const plots = new Map();
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      watcher.unobserve(target);
      setTimeout(draw, 0, target); // One in each task, so that the page answers meanwhile.
    }
  },
  { rootMargin: "60px" },
);

/** `build` gives {traces, layout, onclick}. */
function plot(key, height, build) {
  if (!plots.has(key)) plots.set(key, h(".plot"));
  const node = Object.assign(plots.get(key), { build });
  node.style.height = `${height}px`;
  watcher.unobserve(node);
  watcher.observe(node);
  return node;
}

function axis(own) {
  const lines = { gridcolor: theme("grid"), linecolor: theme("line"), zeroline: false, ticklabelstandoff: 4 };
  return { ...lines, exponentformat: "e", ...own };
}

async function draw(node) {
  if (!node.isConnected) return;
  const { traces, layout, onclick } = node.build();
  const font = { family: theme("sans"), size: 11, color: theme("faint") };
  const whole = {
    font,
    margin: { l: 46, r: 12, t: 8, b: 26 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    legend: { traceorder: "reversed" }, // The first line is drawn last, and still heads the pointer's list.
    hovermode: "x unified",
    hoverdistance: 60,
    hoverlabel: {
      bgcolor: theme("card"),
      bordercolor: theme("line"),
      font: { ...font, size: 12, color: theme("ink") },
      namelength: 48,
    },
    uirevision: "kept",
    ...layout,
    xaxis: axis({ showgrid: false, showline: true, spikethickness: -2, spikecolor: theme("faint"), ...layout.xaxis }),
    yaxis: axis({ nticks: 6, automargin: true, ...layout.yaxis }),
  };
  await Plotly.react(node, traces, whole, { displayModeBar: false, responsive: true, showTips: false });
  node.removeAllListeners("plotly_click");
  if (onclick) node.on("plotly_click", ({ points }) => onclick(points[0]));
  node.dataset.drawn = "";
}

function forgetUnusedPlots() {
  for (const [key, node] of plots) {
    if (node.isConnected) continue;
    watcher.unobserve(node);
    Plotly.purge(node);
    plots.delete(key);
  }
}

/** `entries` have a name and a colour, and perhaps a dash. */
function legend(entries) {
  const mark = ({ colour, dash }) =>
    dash ? h("span.swatch.dashed", { style: { borderColor: colour } }) : swatch(colour);
  return h(
    ".legend",
    entries.map((entry) => h("span", mark(entry), entry.name)),
  );
}

function card(title, hint, ...content) {
  return h("section.card", h("h2", title, hint && h("span.hint", hint)), content);
}
