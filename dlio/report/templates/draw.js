const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function draw(place, traces, layout) {
  const axis = { gridcolor: "#e8ebef", linecolor: "#c9cfd7", zeroline: false, automargin: true };
  const whole = {
    height: 220,
    margin: { l: 8, r: 12, t: 8, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4b5563" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    barmode: "stack",
    hovermode: "x unified",
    ...layout,
    xaxis: { ...axis, showgrid: false, showline: true, ticks: "outside", tickcolor: axis.linecolor, ...layout.xaxis },
    yaxis: { ...axis, rangemode: "tozero", ...layout.yaxis },
  };
  const modeBarButtons = [["toImage", "resetScale2d"]]; // those that work offline
  const config = { responsive: true, displaylogo: false, typesetMath: false, modeBarButtons };
  return Plotly.react(place, traces, whole, config);
}
