const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function draw(place, traces, layout) {
  const axis = { gridcolor: "#e8ebef", linecolor: "#c9cfd7", tickcolor: "#c9cfd7", zeroline: false };
  const titled = (own) => ({ ...own, title: { font: { size: 12 }, standoff: 10, ...own?.title } });
  const whole = {
    height: 200,
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4b5563" },
    showlegend: false,
    legend: { x: 0.01, y: 0.98 },
    barmode: "stack",
    hovermode: "x unified",
    ...layout,
    margin: { l: 52, r: 16, t: 10, b: 50, ...layout.margin },
    xaxis: { ...axis, showgrid: false, showline: true, ticks: "outside", ...titled(layout.xaxis) },
    yaxis: { ...axis, rangemode: "tozero", ticklabelstandoff: 6, ...titled(layout.yaxis) },
  };
  const modeBarButtons = [["toImage", "resetScale2d"]]; // those that work offline
  const config = { responsive: true, displaylogo: false, typesetMath: false, modeBarButtons };
  return Plotly.react(place, traces, whole, config);
}
