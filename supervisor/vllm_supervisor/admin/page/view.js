// Turns a /status document into elements. Nothing here changes the page.

// Each tone has a shape of its own, so that no state is told by colour alone.
const ICONS = {
  good: "M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20M7.5 12.5l3 3 6-7",
  busy: "M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20M12 6.5V12l3.5 2",
  warn: "M12 3 1.5 21h21zM12 10v4.5M12 17.5v.1",
  bad: "M8 2h8l6 6v8l-6 6H8l-6-6V8zM9 9l6 6M15 9l-6 6",
  plain: "M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20M8 12h8",
};
const BACKUP_STATES = {
  ready: ["good", "Ready"],
  starting: ["busy", "Starting"],
  preparing: ["busy", "Preparing"],
  none: ["warn", "None"],
};
const NODE_STATES = {
  serving: ["good", "Serving"],
  starting: ["busy", "Starting"],
  stopping: ["busy", "Stopping"],
  backoff: ["busy", "Waiting"],
  failed: ["bad", "Gave up"],
  unknown: ["plain", "Not known"],
};
const RELOAD_STATES = {
  checking: ["busy", "Checking"],
  switching: ["busy", "Switching"],
  done: ["good", "Done"],
  refused: ["warn", "Refused"],
  rolled_back: ["warn", "Rolled back"],
  cancelled: ["plain", "Cancelled"],
};
const OUTCOMES = {
  open: ["warn", "Ongoing"],
  recovered: ["good", "Recovered"],
  gave_up: ["bad", "Gave up"],
  stopped: ["plain", "Stopped"],
};
const REQUEST_COUNTS = {
  waiting: ["Waiting now", "for an engine"],
  held: ["Held", "waited on arrival"],
  replayed: ["Replayed", "sent again from the start"],
  resumed: ["Resumed", "continued by a new engine"],
  forwarded: ["Forwarded", "sent to another replica"],
  failed: ["Failed", "error after reaching the engine"],
  refused: ["Refused", "error before reaching it"],
};
const MINUTE = 60;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;
const TIMELINE_SPANS = [MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY];

// The parts of the page

function connectionView(problem, receivedAt) {
  const age = receivedAt && duration(Math.round((Date.now() - receivedAt) / 1000));
  return html(
    "div",
    { class: "lost bad" },
    icon("bad"),
    html(
      "p",
      {},
      html("strong", {}, problem),
      receivedAt && ` What you see is ${age} old, from ${moment(receivedAt)}.`,
      " This page keeps trying.",
    ),
  );
}

function identityView(status, isOld) {
  return [
    html(
      "div",
      {},
      html("p", { class: "quiet" }, "vllm-supervisor", status.port && ` · port ${status.port}`),
      html("h1", {}, status.model ?? "Supervised server"),
    ),
    isOld ? badge("plain", "Old") : html("span", { class: "badge plain live" }, "Live"),
  ];
}

function reportView(status, isOld) {
  return [
    stateView(status, isOld),
    noticesView(status),
    reloadView(status.reload),
    html(
      "div",
      { class: "columns" },
      html("div", {}, stepsView(status), incidentsView(status), lastFaultView(status.last_fault)),
      html("div", {}, nodesView(status.group), backupsView(status), requestsView(status.requests)),
    ),
  ];
}

function versionsView(status) {
  const facts = [
    `vllm-supervisor ${status.supervisor_version}`,
    status.vllm_version && `${status.engine} ${status.vllm_version}`,
    `supervisor PID ${status.supervisor_pid}`,
    status.engine_pid && `engine PID ${status.engine_pid}`,
  ];
  return [
    facts.filter(Boolean).map((fact) => html("span", {}, fact)),
    html("a", { href: STATUS_URL }, "Status as JSON"),
  ];
}

// The state

function headlineOf(status) {
  const isRecovering = status.recent_incidents.some((incident) => !incident.outcome);
  switch (status.state) {
    case "serving":
      if (status.failover.stalled) return { tone: "bad", title: "Stalled" };
      if (status.bad_output) return { tone: "bad", title: "Serving bad output" };
      if (status.cordoned) return { tone: "warn", title: "Serving, cordoned" };
      if (status.degraded.length) return { tone: "warn", title: "Serving, degraded" };
      return { tone: "good", title: "Serving" };
    case "starting":
      return { tone: "busy", title: isRecovering ? "Starting after a fault" : "Starting" };
    case "stopping":
      return isRecovering ? { tone: "bad", title: "Stopping after a fault" } : { tone: "busy", title: "Stopping" };
    case "backoff":
      if (status.group?.nodes.some((node) => node.problem)) return { tone: "bad", title: "Waiting for other nodes" };
      return { tone: "bad", title: "Down, waiting" };
    default:
      return { tone: "bad", title: label(status.state) };
  }
}

function stateView(status, isOld) {
  const { tone, title } = headlineOf(status);
  const time = `for ${duration(Math.floor(status.seconds_in_state))}, since ${moment(status.since)}`;
  const isDown = status.state !== "serving";
  const [incident] = status.recent_incidents;
  const cause = isDown && incident?.outcome !== "recovered" && incident?.root_cause;
  return html(
    "section",
    { id: "state", "data-key": "state", class: `card ${tone}`, "aria-labelledby": "headline" },
    html(
      "div",
      { class: "summary" },
      icon(isOld ? "plain" : tone),
      html(
        "div",
        {},
        html("h2", { id: "headline" }, isOld ? `Last known: ${title}` : title),
        html("p", {}, `${label(status.state === "backoff" ? "in backoff" : status.state)} ${time}`),
      ),
      html(
        "dl",
        { class: "figures" },
        row("Restarts", count(status.restarts)),
        row("Total downtime", duration(status.downtime_seconds)),
      ),
    ),
    status.state === "starting" && startView(status),
    rows(
      cause && row("Cause", literal(cause)),
      row("Last event", sentence(status.detail)),
      row("Next", sentence(status.next)),
      isDown && status.accepting && row("Requests", "The proxy still accepts new requests."),
    ),
  );
}

function startView({ starting_seconds: taken, usual_start_seconds: usual, startup_phase: phase }) {
  const soFar = duration(Math.floor(taken));
  const isLate = usual > 0 && Math.floor(taken) > usual;
  let time = `${soFar} so far; the usual time is not known yet`;
  if (isLate) time = `${soFar}, longer than the usual ${duration(usual)}`;
  else if (usual) time = `${soFar} of the usual ${duration(usual)}`;
  return html(
    "div",
    { id: "start", "data-key": "start" },
    html("p", {}, html("strong", {}, label(phase ?? "launching")), html("span", {}, time)),
    usual > 0 &&
      html("progress", {
        class: isLate ? "warn" : "busy",
        max: usual,
        value: Math.min(taken, usual),
        "aria-label": "Time of this start, against the usual time",
      }),
  );
}

function noticesView(status) {
  const pauseEnd = status.paused_until ? moment(status.paused_until) : "you run `vllm-supervisor resume`";
  const hasNoProbe = status.state === "serving" && !status.probe.route && status.probe.problem;
  const notices = [
    status.failover.stalled && notice("Stalled", "The engine makes no progress, and may be hung."),
    status.bad_output && notice("Bad output", "The engine has given bad output, and no good answer since."),
    status.cordoned &&
      notice("Cordoned", "This server reports that it is not ready, until you run `vllm-supervisor uncordon`."),
    status.paused && notice("Paused", `Automatic restarts and hang detection are off until ${pauseEnd}.`),
    status.observe_only && notice("Observe only", "The supervisor reports faults, and restarts nothing."),
    hasNoProbe && notice("No probe", `A hang would not be detected: ${status.probe.problem}`),
    status.refusals.map(({ request, seconds_left: left }) =>
      notice("Refusing", `For ${duration(left)} more, the proxy refuses a request that crashes the engine: ${request}`),
    ),
    status.missing_loras.map(({ name, problem }) =>
      notice("Missing adapter", `The LoRA adapter ${name} was not restored: ${problem}`),
    ),
    status.command.differs && commandNotice(status.command),
  ]
    .flat()
    .filter(Boolean);
  return notices.length > 0 && html("ul", { id: "notices", class: "card", "aria-label": "Notices" }, notices);
}

function notice(name, text, ...more) {
  return html(
    "li",
    { "data-key": name, class: "warn" },
    icon("warn"),
    html("div", {}, html("p", {}, html("strong", {}, `${name}. `), sentence(text)), more),
  );
}

function commandNotice({ changed_files: files }) {
  return notice(
    "Command differs",
    "A restart of the supervisor would run something other than what runs now. " +
      "`vllm-supervisor status` shows the difference.",
    files.length > 0 && rows(row("Edited files", files.map(literal))),
  );
}

function reloadView(reload) {
  if (!reload) return null;
  return card(
    "reload",
    `Reload ${reload.number}`,
    badgeFor(RELOAD_STATES, reload.state),
    html("p", {}, sentence(reload.detail)),
    reload.startup_phase && rows(row("New launch", label(reload.startup_phase))),
    // The result stays until the next reload, so it must not push the rest of the page far down.
    reload.diagnosis &&
      html(
        "details",
        {},
        html("summary", {}, `Diagnosis: ${label(reload.diagnosis.kind)}`),
        diagnosisView(reload.diagnosis),
      ),
  );
}

// The steps

function stepsView(status) {
  const { rungs, cure, cost, pinned, withdrawn, undo } = status;
  return card(
    "steps",
    "Steps in force",
    costBadge(cost),
    rungs.length > 0
      ? html("ul", { class: "list" }, rungs.map(rungView))
      : html("p", { class: "quiet" }, "There are none. The engine was launched with your own flags."),
    rows(
      cost && row("Cost", sentence(cost.detail)),
      cure && row("Cure", cure.findings.map((finding) => html("p", {}, `${finding.detail}.`))),
      cure?.did_not_help.length && row("No help", `The fault came back with ${cure.did_not_help.join(", ")}.`),
      cure?.permanent.length && row("To keep", "Make these changes to your own command:", flags(cure.permanent)),
      pinned.length && row("Pinned", pinned.join(", ")),
      withdrawn.length && row("Withdrawn", withdrawn.join(", ")),
      undo && row("To undo", sentence(undo)),
    ),
  );
}

function rungView({ steps, cause, changes }) {
  const why = cause === "none" ? " because you pinned it" : ` because of ${cause}`;
  return html(
    "li",
    { "data-key": steps.join() },
    html("p", {}, html("strong", {}, steps.join(", ")), html("span", { class: "quiet" }, why)),
    flags(changes),
  );
}

function costBadge(cost) {
  // The sentence begins with the supervisor's own verdict, such as "12% slower".
  return cost?.speed_ratio && html("span", { class: "badge plain" }, label(cost.detail.split(":")[0]));
}

// The faults

function incidentsView(status) {
  const incidents = status.recent_incidents;
  // The browser's clock may differ from the one that dated the incidents.
  const now = Date.parse(status.since) + status.seconds_in_state * 1000;
  return card(
    "incidents",
    "Recent incidents",
    null,
    incidents.length > 0
      ? [timelineView(incidents, now), html("ul", { class: "list" }, incidents.map(incidentView))]
      : html("p", { class: "quiet" }, "There has been no incident since the supervisor started."),
  );
}

function timelineView(incidents, now) {
  const age = (time) => Math.max(0, (now - Date.parse(time)) / 1000);
  // If a planned restart fails, the engine has been down since before the incident began.
  const downAge = ({ began_at: began, ended_at: ended, outcome, downtime_seconds: down }) =>
    Math.max(age(began), down + (ended && outcome !== "gave_up" ? age(ended) : 0));
  const oldest = Math.max(...incidents.map(downAge));
  const span = TIMELINE_SPANS.find((each) => each >= oldest) ?? Math.ceil(oldest / DAY) * DAY;
  const percent = (seconds) => `${((100 * seconds) / span).toFixed(2)}%`;
  const marks = incidents.map((incident) => {
    const x = percent(span - age(incident.began_at));
    const bar = { x: percent(span - downAge(incident)), width: percent(incident.downtime_seconds) };
    return svg(
      "g",
      { "data-key": incident.id },
      svg("title", {}, `${label(incident.kind)} at ${moment(incident.began_at)}, ${downtimeOf(incident)}`),
      svg("rect", { ...bar, y: 16, height: 16 }),
      svg("line", { x1: x, x2: x, y1: 6, y2: 32 }),
      svg("circle", { cx: x, cy: 6, r: 4 }),
    );
  });
  return html(
    "figure",
    { id: "timeline" },
    svg(
      "svg",
      { role: "img", "aria-label": `The faults and downtime of the last ${duration(span)}, which are listed below` },
      svg("rect", { class: "track", y: 16, width: "100%", height: 16, rx: 3 }),
      marks,
    ),
    html(
      "figcaption",
      { class: "quiet" },
      html("span", {}, `${duration(span)} ago`),
      html("span", { class: "legend" }, html("span", {}, "fault"), html("span", { class: "bar" }, "downtime")),
      html("span", {}, "now"),
    ),
  );
}

function incidentView(incident) {
  const faults = incident.fault_count > 1 && `${incident.fault_count} faults`;
  const facts = [moment(incident.began_at), downtimeOf(incident), faults].filter(Boolean);
  return html(
    "li",
    { "data-key": incident.id },
    html(
      "details",
      {},
      html(
        "summary",
        { class: "incident" },
        html("strong", {}, label(incident.kind), incident.drill && ` (a ${incident.drill} drill)`),
        html("span", { class: "quiet" }, facts.join(" · ")),
        badgeFor(OUTCOMES, incident.outcome ?? "open"),
      ),
      rows(
        incident.root_cause && row("Cause", literal(incident.root_cause)),
        incident.response && row("Response", sentence(incident.response)),
        incident.ended_at && row("Ended", moment(incident.ended_at)),
        row("Full record", html("code", {}, `vllm-supervisor incidents ${incident.id}`)),
      ),
    ),
  );
}

function downtimeOf({ downtime_seconds: seconds }) {
  return seconds > 0 ? `down for ${duration(seconds)}` : "no downtime";
}

function lastFaultView(fault) {
  return fault && card("fault", "Last fault", null, diagnosisView(fault));
}

/** The `attachment` of a diagnosis is an excerpt of a log, so it is never shown. */
function diagnosisView({ kind, phase, root_cause: cause, explanation, advice }) {
  return rows(
    row("Fault", label(kind), phase && ` during ${phase}`),
    cause && row("Cause", literal(cause)),
    row("Why", sentence(explanation)),
    advice.length && row("Advice", advice.map((line) => html("p", {}, sentence(line)))),
  );
}

// What takes over, and the requests

function nodesView(group) {
  if (!group) return null;
  const nodeView = ({ rank, host, state, problem }) =>
    partView(
      `Node ${rank}${host ? ` (${host})` : ""}`,
      problem ? badge("bad", "Missing") : badgeFor(NODE_STATES, state ?? "unknown"),
      [rank === 0 && "the leader", rank === group.rank && "this node"].filter(Boolean).join(", and "),
      problem,
    );
  return card("nodes", "Nodes", null, html("ul", { class: "list" }, group.nodes.map(nodeView)));
}

function backupsView({ standby, spare, failover }) {
  const standbyFacts = [
    `It is kept ${[standby.mode, standby.degraded.join(", ")].filter(Boolean).join(", with ")}.`,
    standby.failovers > 0 && `Failovers so far: ${count(standby.failovers)}.`,
  ];
  const backups = [
    standby.state !== "off" &&
      partView("Standby", badgeFor(BACKUP_STATES, standby.state), standby.problem, ...standbyFacts),
    spare.state !== "off" && partView("Spare", badgeFor(BACKUP_STATES, spare.state), spare.problem),
    ...failover.replicas.map(({ url, ready, problem }) =>
      partView(`Replica ${url}`, ready ? badge("good", "Ready") : badge("warn", "Not used"), !ready && problem),
    ),
  ].filter(Boolean);
  const after = failover.after_seconds;
  const moves = after && (standby.state !== "off" || failover.replicas.length > 0);
  return card(
    "backups",
    "Standby and failover",
    null,
    backups.length > 0
      ? html("ul", { class: "list" }, backups)
      : html("p", { class: "quiet" }, "No standby, spare or replica is in use."),
    moves && html("p", { class: "quiet" }, `Requests move at a fault, or after ${duration(after)} without progress.`),
  );
}

function partView(name, state, ...notes) {
  return html(
    "li",
    { "data-key": name },
    html("p", { class: "spread" }, html("strong", {}, name), state),
    notes.filter(Boolean).map((note) => html("p", { class: "quiet" }, sentence(note))),
  );
}

function requestsView(requests) {
  const counts = Object.entries(REQUEST_COUNTS).map(([key, [name, meaning]]) =>
    html(
      "div",
      { "data-key": key, class: requests[key] ? "counted" : "" },
      html("dt", {}, name, " ", html("small", { class: "quiet" }, meaning)),
      html("dd", {}, count(requests[key])),
    ),
  );
  return card(
    "requests",
    "Requests in restarts",
    null,
    Object.values(requests).some(Boolean)
      ? html("dl", { class: "counts" }, counts)
      : html("p", { class: "quiet" }, "None has been counted. Only the proxy counts what restarts do to requests."),
  );
}

// Shared elements

function card(id, title, aside, ...content) {
  return html(
    "section",
    { id, "data-key": id, class: "card", "aria-labelledby": `${id}-title` },
    html("div", { class: "spread" }, html("h2", { id: `${id}-title` }, title), aside),
    content,
  );
}

function rows(...items) {
  return items.some(Boolean) && html("dl", { class: "rows" }, items);
}

function row(name, ...value) {
  return html("div", { "data-key": name }, html("dt", {}, name), html("dd", {}, value));
}

function icon(tone) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true }, svg("path", { d: ICONS[tone] }));
}

function badge(tone, text) {
  return html("span", { class: `badge ${tone}` }, icon(tone), text);
}

/** A later release may add names, and a page that is already open must still show them. */
function badgeFor(table, name) {
  return badge(...(table[name] ?? ["plain", label(name)]));
}

function literal(text) {
  return html("samp", {}, text);
}

function flags(changes) {
  return html("p", { class: "flags" }, changes.map((change) => [html("code", {}, change), " "]));
}

// Text

/** The supervisor's texts begin in lower case, have no full stop, and put commands in backticks. */
function sentence(text) {
  const whole = text.replace(/^[a-z](?=[a-z]*[ ,:;])/, (first) => first.toUpperCase()).replace(/([^.!?])$/, "$1.");
  // A flag is set as code too, or a line could break after its dashes.
  return whole
    .split(/(`[^`]+`|(?<![\w-])--[a-z][\w-]*)/)
    .map((part, index) => (index % 2 ? html("code", {}, part.replaceAll("`", "")) : part));
}

function label(name) {
  const words = name.replaceAll("_", " ").replace(/\b(gpu|oom|kv)\b/g, (word) => word.toUpperCase());
  return words.charAt(0).toUpperCase() + words.slice(1);
}

function count(number) {
  return number.toLocaleString("en");
}

function duration(seconds) {
  if (seconds < 10) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))}s`;
  const whole = Math.round(seconds);
  const units = [
    [Math.floor(whole / DAY), "d"],
    [Math.floor((whole % DAY) / HOUR), "h"],
    [Math.floor((whole % HOUR) / MINUTE), "m"],
    [whole % MINUTE, "s"],
  ];
  const first = units.findIndex(([amount]) => amount);
  const shown = units.slice(first, first + 2).filter(([amount]) => amount);
  return shown.map((unit) => unit.join("")).join(" ");
}

/** The time is the reader's local one. The day is given only if it is not today. */
function moment(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit" });
}
