// Asks for the status again and again, and says so when none comes.

const POLL_EVERY_MS = 1000;
const ANSWER_TIMEOUT_MS = 4000;
// Behind a path prefix, the page's address may lack the final slash that a bare "status" needs.
const STATUS_URL = location.origin + location.pathname.replace(/\/*$/, "/status");

/** Return `{status}`, or `{problem}` with a sentence that says why there is none. */
async function fetchStatus() {
  const signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS);
  try {
    const reply = await fetch(STATUS_URL, { cache: "no-store", signal });
    if (!reply.ok) {
      return { problem: `The supervisor cannot be reached: its address answers with HTTP ${reply.status}.` };
    }
    const status = await reply.json();
    if (status?.supervisor_version) return { status };
  } catch (error) {
    if (signal.aborted) return { problem: "The supervisor does not answer." };
    if (!(error instanceof SyntaxError)) return { problem: "The supervisor cannot be reached." };
  }
  return { problem: "The supervisor cannot be reached: something else answers at its address." };
}

/** `latest` is the last status that came, with its time. It is null before the first one. */
function render(latest, problem) {
  const isOld = Boolean(problem);
  const state = latest && headlineOf(latest.status).title;
  document.body.classList.toggle("old", isOld);
  document.title = printable(
    [isOld ? "No connection" : state, latest?.status.model, "vllm-supervisor"].filter(Boolean).join(" · "),
  );
  show("connection", problem && connectionView(problem, latest?.receivedAt));
  show("announcement", problem ?? state);
  if (latest) {
    show("identity", identityView(latest.status, isOld));
    show("report", reportView(latest.status, isOld));
    show("versions", versionsView(latest.status));
  }
}

async function poll() {
  let latest = null;
  for (;;) {
    const { status, problem } = await fetchStatus();
    try {
      const newest = status ? { status, receivedAt: Date.now() } : latest;
      render(newest, problem);
      latest = newest;
    } catch (error) {
      // Another release may have started at this address. The old state must not look current.
      console.error(error);
      render(latest, "This page cannot read the supervisor's status. Load the page again.");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_EVERY_MS));
  }
}

poll();
