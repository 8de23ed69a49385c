"use strict";
// The script of review.html. Users' text is only ever inserted as text nodes or attribute values.

const STEP_SECONDS = 0.25;
const NEW_SEGMENT_SECONDS = 2;
const MIN_VIEW_SECONDS = 10;
const DEFAULT_VIEW_SECONDS = 300;
const NUMBER_TIMEOUT_MS = 800; // between the digits of one class number
const QUEUE_PAGE_ROWS = 200;
const MAX_UNDO_STEPS = 1000;
const AXIS_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];
const LANE_HEIGHT = 24;
const CURVE_HEIGHT = 110;
const AXIS_HEIGHT = 18;

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const video = getElement("video");
const timeline = getElement("timeline");
const storageKey = `dhbow-review-${document.body.dataset.storageKey}`;

// A segment's status is "" until it is "accepted", "rejected" or "edited". Its id is its index in this list.
const segments = data.recordings.flatMap((recording, recordingIndex) =>
  recording.segments.map(([start, end, classIndex, score]) => ({ recordingIndex, start, end, classIndex, score, status: "" })),
);
const undoStack = [];
const state = {
  recordingIndex: -1,
  selectedId: null,
  queue: [],
  time: 0,
  stopTime: null,
  viewStart: 0,
  viewSeconds: 1,
  digits: "",
  digitTime: 0,
  hasUnsavedChanges: false,
};

const getRecording = () => data.recordings[state.recordingIndex];
const getSelected = () => segments[state.selectedId];
const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

function formatTime(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const minutes = Math.floor(rounded / 60);
  const secondsText = (rounded % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  return minutes < 60 ? `${minutes}:${secondsText}` : `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${secondsText}`;
}

function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "rect", "path", "pattern", "polyline", "text", "title"].includes(tag);
  const element = isSvg ? document.createElementNS(timeline.namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Storage

function saveChanges() {
  const changes = [...segments.entries()].filter(([, segment]) => segment.status);
  try {
    localStorage.setItem(storageKey, JSON.stringify(changes));
  } catch {
    state.hasUnsavedChanges = true; // the browser then asks before it closes the page
  }
}

function restoreChanges() {
  try {
    for (const [id, segment] of JSON.parse(localStorage.getItem(storageKey) ?? "[]")) segments[id] = segment;
  } catch {
    // Storage is disabled, so `saveChanges` stored nothing.
  }
}

// The annotation file

function listLabelRows(recording, recordingSegments) {
  const omitsUnreviewed = getElement("omit-unreviewed").checked;
  const isOmitted = (segment) => omitsUnreviewed && !segment.status;
  const kept = recordingSegments.filter((segment) => segment.status !== "rejected" && !isOmitted(segment));
  const rows = kept.map((segment) => [segment.start, segment.end, data.classes[segment.classIndex].cell]);

  // If the classes cover all time, a gap cannot be background. Unknown time must not hide a kept segment.
  const unknown = data.hasBackground ? recordingSegments.filter(isOmitted) : [{ start: 0, end: recording.duration }];
  for (let { start, end } of unknown) {
    for (const segment of kept) {
      if (segment.start >= end) break;
      if (segment.start > start) rows.push([start, segment.start, data.unknownLabel]);
      start = Math.max(start, segment.end);
    }
    if (start < end) rows.push([start, end, data.unknownLabel]);
  }

  // The last row shows that the recording is annotated to its end.
  const lastEnd = rows.reduce((maximum, [, end]) => Math.max(maximum, end), 0);
  rows.push([lastEnd, recording.duration, data.backgroundLabel]);
  return rows.filter(([start, end]) => start.toFixed(3) !== end.toFixed(3)).sort((a, b) => a[0] - b[0]);
}

function formatLabels() {
  const segmentsByRecording = Map.groupBy(segments.toSorted((a, b) => a.start - b.start), (segment) => segment.recordingIndex);
  const lines = data.recordings.flatMap((recording, index) =>
    listLabelRows(recording, segmentsByRecording.get(index) ?? []).map(
      ([start, end, label]) => `${recording.cell},${start.toFixed(3)},${end.toFixed(3)},${label}\n`,
    ),
  );
  return `video,start,end,${data.labelColumn}\n${lines.join("")}`;
}

function downloadLabels() {
  const url = URL.createObjectURL(new Blob([formatLabels()], { type: "text/csv;charset=utf-8" }));
  createElement("a", { href: url, download: "reviewed-labels.csv" }).click();
  state.hasUnsavedChanges = false;
}

// Drawing

const getFill = (classIndex) => (data.classes[classIndex].pattern ? `url(#class-${classIndex})` : data.classes[classIndex].color);
const toPixels = (time) => ((time - state.viewStart) / state.viewSeconds) * timeline.clientWidth;

function drawSegments() {
  const viewEnd = state.viewStart + state.viewSeconds;
  const visible = [...segments.entries()]
    .filter(([, item]) => item.recordingIndex === state.recordingIndex && item.end > state.viewStart && item.start < viewEnd)
    .sort(([, a], [, b]) => a.start - b.start);
  const laneEnds = [0];
  const outlines = [];
  const elements = visible.flatMap(([id, segment]) => {
    const freeLane = laneEnds.findIndex((end) => end <= segment.start);
    const lane = freeLane < 0 ? laneEnds.length : freeLane;
    laneEnds[lane] = segment.end;
    const x = Math.max(toPixels(segment.start), 0);
    const box = { x, y: lane * LANE_HEIGHT + 2, width: Math.max(toPixels(segment.end) - x, 2), height: LANE_HEIGHT - 4 };
    const { name, color, text_color: textColor } = data.classes[segment.classIndex];
    const opacity = segment.status === "rejected" ? 0.2 : 1;
    const fill = getFill(segment.classIndex);
    const parts = [createElement("rect", { ...box, fill, opacity, "data-id": id }, createElement("title", {}, name))];
    const text = `${{ accepted: "✓ ", edited: "✓ ", rejected: "✗ " }[segment.status] ?? ""}${name}`;
    if (box.width > 7 * text.length + 6) {
      const style = { fill: textColor, stroke: color, "stroke-width": 3, "paint-order": "stroke", opacity };
      parts.push(createElement("text", { x: x + 4, y: box.y + 14, ...style }, text));
    }
    if (id === state.selectedId) outlines.push(createElement("rect", { ...box, fill: "none", stroke: "black", "stroke-width": 3 }));
    return parts;
  });
  return { elements: [...elements, ...outlines], height: laneEnds.length * LANE_HEIGHT };
}

function drawCurves(top) {
  const { curves } = getRecording();
  if (!curves) return [];
  curves.values ??= Uint8Array.from(atob(curves.levels), (character) => character.charCodeAt(0));
  const length = curves.values.length / data.classes.length;
  const toIndex = (time) => (time - curves.start) / curves.period;
  const first = Math.max(Math.floor(toIndex(state.viewStart)), 0);
  const stop = Math.min(Math.ceil(toIndex(state.viewStart + state.viewSeconds)) + 1, length);
  const stride = Math.ceil((stop - first) / timeline.clientWidth) || 1;
  const elements = [1, 0.5].flatMap((probability) => {
    const y = top + (1 - probability) * CURVE_HEIGHT;
    return [
      createElement("path", { d: `M0 ${y}H${timeline.clientWidth}`, stroke: "#cfd6df" }),
      createElement("text", { x: 2, y: y + 11, fill: "#566274" }, `probability ${probability}`),
    ];
  });
  for (const [classIndex, { color, dashes }] of data.classes.entries()) {
    const points = [];
    for (let index = first; index < stop; index += stride) {
      const offset = classIndex * length;
      const level = Math.max(...curves.values.subarray(offset + index, offset + Math.min(index + stride, length)));
      points.push(`${toPixels(curves.start + index * curves.period).toFixed(1)},${(top + (1 - level / 255) * CURVE_HEIGHT).toFixed(1)}`);
    }
    const width = classIndex === getSelected()?.classIndex ? 3 : 1.3;
    const style = { fill: "none", stroke: color, "stroke-width": width, "stroke-dasharray": dashes };
    elements.push(createElement("polyline", { points: points.join(" "), ...style }));
  }
  return elements;
}

function drawAxis(top) {
  const interval = AXIS_INTERVALS.find((seconds) => (seconds / state.viewSeconds) * timeline.clientWidth >= 70) ?? AXIS_INTERVALS.at(-1);
  const elements = [createElement("path", { d: `M0 ${top}H${timeline.clientWidth}`, stroke: "#566274" })];
  for (let time = Math.ceil(state.viewStart / interval) * interval; time < state.viewStart + state.viewSeconds; time += interval) {
    const x = toPixels(time);
    elements.push(createElement("path", { d: `M${x} ${top}v5`, stroke: "#566274" }));
    elements.push(createElement("text", { x: x + 3, y: top + 14, fill: "#566274" }, formatTime(time)));
  }
  return elements;
}

function drawPlayhead() {
  getElement("playhead")?.setAttribute("transform", `translate(${toPixels(state.time)})`);
}

function drawTimeline() {
  const lanes = drawSegments();
  const axisTop = lanes.height + 6 + (getRecording().curves ? CURVE_HEIGHT : 0);
  timeline.setAttribute("height", axisTop + AXIS_HEIGHT);
  timeline.replaceChildren(
    createElement("rect", { width: "100%", height: lanes.height, fill: "#eef1f5" }),
    ...lanes.elements,
    ...drawCurves(lanes.height + 6),
    ...drawAxis(axisTop),
    createElement("path", { id: "playhead", d: `M0 0V${axisTop + 5}`, stroke: "#c00", "stroke-width": 2 }),
  );
  drawPlayhead();
}

function drawQueue() {
  const position = Math.max(state.queue.indexOf(state.selectedId), 0);
  const first = Math.max(position - QUEUE_PAGE_ROWS / 2, 0);
  const ids = state.queue.slice(first, first + QUEUE_PAGE_ROWS);
  const rows = ids.map((id) => {
    const { recordingIndex, start, classIndex, score, status } = segments[id];
    const texts = [data.recordings[recordingIndex].name, formatTime(start), data.classes[classIndex].name, score?.toFixed(2) ?? "", status];
    const cells = texts.map((text) => createElement("td", { title: text }, createElement("bdi", {}, text)));
    return createElement("tr", { "data-id": id, class: status, "aria-selected": id === state.selectedId }, ...cells);
  });
  getElement("queue").replaceChildren(...rows);
  const frame = getElement("queue-frame");
  const selectedRow = rows[position - first];
  if (selectedRow) frame.scrollTop = clamp(frame.scrollTop, selectedRow.offsetTop + 80 - frame.clientHeight, selectedRow.offsetTop - 60);
  getElement("queue-note").textContent = ids.length ? `Segments ${first + 1} to ${first + ids.length} of ${state.queue.length}` : "No segments";
}

function drawPage() {
  const selected = getSelected();
  const reviewedCount = segments.filter((segment) => segment.status).length;
  getElement("progress").textContent = `${reviewedCount} of ${segments.length} segments reviewed`;
  getElement("selection").textContent = selected
    ? `${data.classes[selected.classIndex].name}, ${formatTime(selected.start, 2)} to ${formatTime(selected.end, 2)}`
    : "";
  for (const [index, button] of [...getElement("legend").children].entries()) {
    button.setAttribute("aria-pressed", index === selected?.classIndex);
  }
  drawTimeline();
  drawQueue();
}

// Navigation

function showMessage(text) {
  getElement("message").hidden = !text;
  getElement("message-text").textContent = text;
}

function loadVideo() {
  const { url } = getRecording();
  showMessage(url ? "" : "This page has no video of this recording. To watch it, choose its file:");
  if (url) video.src = url;
  else video.removeAttribute("src");
  video.load();
}

function showRecording(recordingIndex) {
  if (recordingIndex === state.recordingIndex) return;
  state.recordingIndex = recordingIndex;
  state.viewSeconds = clamp(getRecording().duration, STEP_SECONDS, DEFAULT_VIEW_SECONDS);
  state.viewStart = 0;
  getElement("recordings").selectedIndex = recordingIndex;
  loadVideo();
}

function centerView() {
  state.viewStart = clamp(state.time - state.viewSeconds / 2, 0, Math.max(getRecording().duration - state.viewSeconds, 0));
}

function followPlayhead() {
  if (state.time < state.viewStart || state.time > state.viewStart + state.viewSeconds) {
    centerView();
    drawTimeline();
  }
  drawPlayhead();
}

function seekTo(time) {
  state.time = clamp(time, 0, getRecording().duration);
  state.stopTime = null;
  if (video.readyState) video.currentTime = state.time + getRecording().clockOffset;
  followPlayhead();
}

function zoomView(factor) {
  state.viewSeconds = Math.min(Math.max(state.viewSeconds * factor, MIN_VIEW_SECONDS), getRecording().duration || 1);
  centerView();
  drawTimeline();
}

function playVideo() {
  video.play().catch(() => {}); // loading another video interrupts this call, and the "error" event reports a failure
}

function playSegment() {
  if (!getSelected()) return;
  seekTo(getSelected().start);
  state.stopTime = getSelected().end;
  playVideo();
}

function sortQueue() {
  const ids = [...segments.keys()];
  const compareTimes = (a, b) => segments[a].recordingIndex - segments[b].recordingIndex || segments[a].start - segments[b].start;
  const compareScores = (a, b) => (segments[a].score ?? 0) - (segments[b].score ?? 0);
  state.queue = getElement("only-current").checked ? ids.filter((id) => segments[id].recordingIndex === state.recordingIndex) : ids;
  state.queue.sort(getElement("order").value === "time" ? compareTimes : compareScores);
}

function selectSegment(id) {
  state.selectedId = id ?? null;
  state.digits = "";
  if (getSelected()) {
    showRecording(getSelected().recordingIndex);
    video.pause();
    seekTo(getSelected().start);
    centerView();
  }
  drawPage();
}

function selectAdjacent(direction) {
  selectSegment(state.queue[clamp(state.queue.indexOf(state.selectedId) + direction, 0, state.queue.length - 1)]);
}

function selectNextUnreviewed() {
  const position = state.queue.indexOf(state.selectedId) + 1;
  const ids = [...state.queue.slice(position), ...state.queue.slice(0, position)];
  selectSegment(ids.find((id) => !segments[id].status) ?? state.selectedId);
}

// Editing

function replaceSegment(id, segment) {
  undoStack.push([id, segments[id]]);
  undoStack.splice(0, undoStack.length - MAX_UNDO_STEPS);
  segments[id] = segment;
  saveChanges();
}

function editSelected(changes) {
  if (!getSelected()) return;
  replaceSegment(state.selectedId, { ...getSelected(), status: "edited", ...changes });
  drawPage();
}

function decideSelected(status) {
  editSelected({ status });
  selectNextUnreviewed();
}

function setBounds(start, end) {
  if (start >= 0 && start < end && end <= getRecording().duration) editSelected({ start, end });
}

function moveSelected(direction, movesOnlyEnd) {
  if (!getSelected()) return;
  const { start, end } = getSelected();
  const shift = clamp(direction * STEP_SECONDS, movesOnlyEnd ? -Infinity : -start, getRecording().duration - end);
  setBounds(movesOnlyEnd ? start : start + shift, Math.min(end + shift, getRecording().duration));
  seekTo(movesOnlyEnd ? getSelected().end : getSelected().start);
}

function addSegment() {
  const end = Math.min(state.time + NEW_SEGMENT_SECONDS, getRecording().duration);
  if (!data.classes.length || end <= state.time) return;
  const classIndex = getSelected()?.classIndex ?? 0;
  replaceSegment(segments.length, { recordingIndex: state.recordingIndex, start: state.time, end, classIndex, score: null, status: "edited" });
  sortQueue();
  selectSegment(segments.length - 1);
}

function undoEdit() {
  if (!undoStack.length) return;
  const [id, segment] = undoStack.pop();
  if (segment) segments[id] = segment;
  else segments.pop();
  saveChanges();
  sortQueue();
  selectSegment(id < segments.length ? id : state.queue[0]);
}

function enterDigit(digit, time) {
  const digits = time - state.digitTime < NUMBER_TIMEOUT_MS ? state.digits + digit : digit;
  state.digits = data.classes[Number(digits) - 1] ? digits : digit;
  state.digitTime = time;
  if (data.classes[Number(state.digits) - 1]) editSelected({ classIndex: Number(state.digits) - 1 });
}

const ACTIONS_BY_KEY = {
  arrowdown: () => selectAdjacent(1),
  arrowup: () => selectAdjacent(-1),
  arrowleft: (event) => moveSelected(-1, event.shiftKey),
  arrowright: (event) => moveSelected(1, event.shiftKey),
  " ": () => (video.paused ? playVideo() : video.pause()),
  ",": () => seekTo(state.time - STEP_SECONDS),
  ".": () => seekTo(state.time + STEP_SECONDS),
  "+": () => zoomView(0.5),
  "=": () => zoomView(0.5),
  "-": () => zoomView(2),
  a: () => decideSelected("accepted"),
  d: downloadLabels,
  i: () => setBounds(state.time, getSelected()?.end),
  n: addSegment,
  o: () => setBounds(getSelected()?.start, state.time),
  p: playSegment,
  r: () => decideSelected("rejected"),
  z: undoEdit,
};

function handleKey(event) {
  const isForControl = event.target.matches("select") || (event.key === " " && event.target.matches("button, input"));
  if (isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = /^\d$/.test(event.key) ? () => enterDigit(event.key, event.timeStamp) : ACTIONS_BY_KEY[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  event.stopPropagation(); // the video's own controls would also react
  action(event);
}

// Setup

function createLegend() {
  for (const [classIndex, { name, color, pattern }] of data.classes.entries()) {
    const tile = createElement(
      "pattern",
      { id: `class-${classIndex}`, width: 8, height: 8, patternUnits: "userSpaceOnUse" },
      createElement("rect", { width: 8, height: 8, fill: color }),
      createElement("path", { d: pattern, stroke: "white", "stroke-width": 2, "stroke-opacity": 0.75 }),
    );
    const swatch = createElement("svg", { width: 20, height: 14 }, tile, createElement("rect", { width: 20, height: 14, fill: getFill(classIndex) }));
    const button = createElement("button", {}, createElement("kbd", {}, String(classIndex + 1)), swatch, name);
    button.addEventListener("click", () => editSelected({ classIndex }));
    getElement("legend").append(button);
  }
}

function addListeners() {
  const listen = (id, type, listener) => getElement(id).addEventListener(type, listener);
  for (const [id, key] of Object.entries({ accept: "a", reject: "r", add: "n", undo: "z", download: "d" })) {
    listen(id, "click", ACTIONS_BY_KEY[key]);
  }
  for (const id of ["order", "only-current"]) {
    listen(id, "change", () => {
      sortQueue();
      drawPage();
    });
  }
  listen("recordings", "change", (event) => {
    showRecording(event.target.selectedIndex);
    seekTo(0);
    sortQueue();
    selectSegment(state.queue.find((id) => segments[id].recordingIndex === state.recordingIndex));
  });
  listen("queue", "click", (event) => selectSegment(Number(event.target.closest("tr").dataset.id)));
  listen("timeline", "click", (event) => {
    const x = event.clientX - timeline.getBoundingClientRect().left;
    seekTo(state.viewStart + (x / timeline.clientWidth) * state.viewSeconds);
    if (event.target.dataset.id) state.selectedId = Number(event.target.dataset.id);
    drawPage();
  });
  listen("video-file", "change", (event) => {
    const [file] = event.target.files;
    if (!file) return;
    Object.assign(getRecording(), { url: URL.createObjectURL(file), clockOffset: getRecording().fileClockOffset });
    event.target.value = "";
    loadVideo();
  });
  listen("video", "error", () => showMessage("The video has moved, or this browser cannot play it. Choose its file, or a copy:"));
  listen("video", "loadedmetadata", () => (video.currentTime = state.time + getRecording().clockOffset));
  listen("video", "timeupdate", () => {
    if (!video.readyState) return;
    state.time = clamp(video.currentTime - getRecording().clockOffset, 0, getRecording().duration);
    if (state.stopTime !== null && state.time >= state.stopTime) {
      video.pause();
      seekTo(state.stopTime);
    }
    followPlayhead();
  });
  // A control that was used with the mouse must not keep the keys that it shares with the page.
  document.addEventListener("change", (event) => event.target.blur());
  document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
  document.addEventListener("keydown", handleKey, true);
  window.addEventListener("resize", drawTimeline);
  window.addEventListener("beforeunload", (event) => state.hasUnsavedChanges && event.preventDefault());
}

if (data.recordings.length) {
  restoreChanges();
  createLegend();
  getElement("recordings").append(...data.recordings.map(({ name }) => createElement("option", {}, name)));
  addListeners();
  sortQueue();
  const firstId = state.queue.find((id) => !segments[id].status) ?? state.queue[0];
  showRecording(segments[firstId]?.recordingIndex ?? 0);
  selectSegment(firstId);
} else {
  getElement("progress").textContent = "There are no recordings.";
}
